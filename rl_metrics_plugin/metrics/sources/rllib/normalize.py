"""One result of any layout in, the same result with the normalized keys out."""

from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import is_mapping, mapping_at, scalar
from rl_metrics_plugin.common.public import public

from . import episodes, layouts, learners
from .layouts import Result

_process_faults = Faults()


@public
def normalize(result: Result) -> dict[str, Any]:
    """A new result that has all of `result`, and `rl` and `info/learner/<policy>/learner_stats`.

    The input is left alone, though unchanged parts are shared with it. A result that is not from
    RL, or is normalized already, comes back as it was.
    """
    if not is_mapping(result):
        raise TypeError(f"a result must be a dict, not {type(result).__name__}")
    return {**result, **added_keys(result, _process_faults)}


def added_keys(result: Result, faults: Faults) -> dict[str, Any]:
    """The top-level keys that normalizing sets: `rl` and `info`, or nothing."""
    if layouts.is_normalized(result):
        return {}
    result = layouts.nested(result)
    if layouts.is_normalized(result):
        return {key: result[key] for key in ("rl", "info") if key in result}
    if not layouts.is_rl(result):
        return {}
    if "rl" in result:
        faults.report("The result is not normalized: it has its own key 'rl'. Rename that key.")
        return {}
    rl: dict[str, Any] = {}
    if (step := layouts.first_count(result, layouts.STEPS)) is not None:
        rl["step"] = step
    rl["sampling"] = episodes.sampling(result)
    if (evaluation := episodes.evaluation(result)) is not None:
        rl["evaluation"] = evaluation
    if throughput := _throughput(result):
        rl["throughput"] = throughput
    entries = _add_learners(result, rl, faults)

    info = result.get("info", {})
    if not (is_mapping(info) and is_mapping(info.get("learner", {}))):
        faults.report("info/learner is not filled: the result uses that key for something else.")
        return {"rl": rl}
    return {"rl": rl, "info": {**info, "learner": {**info.get("learner", {}), **entries}}}


def _add_learners(result: Result, rl: dict[str, Any], faults: Faults) -> dict[Any, Any]:
    """Fill the sections of `rl` that are per policy, and return the entries of `info/learner`."""
    entries = {}
    for policies, read in (
        (layouts.old_stack_policies(result), learners.from_old_stack),
        (layouts.new_stack_policies(result), learners.from_new_stack),
    ):
        for policy, reported in policies.items():
            with faults.guard(f"The learner stats of policy {policy!r} are not normalized"):
                entries[policy] = read(reported)
                for section, figures in learners.vocabulary(entries[policy], result).items():
                    if figures:
                        rl[section] = {**mapping_at(rl, section), str(policy): figures}
    return entries


def _throughput(result: Result) -> Mapping[str, float]:
    seconds = scalar(result.get("time_this_iter_s"))
    if seconds is None or not seconds > 0:
        return {}
    return {
        f"{kind}_steps_per_s": steps / seconds
        for kind, paths in layouts.STEPS_THIS_ITERATION.items()
        if (steps := layouts.first_count(result, paths)) is not None
    }

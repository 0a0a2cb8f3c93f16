"""Adds the normalized keys to one result of any RLlib layout."""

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
    """Return a copy of a result that also has its metrics under the same names for every trainer.

    The added keys are `rl` and `info/learner/<policy>/learner_stats`. A result that is not from
    RL, or is already normalized, comes back unchanged.

    Args:
        result: One iteration's result, in the layout of any RLlib release. It is not modified,
            but the copy shares its unchanged parts.

    Example:
        >>> result = normalize({"episode_reward_mean": 21.5, "timesteps_total": 4000})
        >>> result["rl"]
        {'step': 4000, 'sampling': {'return_mean': 21.5}}
        >>> result["episode_reward_mean"]
        21.5
    """
    if not is_mapping(result):
        raise TypeError(f"a result must be a dict, not {type(result).__name__}")
    return {**result, **added_keys(result, _process_faults)}


def added_keys(result: Result, faults: Faults) -> dict[str, Any]:
    """Return the top-level keys that normalizing sets: `rl` and `info`, or none."""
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
                for section, metrics in learners.vocabulary(entries[policy], result).items():
                    if metrics:
                        rl[section] = {**mapping_at(rl, section), str(policy): metrics}
    return entries


def _throughput(result: Result) -> Mapping[str, float]:
    """Return the steps sampled and trained on per second, as far as the result tells."""
    seconds = scalar(result.get("time_this_iter_s"))
    if seconds is None or not seconds > 0:
        return {}
    return {
        f"{kind}_steps_per_s": steps / seconds
        for kind, paths in layouts.STEPS_THIS_ITERATION.items()
        if (steps := layouts.first_count(result, paths)) is not None
    }

"""Normalizes RLlib's results, from Ray 1.x on: one by itself, or those of a run in order."""

from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, is_mapping, mapping_at, scalar
from rl_metrics_plugin.metrics.episodes import EpisodeMetrics, is_placeholder
from rl_metrics_plugin.metrics.sources.rllib_episodes import (
    episodes_this_iteration,
    evaluation_metrics,
    has_bare_return,
    has_new_evaluation,
    idle_policies,
    sampling_metrics,
)
from rl_metrics_plugin.metrics.sources.rllib_layouts import (
    EPISODES,
    STEPS,
    STEPS_THIS_ITERATION,
    Result,
    as_nested,
    episode_block,
    evaluation_of,
    first_count,
    is_normalized,
    is_rl,
    new_stack_policies,
    old_stack_policies,
)
from rl_metrics_plugin.metrics.sources.rllib_learners import (
    from_new_stack,
    from_old_stack,
    vocabulary,
)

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
    if is_normalized(result):
        return {}
    result = as_nested(result)
    if is_normalized(result):
        return {key: result[key] for key in ("rl", "info") if key in result}
    if not is_rl(result):
        return {}
    if "rl" in result:
        faults.report("The result is not normalized: it has its own key 'rl'. Rename that key.")
        return {}
    rl: dict[str, Any] = {}
    step = first_count(result, STEPS)
    if step is not None:
        rl["step"] = step
    rl["sampling"] = sampling_metrics(result)
    evaluation = evaluation_metrics(result)
    if evaluation is not None:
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
        (old_stack_policies(result), from_old_stack),
        (new_stack_policies(result), from_new_stack),
    ):
        for policy, reported in policies.items():
            with faults.guard(f"The learner stats of policy {policy!r} are not normalized"):
                entries[policy] = read(reported)
                for section, metrics in vocabulary(entries[policy], result).items():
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
        for kind, paths in STEPS_THIS_ITERATION.items()
        if (steps := first_count(result, paths)) is not None
    }


class RunNormalizer:
    """Normalizes the successive results of one run.

    For a restored run, `previous` is the `rl` dict of the checkpoint's result.
    """

    def __init__(self, faults: Faults, previous: Mapping[str, Any] | None = None) -> None:
        self._faults = faults
        self._previous: Mapping[str, Any] = previous or {}
        self._just_restored = bool(previous)
        self._steps_counted_twice = 0
        self._uncounted = {"steps": 0, "episodes": 0}  # From before the trainer's counts restarted.

    def added_keys(self, result: Result) -> dict[str, Any]:
        """Return what `normalize.added_keys` does for the run's next result, with corrections."""
        added = added_keys(result, self._faults)
        if rl := added.get("rl"):
            if result.get("training_iteration") == 1:  # The run restarted, checkpoint or not.
                self._previous = {}
                self._steps_counted_twice = 0
                self._uncounted = dict.fromkeys(self._uncounted, 0)
            self._correct_step(rl, result)
            self._continue_counts(rl, result)
            self._keep_entropy_summed(rl)
            rl["sampling"] = self._sampling(rl["sampling"], result)
            if evaluation := self._evaluation(rl.get("evaluation"), result):
                rl["evaluation"] = evaluation
            self._previous = rl
            self._just_restored = False
        return added

    def _correct_step(self, rl: dict[str, Any], result: Result) -> None:
        """Subtract the checkpoint's steps, which Ray 2.44's new stack recounts after a restore."""
        if "step" not in rl:
            return
        before = count(self._previous.get("step"))
        sampled = first_count(result, STEPS_THIS_ITERATION["sampled"])
        just_restored = self._just_restored or result.get("iterations_since_restore") == 1
        if just_restored and before and sampled is not None:
            excess = rl["step"] - before - sampled
            self._steps_counted_twice = excess if excess > 0 and excess % before == 0 else 0
        rl["step"] -= self._steps_counted_twice

    def _continue_counts(self, rl: dict[str, Any], result: Result) -> None:
        """Go on counting steps and episodes where a restored trainer has begun again from 0."""
        if "step" not in rl:
            return
        before = count(self._previous.get("step")) or 0
        iteration = count(result.get("training_iteration")) or 0
        has_gone_back = rl["step"] + self._uncounted["steps"] < before
        # A count of more than two iterations' steps is that of an earlier checkpoint instead.
        if has_gone_back and iteration > 1 and rl["step"] <= 2 * before / (iteration - 1):
            episodes_before = count(mapping_at(self._previous, "sampling").get("episodes")) or 0
            has_restarted = rl["sampling"].get("episodes", 0) < episodes_before
            self._uncounted = {"steps": before, "episodes": episodes_before if has_restarted else 0}
        rl["step"] += self._uncounted["steps"]
        if rl["sampling"].get("episodes"):
            rl["sampling"]["episodes"] += self._uncounted["episodes"]

    def _keep_entropy_summed(self, rl: dict[str, Any]) -> None:
        """Keep the name of a summed entropy once it has become small enough to pass for a mean."""
        for policy, metrics in mapping_at(rl, "learner").items():
            before = mapping_at(self._previous, "learner", policy)
            if "entropy" in metrics and "entropy_sum" in before:
                metrics["entropy_sum"] = metrics.pop("entropy")

    def _sampling(self, metrics: EpisodeMetrics, result: Result) -> EpisodeMetrics:
        """Return the sampling metrics, with gaps filled from the previous result."""
        before = mapping_at(self._previous, "sampling")
        block = episode_block(result)
        if is_placeholder(metrics):
            if not before or is_placeholder(before):
                return metrics
            if has_bare_return(block):  # Episodes ended earlier, so this NaN is real.
                return {"return_mean": metrics["return_mean"]}
            # Recent releases report NaN for an iteration in which no episode ended.
            return dict(before)
        new = episodes_this_iteration(block)
        if "episodes" not in metrics and "episodes" in before and new is not None:
            metrics["episodes"] = int(before["episodes"]) + new
        return _keep_policies(metrics, before, block)

    def _evaluation(self, metrics: EpisodeMetrics | None, result: Result) -> EpisodeMetrics | None:
        """Return the latest evaluation, with a running count of its episodes.

        Between evaluations the old API stack drops the last one. The new stack repeats it, and
        miscounts its episodes.
        """
        before = mapping_at(self._previous, "evaluation")
        if metrics is None or is_placeholder(metrics) or not _is_new(metrics, before, result):
            return dict(before) or metrics
        block = episode_block(evaluation_of(result))
        if new := episodes_this_iteration(block):
            metrics["episodes"] = int(before.get("episodes", 0)) + new
        return _keep_policies(metrics, before, block)


def _is_new(evaluation: Mapping[Any, Any], before: Mapping[Any, Any], result: Result) -> bool:
    """Return whether `evaluation` is new, and not a repeat of `before`."""
    if not before or is_placeholder(before):
        return True
    known = has_new_evaluation(result)
    if known is not None:
        return known
    return any(repr(evaluation.get(row.name)) != repr(before.get(row.name)) for row in EPISODES)


def _keep_policies(
    metrics: EpisodeMetrics, before: Mapping[str, Any], block: Mapping[str, Any]
) -> EpisodeMetrics:
    """Carry over the last metrics of each policy that has played, and has ended no episode."""
    policies = dict(mapping_at(metrics, "policies"))
    idle = idle_policies(block, mapping_at(before, "policies"))
    for policy, last in mapping_at(before, "policies").items():
        if policy not in idle and (policy not in policies or is_placeholder(policies[policy])):
            policies[policy] = last
    return {**metrics, "policies": policies} if policies else metrics

"""Normalizes a run's results in order, using earlier results to correct each new one."""

from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at

from ...episodes import EpisodeMetrics, is_placeholder
from . import episodes, layouts
from .layouts import Result
from .names import EPISODES
from .normalize import added_keys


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
                self._previous, self._steps_counted_twice = {}, 0
                self._uncounted = dict.fromkeys(self._uncounted, 0)
            self._correct_step(rl, result)
            self._continue_counts(rl, result)
            self._keep_entropy_summed(rl)
            rl["sampling"] = self._sampling(rl["sampling"], result)
            if evaluation := self._evaluation(rl.get("evaluation"), result):
                rl["evaluation"] = evaluation
            self._previous, self._just_restored = rl, False
        return added

    def _correct_step(self, rl: dict[str, Any], result: Result) -> None:
        """Subtract the checkpoint's steps, which Ray 2.44's new stack recounts after a restore."""
        if "step" not in rl:
            return
        before = count(self._previous.get("step"))
        sampled = layouts.first_count(result, layouts.STEPS_THIS_ITERATION["sampled"])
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
            self._uncounted = {"steps": before, "episodes": episodes_before * has_restarted}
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
        before, block = mapping_at(self._previous, "sampling"), layouts.episode_block(result)
        if is_placeholder(metrics):
            if not before or is_placeholder(before):
                return metrics
            if episodes.has_bare_return(block):  # Episodes ended earlier, so this NaN is real.
                return {"return_mean": metrics["return_mean"]}
            # Recent releases report NaN for an iteration in which no episode ended.
            return dict(before)
        new = episodes.episodes_this_iteration(block)
        if "episodes" not in metrics and "episodes" in before and new is not None:
            metrics["episodes"] = int(before["episodes"]) + new
        return _keep_policies(metrics, before)

    def _evaluation(self, metrics: EpisodeMetrics | None, result: Result) -> EpisodeMetrics | None:
        """Return the latest evaluation, with a running count of its episodes.

        Between evaluations the old API stack drops the last one. The new stack repeats it, and
        miscounts its episodes.
        """
        before = mapping_at(self._previous, "evaluation")
        if metrics is None or is_placeholder(metrics) or not _is_new(metrics, before, result):
            return dict(before) or metrics
        block = layouts.episode_block(layouts.evaluation_of(result))
        if new := episodes.episodes_this_iteration(block):
            metrics["episodes"] = int(before.get("episodes", 0)) + new
        return _keep_policies(metrics, before)


def _is_new(evaluation: Mapping[Any, Any], before: Mapping[Any, Any], result: Result) -> bool:
    """Return whether `evaluation` is new, and not a repeat of `before`."""
    if not before or is_placeholder(before):
        return True
    if (known := episodes.has_new_evaluation(result)) is not None:
        return known
    return any(repr(evaluation.get(row.name)) != repr(before.get(row.name)) for row in EPISODES)


def _keep_policies(metrics: EpisodeMetrics, before: Mapping[str, Any]) -> EpisodeMetrics:
    """Carry over the last metrics of each policy that ended no episode in this iteration."""
    policies = dict(mapping_at(metrics, "policies"))
    for policy, last in mapping_at(before, "policies").items():
        if policy not in policies or is_placeholder(policies[policy]):
            policies[policy] = last
    return {**metrics, "policies": policies} if policies else metrics

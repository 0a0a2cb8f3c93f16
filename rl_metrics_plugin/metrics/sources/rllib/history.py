"""Normalizes the results of one run in order, mending what one result alone cannot tell."""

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
    """`previous` is the `rl` of the result from which the run was restored, if it was."""

    def __init__(self, faults: Faults, previous: Mapping[str, Any] | None = None) -> None:
        self._faults = faults
        self._previous: Mapping[str, Any] = previous or {}
        self._just_restored = bool(previous)
        self._steps_counted_twice = 0

    def added_keys(self, result: Result) -> dict[str, Any]:
        """As `normalize.added_keys`, for the run's next result."""
        added = added_keys(result, self._faults)
        if rl := added.get("rl"):
            if result.get("training_iteration") == 1:  # It started again, checkpoint or not.
                self._previous, self._steps_counted_twice = {}, 0
            self._mend_step(rl, result)
            rl["sampling"] = self._sampling(rl["sampling"], result)
            if evaluation := self._evaluation(rl.get("evaluation"), result):
                rl["evaluation"] = evaluation
            self._previous, self._just_restored = rl, False
        return added

    def _mend_step(self, rl: dict[str, Any], result: Result) -> None:
        """After a restore, Ray 2.44's new stack counts the checkpoint's steps a second time."""
        if "step" not in rl:
            return
        before = count(self._previous.get("step"))
        sampled = layouts.first_count(result, layouts.STEPS_THIS_ITERATION["sampled"])
        just_restored = self._just_restored or result.get("iterations_since_restore") == 1
        if just_restored and before and sampled is not None:
            excess = rl["step"] - before - sampled
            self._steps_counted_twice = excess if excess > 0 and excess % before == 0 else 0
        rl["step"] -= self._steps_counted_twice

    def _sampling(self, figures: EpisodeMetrics, result: Result) -> EpisodeMetrics:
        before, block = mapping_at(self._previous, "sampling"), layouts.episode_block(result)
        if is_placeholder(figures):
            if not before or is_placeholder(before):
                return figures
            if episodes.has_bare_return(block):  # With episodes behind it, this NaN is real.
                return {"return_mean": figures["return_mean"]}
            # Recent releases report NaN for an iteration in which no episode ended.
            return dict(before)
        new = episodes.episodes_this_iteration(block)
        if "episodes" not in figures and "episodes" in before and new is not None:
            figures["episodes"] = int(before["episodes"]) + new
        return _keep_policies(figures, before)

    def _evaluation(self, figures: EpisodeMetrics | None, result: Result) -> EpisodeMetrics | None:
        """The old stack drops the last evaluation; the new one repeats it, and miscounts."""
        before = mapping_at(self._previous, "evaluation")
        if figures is None or is_placeholder(figures) or not _is_new(figures, before, result):
            return dict(before) or figures
        block = layouts.episode_block(layouts.evaluation_of(result))
        if new := episodes.episodes_this_iteration(block):
            figures["episodes"] = int(before.get("episodes", 0)) + new
        return _keep_policies(figures, before)


def _is_new(evaluation: Mapping[Any, Any], before: Mapping[Any, Any], result: Result) -> bool:
    if not before or is_placeholder(before):
        return True
    if (known := episodes.has_new_evaluation(result)) is not None:
        return known
    return any(repr(evaluation.get(row.name)) != repr(before.get(row.name)) for row in EPISODES)


def _keep_policies(figures: EpisodeMetrics, before: Mapping[str, Any]) -> EpisodeMetrics:
    """A policy that ended no episode in this iteration keeps its last figures."""
    policies = dict(mapping_at(figures, "policies"))
    for policy, last in mapping_at(before, "policies").items():
        if policy not in policies or is_placeholder(policies[policy]):
            policies[policy] = last
    return {**figures, "policies": policies} if policies else figures

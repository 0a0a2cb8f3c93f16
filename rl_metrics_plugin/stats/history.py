"""Normalizes the results of one run in order, mending what one result alone cannot tell."""

from collections.abc import Mapping
from typing import Any

from ..faults import Faults
from . import episodes, layouts
from .episodes import Figures, is_placeholder
from .layouts import Result
from .normalize import added_keys
from .values import count, mapping_at


class History:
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
        if self._just_restored and before and sampled is not None and rl["step"] >= 2 * before:
            self._steps_counted_twice = max(0, rl["step"] - before - sampled)
        rl["step"] -= self._steps_counted_twice

    def _sampling(self, figures: Figures, result: Result) -> Figures:
        before = mapping_at(self._previous, "sampling")
        if is_placeholder(figures):
            # Recent releases report NaN for an iteration in which no episode ended.
            return dict(before) if before and not is_placeholder(before) else figures
        new = episodes.episodes_this_iteration(layouts.episode_block(result))
        if "episodes" not in figures and "episodes" in before and new is not None:
            figures["episodes"] = int(before["episodes"]) + new
        return _keep_policies(figures, before)

    def _evaluation(self, figures: Figures | None, result: Result) -> Figures | None:
        """The old stack drops the last evaluation; the new one repeats it, and miscounts."""
        before = mapping_at(self._previous, "evaluation")
        if figures is None or is_placeholder(figures) or not _is_new(figures, before, result):
            return dict(before) or figures
        block = layouts.episode_block(layouts.evaluation_of(result))
        if new := episodes.episodes_this_iteration(block):
            figures["episodes"] = int(before.get("episodes", 0)) + new
        return _keep_policies(figures, before)


def _is_new(evaluation: Figures, before: Mapping[str, Any], result: Result) -> bool:
    if not before or is_placeholder(before):
        return True
    interval, iteration = episodes.evaluation_interval(result), result.get("training_iteration")
    if interval and isinstance(iteration, int):
        return iteration % interval == 0
    if "num_episodes_lifetime" not in layouts.episode_block(layouts.evaluation_of(result)):
        return True  # Only the new stack repeats itself.
    return any(repr(evaluation.get(key)) != repr(before.get(key)) for key in _FINGERPRINT)


_FINGERPRINT = ("return_mean", "return_min", "return_max", "length_mean")


def _keep_policies(figures: Figures, before: Mapping[str, Any]) -> Figures:
    """A policy that ended no episode in this iteration keeps its last figures."""
    policies = dict(mapping_at(figures, "policies"))
    for policy, last in mapping_at(before, "policies").items():
        if policy not in policies or is_placeholder(policies[policy]):
            policies[policy] = last
    return {**figures, "policies": policies} if policies else figures

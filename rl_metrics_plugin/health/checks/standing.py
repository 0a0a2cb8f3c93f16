"""Says how a run's return stands against its baseline, with the errors of both means in view."""

from dataclasses import dataclass

from ..base import CannotEvaluateError, ResultView
from ..history import LUCKY_ERRORS, Estimate, RunHistory

_CLEAR_ERRORS = 2.5
_LARGE_DEVIATIONS = 2
_NOTABLE_LOSS = 1 / 3
_RECENT_SHARE = 1 / 3  # Of the steps so far.
# A run with long episodes need not wait for their number once it has this many times the steps.
_STEPS_FOR_FEW_EPISODES = 9


@dataclass(frozen=True)
class Standing:
    run: RunHistory
    now: Estimate
    baseline: Estimate
    best: Estimate | None

    @classmethod
    def of(cls, result: ResultView) -> "Standing":
        return cls.from_history(result._history)

    @classmethod
    def from_history(cls, run: RunHistory) -> "Standing":
        if (now := run.now) is None:
            raise CannotEvaluateError(reason="no training episode has ended")
        if run.baseline is None:
            raise CannotEvaluateError(reason="the run has no baseline")
        if run.is_zero_sum:
            raise CannotEvaluateError(reason="the agents' returns always add up to 0")
        return cls(run, now, run.baseline, run.best)

    def __str__(self) -> str:
        return f"{self.run.latest.mean:.4g}, against {self.named_baseline}"

    @property
    def named_baseline(self) -> str:
        return f"{self.run.baseline_name} {self.baseline.mean:.4g}"

    @property
    def has_gained(self) -> bool:
        """Whether the return is above the baseline by more than chance explains."""
        return self.now.errors_above(self.baseline) >= _CLEAR_ERRORS

    @property
    def has_gained_much(self) -> bool:
        """Whether the mean return also stays above nearly all of the baseline's episodes."""
        is_large = self.now.mean - self.baseline.mean >= _LARGE_DEVIATIONS * self.baseline.deviation
        return self.has_gained and is_large and not self.is_losing

    @property
    def ever_gained(self) -> bool:
        """Whether the best return so far was above the baseline by more than chance explains."""
        best = self.best
        return best is not None and best.errors_above(self.baseline) >= LUCKY_ERRORS

    @property
    def lost_share(self) -> float:
        """The share of its best gain that the run has lost, or 0 if chance explains the loss."""
        best, latest = self.best, self.run.latest
        if not (best and self.ever_gained and best.errors_above(latest) >= LUCKY_ERRORS):
            return 0.0
        return (best.mean - latest.mean) / (best.mean - self.baseline.mean)

    @property
    def is_losing(self) -> bool:
        return self.lost_share > _NOTABLE_LOSS

    @property
    def is_rising(self) -> bool:
        """Whether the return has lately reached a new level, which may be below the baseline."""
        return self.run.level_step > (1 - _RECENT_SHARE) * self.run.step and not self.is_losing

    def is_stuck(self, steps: float, episodes: int) -> bool:
        """Whether the run has not gained, although it has had this many steps and episodes."""
        return not (self.has_gained or self.is_rising) and self._has_had(steps, episodes)

    def gains_little(self, steps: float = 30_000, episodes: int = 50) -> bool:
        """Whether the gain is small at best, although the run has had these steps and episodes."""
        return not self.has_gained_much and self._has_had(steps, episodes)

    def _has_had(self, steps: float, episodes: int) -> bool:
        """Return True, or leave the check out if the run is still too short."""
        run = self.run
        if run.step < steps * (1 if run.episodes >= episodes else _STEPS_FOR_FEW_EPISODES):
            raise CannotEvaluateError(reason="the run is too short to tell")
        return True


def has_gained(result: ResultView) -> bool:
    """Return whether the run is known to have gained, for a check that can run without a return."""
    try:
        return Standing.of(result).has_gained
    except CannotEvaluateError:
        return False

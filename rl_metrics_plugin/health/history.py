"""What the checks remember of a run's return, and how that stands against its baseline."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import count, mapping_at, scalar
from rl_metrics_plugin.metrics.episodes import is_placeholder

_MOST_EPISODES = 100  # A reported mean is over at most this many.
_SETTLED_EPISODES = 20  # A mean over fewer is too much a matter of luck to count as a best.
_FEW_EPISODES = 10
_POOLED_RESULTS = 3
_ROUNDING = 1e-6
LUCKY_ERRORS = 4  # The best of many results has had many chances to be lucky.

_CLEAR_ERRORS = 2.5
_LARGE_DEVIATIONS = 2
_NOTABLE_LOSS = 1 / 3
_RECENT_SHARE = 1 / 3  # Of the steps so far.
# A run with long episodes need not wait for their number once it has this many times the steps.
_STEPS_FOR_FEW_EPISODES = 9


class Estimate(NamedTuple):
    """A mean return, with what it takes to judge its error. It is stored as a list."""

    mean: float
    deviation: float  # The standard deviation of one episode's return.
    episodes: int

    @property
    def assured(self) -> float:
        """The mean less two of its standard errors, which one rare large reward cannot raise."""
        return self.mean - 2 * self.deviation / math.sqrt(self.episodes)

    def errors_above(self, other: "Estimate") -> float:
        """Return by how many standard errors of their difference this mean is above the other."""
        errors = (each.deviation / math.sqrt(each.episodes) for each in (self, other))
        return (self.mean - other.mean) / math.hypot(*errors, _ROUNDING * (abs(other.mean) or 1))


@dataclass
class RunHistory:
    is_whole: bool | None = None  # Whether it begins with the run's first result. None until one.
    step: int = 0
    has_sampled: bool = False  # Whether the latest iteration sampled any step.
    episodes: int = 0  # How many have ended. Where results do not say, 20 for each result.
    has_episodes: bool = False
    is_zero_sum: bool = False
    baseline_name: str = ""
    baseline: Estimate | None = None  # The return that the run has to beat.
    best: Estimate | None = None
    recent: Sequence[Estimate] = ()  # The latest results with new episodes. Each counts only those.
    rollbacks: int = 0
    episodes_at_rollback: int = 0
    level: Estimate | None = None  # The first return, and then each that is clearly above it.
    level_step: int = 0  # When the run last rose to a new level.

    def __post_init__(self) -> None:
        stored = self.baseline, self.best, self.level
        self.baseline, self.best, self.level = (each and Estimate(*each) for each in stored)
        self.recent = [Estimate(*each) for each in self.recent]

    def add(self, rl: Mapping[str, Any], *, is_first: bool) -> None:
        """Take in the `rl` of the next result. `is_first` says that it may be the run's first."""
        self.is_whole = is_first if self.is_whole is None else self.is_whole
        step = count(rl.get("step")) or self.step
        self.step, self.has_sampled = step, step > self.step
        sampling = mapping_at(rl, "sampling")
        if self.baseline is None:
            self._find_baseline(mapping_at(rl, "step_zero", "random"), sampling)
        self.has_episodes |= "return_mean" in sampling and not is_placeholder(sampling)
        latest = _estimate(sampling, self.baseline)
        if latest is None:
            return
        total = count(sampling.get("episodes")) or self.episodes + _SETTLED_EPISODES
        new = min(total - self.episodes, _MOST_EPISODES)
        self.episodes = total
        if new <= 0 and self.recent:  # The same episodes as before, or a count that has gone back.
            *self.recent, (_, _, new) = self.recent
        self.recent = [*self.recent, latest._replace(episodes=max(new, 1))][-_POOLED_RESULTS:]
        self.best = self.better_of(self.best)
        self.level = self.level or self.better_of(None)
        if self.level and self.latest.errors_above(self.level) >= LUCKY_ERRORS:
            self.level = self.latest
            self.level_step = step
        self.is_zero_sum = latest[:2] == (0, 0) and any(
            abs(number(part, name)) > 0
            for kind in ("agents", "policies")
            for part in mapping_at(sampling, kind).values()
            for name in ("return_mean", "return_max")
        )

    def better_of(self, best: Estimate | None) -> Estimate | None:
        """Return the latest return if it is above `best` and no matter of luck, and else `best`."""
        if not self.recent or self.fresh_episodes < _SETTLED_EPISODES:
            return best
        return self.latest if best is None or self.latest.assured > best.assured else best

    def count_rollbacks(self, rollbacks: int) -> None:
        """Take in the count after a result. Earlier episodes say nothing of restored weights."""
        if rollbacks > self.rollbacks:
            self.rollbacks = rollbacks
            self.episodes_at_rollback = self.episodes
            self.recent = []

    @property
    def fresh_episodes(self) -> int:
        """How many of the episodes in the latest mean have ended since the last rollback."""
        return min(max(self.episodes - self.episodes_at_rollback, 1), _MOST_EPISODES)

    @property
    def is_mean_fresh(self) -> bool:
        """Whether no episode from before the last rollback can still be in the mean."""
        return not self.rollbacks or self.fresh_episodes == _MOST_EPISODES

    def _find_baseline(self, random: Mapping[str, Any], sampling: Mapping[str, Any]) -> None:
        if found := _estimate(mapping_at(random, "extended")) or _estimate(random):
            self.baseline_name = "a random policy's"
            self.baseline = found
        # The first few episodes to end are the shortest, and no fair sample.
        elif self.is_whole and (first := _estimate(sampling)) and first.episodes >= _FEW_EPISODES:
            self.baseline_name = "the run's first"
            self.baseline = first

    @property
    def latest(self) -> Estimate:
        """The return in the latest result that had one."""
        return self.recent[-1]._replace(episodes=self.fresh_episodes)

    @property
    def now(self) -> Estimate | None:
        """The return over the last few results, which has a smaller error than any one of them."""
        episodes = sum(each.episodes for each in self.recent)
        if not episodes:
            return None
        mean = sum(each.mean * (each.episodes / episodes) for each in self.recent)
        deviation = max(each.deviation for each in self.recent)
        return Estimate(mean, deviation, max(episodes, self.fresh_episodes))


def number(metrics: Mapping[str, Any], name: str) -> float:
    """Return a metric, or NaN if it is absent, so that every comparison with it is false."""
    value = scalar(metrics.get(name))
    return math.nan if value is None else value


def _estimate(episodes: Mapping[str, Any], baseline: Estimate | None = None) -> Estimate | None:
    """Read a set of episodes. If it tells nothing of their spread, take that of `baseline`."""
    mean = number(episodes, "return_mean")
    deviation = number(episodes, "return_std")
    if is_placeholder(episodes) or not math.isfinite(mean):
        return None
    n = count(episodes.get("episodes")) or _SETTLED_EPISODES
    if math.isnan(deviation):
        # The largest variance that the range allows (Bhatia and Davis 2000), which returns of 0 or
        # 1 reach. Bell-shaped returns have far less, so the baseline's spread may cap it.
        above = number(episodes, "return_max") - mean
        below = mean - number(episodes, "return_min")
        deviation = math.sqrt(abs(above * below))
        n = min(n, _MOST_EPISODES)
        if baseline:
            deviation = min(deviation, max(baseline.deviation, abs(above + below) / 4))
    if not math.isfinite(deviation):
        deviation = baseline.deviation if baseline else 0.0
    return Estimate(mean, deviation, n)


@dataclass(frozen=True)
class ReturnVsBaseline:
    run: RunHistory
    now: Estimate
    baseline: Estimate
    best: Estimate | None

    @classmethod
    def of(cls, run: RunHistory) -> "ReturnVsBaseline":
        now = run.now
        if now is None:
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
        best = self.best
        latest = self.run.latest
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


class CannotEvaluateError(KeyError):
    """A result lacks what a check needs. The argument, if there is one, is the missing key."""

    def __init__(self, *key: str, reason: str = "") -> None:
        super().__init__(*key)
        self.reason = reason

"""What the checks on the return remember of a run. It does not grow with the run's length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import count, mapping_at, scalar
from rl_metrics_plugin.common.stored_fields import StoredFields
from rl_metrics_plugin.metrics.episodes import is_placeholder

STORED_HISTORY = StoredFields(
    "is_whole step has_sampled episodes has_episodes is_zero_sum baseline_name baseline best recent"
    " rollbacks episodes_at_rollback level level_step"
)

_MOST_EPISODES = 100  # A reported mean is over at most this many.
_SETTLED_EPISODES = 20  # A mean over fewer is too much a matter of luck to count as a best.
_FEW_EPISODES = 10
_POOLED_RESULTS = 3
_ROUNDING = 1e-6
LUCKY_ERRORS = 4  # The best of many results has had many chances to be lucky.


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
        if (latest := _estimate(sampling, self.baseline)) is None:
            return
        total = count(sampling.get("episodes")) or self.episodes + _SETTLED_EPISODES
        new, self.episodes = min(total - self.episodes, _MOST_EPISODES), total
        if new <= 0 and self.recent:  # The same episodes as before, or a count that has gone back.
            *self.recent, (_, _, new) = self.recent
        self.recent = [*self.recent, latest._replace(episodes=max(new, 1))][-_POOLED_RESULTS:]
        self.best = self.better_of(self.best)
        self.level = self.level or self.better_of(None)
        if self.level and self.latest.errors_above(self.level) >= LUCKY_ERRORS:
            self.level, self.level_step = self.latest, step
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
            self.rollbacks, self.episodes_at_rollback, self.recent = rollbacks, self.episodes, []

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
            self.baseline_name, self.baseline = "a random policy's", found
        # The first few episodes to end are the shortest, and no fair sample.
        elif self.is_whole and (first := _estimate(sampling)) and first.episodes >= _FEW_EPISODES:
            self.baseline_name, self.baseline = "the run's first", first

    @property
    def latest(self) -> Estimate:
        """The return in the latest result that had one."""
        return self.recent[-1]._replace(episodes=self.fresh_episodes)

    @property
    def now(self) -> Estimate | None:
        """The return over the last few results, which has a smaller error than any one of them."""
        if not (episodes := sum(each.episodes for each in self.recent)):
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
    mean, deviation = number(episodes, "return_mean"), number(episodes, "return_std")
    if is_placeholder(episodes) or not math.isfinite(mean):
        return None
    n = count(episodes.get("episodes")) or _SETTLED_EPISODES
    if math.isnan(deviation):
        # The largest variance that the range allows (Bhatia and Davis 2000), which returns of 0 or
        # 1 reach. Bell-shaped returns have far less, so the baseline's spread may cap it.
        above, below = number(episodes, "return_max") - mean, mean - number(episodes, "return_min")
        deviation, n = math.sqrt(abs(above * below)), min(n, _MOST_EPISODES)
        if baseline:
            deviation = min(deviation, max(baseline.deviation, abs(above + below) / 4))
    if not math.isfinite(deviation):
        deviation = baseline.deviation if baseline else 0.0
    return Estimate(mean, deviation, n)

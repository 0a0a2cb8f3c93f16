"""What the checks on the return remember of a run. It does not grow with the run's length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import count, mapping_at, scalar
from rl_metrics_plugin.common.stored_fields import StoredFields
from rl_metrics_plugin.metrics.episodes import is_placeholder

STORED_HISTORY = StoredFields("is_whole step has_sampled mean_return best_return baseline")

_MOST_EPISODES = 100  # A reported mean is over at most this many.
_SETTLED_EPISODES = 20  # A mean over fewer is too much a matter of luck to count as a best.


class Baseline(NamedTuple):
    """The return that a run has to beat. It is stored as a list, in this order."""

    name: str
    mean: float
    deviation: float  # The standard deviation of one episode's return.

    def __str__(self) -> str:
        return f"{self.name} {self.mean:.4g}"


@dataclass
class RunHistory:
    is_whole: bool | None = None  # Whether it begins with the run's first result. None until one.
    step: int = 0
    has_sampled: bool = False  # Whether the latest iteration sampled any step.
    mean_return: float = math.nan
    best_return: float = -math.inf
    baseline: Baseline | None = None

    def __post_init__(self) -> None:
        self.baseline = Baseline(*self.baseline) if self.baseline else None

    def add(self, rl: Mapping[str, Any], *, is_first: bool) -> None:
        """Take in the `rl` of the next result. `is_first` says that it may be the run's first."""
        self.is_whole = is_first if self.is_whole is None else self.is_whole
        step = count(rl.get("step")) or self.step
        self.step, self.has_sampled = step, step > self.step
        sampling = mapping_at(rl, "sampling")
        self.mean_return = number(sampling, "return_mean")
        if not number(sampling, "episodes") < _SETTLED_EPISODES:  # So an unknown count passes.
            self.best_return = max(self.best_return, self.mean_return)
        self.baseline = (
            self.baseline
            or _baseline("a random policy's", mapping_at(rl, "step_zero", "random"))
            or _baseline("the run's first", sampling if self.is_whole else {})
        )

    @property
    def is_return_poor(self) -> bool:
        """Whether the return is within 2.5 standard errors, over ten episodes, of the baseline."""
        base = self.baseline
        return base is not None and self.mean_return <= base.mean + 0.8 * base.deviation

    @property
    def was_good(self) -> bool:
        """Whether the return has ever been two standard deviations above the baseline."""
        base = self.baseline
        return base is not None and self.best_return > base.mean + 2 * base.deviation


def number(metrics: Mapping[str, Any], name: str) -> float:
    """Return a metric, or NaN if it is absent, so that every comparison with it is false."""
    value = scalar(metrics.get(name))
    return math.nan if value is None else value


def _baseline(name: str, episodes: Mapping[str, Any]) -> Baseline | None:
    mean = number(episodes, "return_mean")
    if is_placeholder(episodes) or not math.isfinite(mean):
        return None
    spread = number(episodes, "return_max") - number(episodes, "return_min")
    # Results hold no deviation. The range of n normal draws gives one, by Blom's approximation.
    n = min(max(count(episodes.get("episodes")) or _MOST_EPISODES, 2), _MOST_EPISODES)
    deviation = spread / (2 * NormalDist().inv_cdf((n - 0.375) / (n + 0.25)))
    return Baseline(name, mean, deviation if math.isfinite(deviation) else 0.0)

"""What the checks remember of a run. Its size does not grow with the run's length."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at, scalar
from rl_metrics_plugin.metrics.episodes import is_placeholder

WINDOW = 10
_TRACED = ("entropy", "explained_variance", "policy_lag")
_MOST_EPISODES = 100  # That a reported mean is over.
_SETTLED_EPISODES = 20  # A mean over fewer is too much a matter of luck to count as a best.


@dataclass
class Trace:
    """One figure over the iterations that had it."""

    first: float = math.nan
    best: float = -math.inf
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW))

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self.first = self.first if self.recent else value
            self.best = max(self.best, value)
            self.recent.append(value)


@dataclass(frozen=True)
class Baseline:
    name: str
    mean: float
    deviation: float  # Of one episode's return.

    def __str__(self) -> str:
        return f"{self.name} {self.mean:.4g}"


class RunHistory:
    """`is_whole` says that it begins with the run's first result, and not at a checkpoint."""

    def __init__(self, *, is_whole: bool) -> None:
        self.is_whole = is_whole
        self.results = self.step = 0
        self.has_sampled = False  # In the latest iteration.
        self.has_learned = False
        self.silent_since = 0  # The step of the last loss, or the one at which this began.
        self.mean_return = math.nan
        self.best_return = -math.inf
        self.baseline: Baseline | None = None
        self.traces: dict[tuple[str, str], Trace] = defaultdict(Trace)  # By policy and figure.

    def add(self, rl: Mapping[str, Any]) -> None:
        step = count(rl.get("step")) or self.step
        if not self.is_whole and not self.results:
            self.silent_since = step
        self.results += 1
        self.step, self.has_sampled = step, step > self.step
        for policy, figures in mapping_at(rl, "learner").items():
            # An idle learner may go on reporting its settings.
            if any("loss" in name for name in figures):
                self.silent_since, self.has_learned = step, True
            for name in figures.keys() & _TRACED:
                self.traces[policy, name].add(number(figures, name))

        sampling = mapping_at(rl, "sampling")
        self.mean_return = number(sampling, "return_mean")
        if not number(sampling, "episodes") < _SETTLED_EPISODES:
            self.best_return = max(self.best_return, self.mean_return)
        self.baseline = (
            self.baseline
            or _baseline("a random policy's", mapping_at(rl, "step_zero", "random"))
            or _baseline("the run's first", sampling if self.is_whole else {})
        )

    @property
    def is_return_poor(self) -> bool:
        """Within 2.5 standard errors of a mean over ten episodes."""
        base = self.baseline
        return base is not None and self.mean_return <= base.mean + 0.8 * base.deviation

    @property
    def was_good(self) -> bool:
        base = self.baseline
        return base is not None and self.best_return > base.mean + 2 * base.deviation


def number(figures: Mapping[str, Any], name: str) -> float:
    """NaN if it is absent, so that every comparison with it is false."""
    value = scalar(figures.get(name))
    return math.nan if value is None else value


def _baseline(name: str, figures: Mapping[str, Any]) -> Baseline | None:
    mean = number(figures, "return_mean")
    if is_placeholder(figures) or not math.isfinite(mean):
        return None
    spread = number(figures, "return_max") - number(figures, "return_min")
    # Results hold no deviation. The range of n normal draws gives one, by Blom's approximation.
    n = min(max(count(figures.get("episodes")) or _MOST_EPISODES, 2), _MOST_EPISODES)
    deviation = spread / (2 * NormalDist().inv_cdf((n - 0.375) / (n + 0.25)))
    return Baseline(name, mean, deviation if math.isfinite(deviation) else 0.0)

"""Combines the values that a metric takes over several updates or towers.

No reduction skips a NaN, since a NaN is usually the very thing that the user is looking for.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

Reduction = Literal["mean", "sum", "min", "max", "last"]

_MAX_HELD = 16  # When a metric has this many values, they are folded into one.


def reduction_by_prefix(name: object) -> Reduction:
    """Return RLlib's reduction for a stat: the mean, unless it starts with `min_` or `max_`."""
    prefix = name[:4] if isinstance(name, str) else ""
    return "min" if prefix == "min_" else "max" if prefix == "max_" else "mean"


def combine(how: Reduction, values: Sequence[float], weights: Sequence[float] = ()) -> float:
    """Reduce one or more values. Only a mean uses `weights`, which are equal by default."""
    if how == "sum":
        return sum(values)
    if how == "last" or values.count(values[0]) == len(values):  # A constant stays exact.
        return values[-1]
    if how != "mean":
        return math.nan if any(map(math.isnan, values)) else {"min": min, "max": max}[how](values)
    terms = [v * w for v, w in zip(values, weights, strict=True)] if weights else values
    total = sum(terms)
    return (math.fsum(terms) if math.isfinite(total) else total) / (sum(weights) or len(values))


class Reducer:
    """Reduces the metrics of any number of updates in constant memory.

    `reduction_of` says how to reduce the metric with a given name.
    """

    def __init__(self, reduction_of: Callable[[Any], Reduction] = reduction_by_prefix) -> None:
        self._reduction_of = reduction_of
        self._values: dict[Any, list[float]] = defaultdict(list)
        self._folded: dict[Any, int] = defaultdict(int)  # Extra values folded into the first.

    def add(self, metrics: Mapping[Any, float]) -> None:
        """Add the metrics of one update."""
        for name, value in metrics.items():
            (held := self._values[name]).append(value)
            if len(held) == _MAX_HELD:
                held[:] = [self._reduce(name)]
                self._folded[name] += _MAX_HELD - 1

    def result(self) -> dict[Any, float]:
        """Return each metric, reduced over all updates so far."""
        return {name: self._reduce(name) for name in self._values}

    def _reduce(self, name: Any) -> float:
        held = self._values[name]
        weights = [1 + self._folded[name], *[1] * (len(held) - 1)]
        return combine(self._reduction_of(name), held, weights)

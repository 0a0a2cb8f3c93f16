"""Combines the values that a metric takes over several updates or towers.

No reduction skips a NaN, since a NaN is usually the very thing that the user is looking for.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

Reduction = Literal["mean", "sum", "min", "max", "last"]

_MAX_HELD = 64  # The metrics of this many updates are folded together.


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
        self._held: list[Mapping[Any, float]] = []
        self._folded: dict[Any, tuple[float, int]] = {}  # Each value, and how many it stands for.

    def add(self, metrics: Mapping[Any, float]) -> None:
        """Add the metrics of one update. The caller must not change them afterwards."""
        self._held.append(metrics)
        if len(self._held) == _MAX_HELD:
            self._fold()

    def result(self) -> dict[Any, float]:
        """Return each metric, reduced over all updates so far."""
        self._fold()
        return {name: value for name, (value, _) in self._folded.items()}

    def _fold(self) -> None:
        held, self._held = self._held, []
        for name in dict.fromkeys(itertools.chain.from_iterable(held)):
            values = [metrics[name] for metrics in held if name in metrics]
            weights = [1] * len(values)
            if earlier := self._folded.get(name):
                values, weights = [earlier[0], *values], [earlier[1], *weights]
            self._folded[name] = combine(self._reduction_of(name), values, weights), sum(weights)

"""Tells which values lie far outside a run's own history."""

from collections.abc import Mapping
from typing import Any

FACTOR = 1000
FIRST_LIMIT = 1e15  # For a value that has no history yet.

# A task may pay a rare large reward, so rewards and their sums have more room.
_REWARD_FACTOR = 50_000
_REWARDS = tuple(
    f"batch/{k}" for k in ("rewards", "discounted_returns", "value_targets", "advantages")
)
_LARGE_REWARD = 10


class OutlierDetector:
    """Sets the limits above which a magnitude, such as a loss or a gradient norm, is an outlier.

    Each name has a level: its largest magnitude so far, and at least 1. The limit is `FACTOR` times
    that level.

    A level grows no faster than the square of the number of updates. So any exponential growth
    stands out in the end, however small each of its steps. Outliers that keep coming become normal,
    because each batch with an outlier doubles the level.
    """

    def __init__(self, levels: Mapping[str, float] | None = None, updates: int = 0) -> None:
        """After a restore, the arguments are what `state` has returned."""
        self._updates = updates
        self._levels = dict(levels or {})
        self._peaks = dict(self._levels)
        self._seen_at = dict.fromkeys(self._levels, updates)  # The last update that measured each.
        self._doubled_at: dict[str, int] = {}

    def state(self) -> dict[str, Any]:
        return {"levels": dict(self._levels), "updates": self._updates}

    def limits(self, sizes: Mapping[str, float]) -> dict[str, float]:
        """Return the limit above which a value is an outlier, for `sizes` and all earlier names."""
        levels = self._levels
        factors: dict[str, float] = dict.fromkeys(_REWARDS, _REWARD_FACTOR)
        excess = max(
            (sizes[k] / levels[k] for k in _REWARDS if k in sizes and k in levels), default=0
        )
        if _LARGE_REWARD < excess <= _REWARD_FACTOR:  # The critic's squared error follows from it.
            factors |= {"loss": FACTOR * excess**2, "gradients": FACTOR * excess}
        return {
            name: factors.get(name, FACTOR) * levels[name] if name in levels else FIRST_LIMIT
            for name in {**sizes, **levels}
        }

    def are_ordinary(self, sizes: Mapping[str, float]) -> bool:
        """A quick test that is true only if no size is an outlier. A NaN fails it."""
        return all(size <= self.lowest_limit(name) for name, size in sizes.items())

    def lowest_limit(self, name: str) -> float:
        """Return a magnitude up to which this value is no outlier, whatever the others are."""
        return FACTOR * self._levels[name] if name in self._levels else FIRST_LIMIT

    def start_from(self, sizes: Mapping[str, float]) -> None:
        """Set the first level of each name that has no history."""
        for name, size in sizes.items():
            if name not in self._levels and size <= FIRST_LIMIT:
                self._levels[name] = self._peaks[name] = max(size, 1.0)

    def add(self, sizes: Mapping[str, float], step: int, updates: int = 1) -> None:
        """Record the largest magnitudes of some updates. All on one batch have the same `step`."""
        self._updates += updates
        for name, size in sizes.items():
            level = self._levels.get(name)
            seen_at = self._seen_at.get(name, 0)
            self._seen_at[name] = self._updates
            if level is None:
                self.start_from({name: size})
            elif size <= FACTOR * level:
                if size > level or self._peaks[name] > level:
                    peak = self._peaks[name] = max(self._peaks[name], size)
                    growth = ((self._updates + 1) / (seen_at + 1)) ** 2
                    self._levels[name] = min(peak, level * growth)
            elif size <= FIRST_LIMIT and self._doubled_at.get(name) != step:
                self._levels[name] = 2 * level
                self._doubled_at[name] = step
                self._peaks[name] = max(self._peaks[name], 2 * level)

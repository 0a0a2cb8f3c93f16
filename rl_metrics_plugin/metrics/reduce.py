"""Reduces the figures of many updates in constant memory."""

from collections.abc import Mapping


class Reducer:
    """As `LearnerInfoBuilder` does: the mean, except under `min_` and `max_`. A NaN stays."""

    def __init__(self) -> None:
        self._figures: dict[str, float] = {}
        self._counts: dict[str, int] = {}

    def add(self, figures: Mapping[str, float]) -> None:
        held, counts = self._figures, self._counts
        for name, value in figures.items():
            if name.startswith(("min_", "max_")):
                best = held.get(name, value)
                beats = value < best if name.startswith("min_") else value > best
                held[name] = value if beats or value != value else best
            else:
                held[name] = held.get(name, 0.0) + value
                counts[name] = counts.get(name, 0) + 1

    def figures(self) -> dict[str, float]:
        return {name: value / self._counts.get(name, 1) for name, value in self._figures.items()}

"""Recognizes the rows of totals that people add below the results in a spreadsheet."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

_FEWEST_ROWS = 3  # After two rows, the next iteration equals the sum of those before it.
_ROUNDING = 0.5  # A sum or a mean may be shown as a whole number.


@dataclass
class _Column:
    rows: int = 0
    total: float = 0
    least: float = math.inf
    most: float = -math.inf

    def add(self, value: float) -> None:
        self.rows, self.total = self.rows + 1, self.total + value
        self.least, self.most = min(self.least, value), max(self.most, value)

    def is_summarized_by(self, value: float) -> bool:
        return self.rows >= _FEWEST_ROWS and (
            value in (self.least, self.most)
            or min(abs(value - self.total), abs(value - self.total / self.rows)) <= _ROUNDING
        )


class Totals:
    """Follows some columns of a table, one row at a time."""

    def __init__(self, columns: Collection[str]) -> None:
        self._names = columns
        self._columns: defaultdict[str, _Column] = defaultdict(_Column)

    def is_summary(self, row: Mapping[str, Any]) -> bool:
        """Return whether each number is the sum, mean, least or most of the results above it."""
        numbers = {
            name: value
            for name in self._names
            if isinstance(value := row.get(name), int | float) and math.isfinite(value)
        }
        matches = (self._columns[name].is_summarized_by(n) for name, n in numbers.items())
        if len(numbers) > 1 and all(matches):
            return True
        for name, value in numbers.items():
            self._columns[name].add(value)
        return False

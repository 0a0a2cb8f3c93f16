"""Holds the numbers of many results by metric, so that no work on them goes row by row."""

import itertools
from array import array
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import MAX_DEPTH, Array, scalar
from rl_metrics_plugin.stored.readers.text_files import TEXT_KEYS, revived

_NUMBERS = {float, int, bool}
_NO_ROW: dict[str, Any] = {}
_LONGEST_NUMBER = 80  # As text, such as `tensor(0.5, device='cuda:0', grad_fn=<MeanBackward0>)`.


class Series(NamedTuple):
    """One metric: the rows that have it, in order, and its values there."""

    rows: Array
    values: Array

    @classmethod
    def dense(cls, values: Array) -> "Series":
        return cls(np.arange(len(values)), np.asarray(values, float))

    def where(self, keep: Array) -> "Series":
        return Series(self.rows[keep], self.values[keep])

    def within(self, rows: Array) -> "Series":
        return self.where(np.isin(self.rows, rows))

    def last_in_each_row(self) -> "Series":
        return self.where(np.diff(self.rows, append=-1) != 0)

    def moved(self, new_rows: Array) -> "Series":
        """Give row `n` the number `new_rows[n]`, or leave it out if that is -1."""
        rows = new_rows[self.rows]
        return Series(rows, self.values).where(rows >= 0)

    def latest(self, rows: Array) -> Array:
        """Return the index of the last value up to each of `rows`, or -1 if there is none."""
        return self.rows.searchsorted(rows, side="right") - 1

    def filled(self, size: int, absent: float = np.nan) -> Array:
        values = np.full(size, absent, float)
        values[self.rows] = self.values
        return values

    def carried(self, size: int, before: float = np.nan) -> Array:
        """Return the latest value up to each row, and `before` ahead of the first."""
        values: Array = np.append(self.values, before)[self.latest(np.arange(size))]
        return values


NOTHING = Series(np.empty(0, np.int64), np.empty(0))

Columns = dict[str, Series]  # By their keys, which are joined with `/` as Tune's are.


def joined(parts: Iterable[Series]) -> Series:
    """Return all of their values by row. Within a row, they keep their order."""
    rows, values = (np.concatenate(each) for each in zip(NOTHING, *parts, strict=True))
    return Series(rows, values).where(np.argsort(rows, kind="stable"))


def moved(columns: Columns, new_rows: Array) -> Columns:
    renumbered = {name: series.moved(new_rows) for name, series in columns.items()}
    return {name: series for name, series in renumbered.items() if len(series.rows)}


def counts(series: Series) -> Series:
    """Keep the values that can count steps or iterations, as whole numbers."""
    valid = series.where((series.values >= 0) & (series.values < 2**63))
    return Series(valid.rows, valid.values.round())


class ColumnBuilder:
    """Collects the single numbers in nested results. A list under a name in `spread` gives all."""

    def __init__(self, spread: Container[str] = ()) -> None:
        self.size = 0
        self._spread = spread
        self._cells: dict[str, tuple[array[int], array[float]]] = {}

    def add(self, results: Sequence[Mapping[str, Any]]) -> None:
        self._add_level(results, "", 0)
        self.size += len(results)

    def _add_level(self, branches: Sequence[Mapping[str, Any]], prefix: str, depth: int) -> None:
        all_rows = array("q", range(self.size, self.size + len(branches)))
        for key in dict.fromkeys(itertools.chain.from_iterable(branches)):
            if key in TEXT_KEYS:
                continue
            name = f"{prefix}{key}"
            cells = [branch.get(key) for branch in branches]
            kinds = set(map(type, cells))
            if dict in kinds and depth < MAX_DEPTH:
                inner = [cell if type(cell) is dict else _NO_ROW for cell in cells]
                self._add_level(inner, f"{name}/", depth + 1)
            if kinds <= _NUMBERS and (numbers := _floats(cells)):
                self._extend(name, all_rows, numbers)
            elif kinds - {dict, type(None)}:
                self._add_mixed(name, cells)

    def _add_mixed(self, name: str, cells: Sequence[Any]) -> None:
        rows = array("q")
        numbers = array("d")
        is_spread = name in self._spread
        for row, cell in enumerate(cells, self.size):
            if cell is None or type(cell) is dict or (_is_long(cell) and not is_spread):
                continue
            value = revived(cell)
            for part in value if is_spread and type(value) is list else [value]:
                if (number := scalar(part)) is not None:
                    rows.append(row)
                    numbers.append(number)
        if rows:
            self._extend(name, rows, numbers)

    def _extend(self, name: str, rows: "array[int]", numbers: "array[float]") -> None:
        if name not in self._cells:
            self._cells[name] = array("q"), array("d")
        self._cells[name][0].extend(rows)
        self._cells[name][1].extend(numbers)

    def columns(self) -> Columns:
        # One name may have come both nested and flat, and then out of order.
        return {
            name: _in_order(Series(np.frombuffer(rows, np.int64), np.frombuffer(values)))
            for name, (rows, values) in self._cells.items()
        }


def _floats(numbers: Sequence[Any]) -> "array[float] | None":
    try:
        return array("d", numbers)
    except OverflowError:
        return None


def _is_long(cell: Any) -> bool:
    """Whether a cell is plainly no single number."""
    kind = type(cell)
    return (kind is list and len(cell) != 1) or (kind is str and len(cell) > _LONGEST_NUMBER)


def _in_order(series: Series) -> Series:
    return series if (np.diff(series.rows) >= 0).all() else joined([series])

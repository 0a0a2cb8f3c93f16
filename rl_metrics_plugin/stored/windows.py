"""Picks the results of a long run on which the health checks are run."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.stored.readers.columns import NOTHING, Columns, Series

MOST_CHECKED_WHOLE = 250

_WINDOWS = 50
_IN_A_ROW = 10  # No built-in check waits for more.
_TO_RECOVER = 3
_MOST_CHANGES = 25
_KL = re.compile(r"(^|[/_])kl(_loss|_divergence)?$", re.IGNORECASE)


def rows_to_check(
    size: int, logged: Columns, returns: Sequence[Series], stages: Sequence[Series]
) -> Array:
    """Return all rows of a short run. Of a long one, return those that tell its story.

    Every value in `logged` and `returns` is searched for one that is not finite.
    """
    if size <= MOST_CHECKED_WHOLE:
        return np.arange(size)
    parts = [_evenly(size, _WINDOWS), np.arange(size - _IN_A_ROW, size)]
    for series in returns:
        if len(series.rows):
            parts += [series.rows[indices] for indices in _landmarks(series, size)]
    for series in (*logged.values(), *returns):
        parts += [series.rows[indices] for indices in _around_non_finite(series.values)]
    for name, series in logged.items():
        if _KL.search(name) and len(series.rows):
            parts.append(series.rows[[np.nan_to_num(series.values).argmax()]])
    for rows, values in stages:
        changes = np.flatnonzero(np.diff(values))[-_MOST_CHANGES:]
        parts += [rows[changes], rows[changes + 1]]
    return np.unique(np.concatenate([NOTHING.rows, *parts]))


def _evenly(size: int, number: int) -> Array:
    return np.linspace(0, size - 1, number).round().astype(int)


def _landmarks(series: Series, size: int) -> Iterator[Array]:
    """Yield the indices of a return's start, its best, its deepest fall and its end."""
    length = len(series.rows)
    values = np.where(np.isfinite(series.values), series.values, -np.inf)
    with np.errstate(invalid="ignore"):
        falls = np.nan_to_num(np.maximum.accumulate(values) - values, posinf=0)
    deepest = int(falls.argmax())
    yield np.array([values.argmax(), values[: deepest + 1].argmax()])
    # The first episodes give a baseline, and their number grows by about a half each time.
    yield np.geomspace(1, max(length / _WINDOWS, 1), _IN_A_ROW).astype(int) - 1
    yield np.arange(deepest - _IN_A_ROW + 1, deepest + _IN_A_ROW).clip(0, length - 1)
    if length < size / 2:  # The even rows of the whole run would miss it.
        yield _evenly(length, _WINDOWS // 2)
        yield np.arange(max(length - _TO_RECOVER, 0), length)


def _around_non_finite(values: Array) -> Iterator[Array]:
    is_finite = np.isfinite(values)
    if is_finite.all():
        return
    bad = np.flatnonzero(~is_finite)
    first_after_finite = np.flatnonzero(is_finite[:-1] & ~is_finite[1:])[:1]
    yield np.concatenate([bad[:1], first_after_finite, first_after_finite + 1])
    yield np.arange(bad[-1], min(bad[-1] + _TO_RECOVER + 1, len(values)))

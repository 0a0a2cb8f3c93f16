"""The log of another library: numbers under tags, which its table maps to our names."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import is_placeholder
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.metrics.sources import named
from rl_metrics_plugin.metrics.sources.libraries import Library
from rl_metrics_plugin.metrics.sources.named import RECENT_EPISODES, ResultBuilder, Tag
from rl_metrics_plugin.stored.logs.axes import Rows
from rl_metrics_plugin.stored.logs.base import LOGGED_SAMPLING, Log, Table, Wants
from rl_metrics_plugin.stored.readers.columns import NOTHING, Columns, Series, joined

_FAR_FROM_ZERO = 25  # Times the usual distance between two rows.
_LATE_SHARE = 0.1  # Of its steps. Many environments in step end their first episodes late.
_CHUNK = 1000


class TaggedLog(Log):
    def __init__(self, rows: Rows, library: Library, tags: Sequence[Tag]) -> None:
        self.size = len(rows.steps)
        self.logged = rows.columns
        self.axis = rows.axis
        self.library = library
        self._steps = rows.steps
        self._named, own = _translated(rows.columns, tags)
        self._own = {tag: series.last_in_each_row() for tag, series in own.items()}
        if self.size > 2:
            is_far = rows.steps[0] > _FAR_FROM_ZERO * max(np.median(np.diff(rows.steps)), 1)
            is_late = self.axis != "steps" or rows.steps[0] > _LATE_SHARE * rows.steps[-1]
            self.is_resumed = bool(is_far and is_late)

    @property
    def has_return(self) -> bool:
        return not self._named.keys().isdisjoint({"return_mean", "evaluation/return_mean"})

    def table(self, wants: Wants) -> Table:
        ours = {_key_of(name): series for name, series in self._named.items()}
        columns = {**self._own, **ours}
        return Table(self._steps, columns, frozenset(columns))

    def results(self, rows: Array) -> Iterator[dict[str, Any]]:
        builder = ResultBuilder()
        for start in range(0, len(rows), _CHUNK):
            ends = rows[start : start + _CHUNK]
            after = int(rows[start - 1]) if start else -1
            windows = (_latest_in_each(each, after, ends) for each in (self._named, self._own))
            for row, values, own in zip(ends.tolist(), *windows, strict=True):
                result = builder.build(int(self._steps[row]), values, own)
                if "return_mean" not in values and not is_placeholder(result["rl"]["sampling"]):
                    logged = {name: values[name] for name in named.SAMPLING_NAMES & values.keys()}
                    result[LOGGED_SAMPLING] = {"episodes": None, **logged}
                yield result


def _latest_in_each(columns: Columns, after: int, ends: Array) -> list[dict[str, float]]:
    """Return each metric's last value in each window of rows, of which the first is `after` one."""
    windows: list[dict[str, float]] = [{} for _ in ends]
    for name, series in columns.items():
        latest = series.latest(np.append(after, ends))
        having = np.flatnonzero(np.diff(latest))
        values = series.values[latest[1:][having]]
        for window, value in zip(having.tolist(), values.tolist(), strict=True):
            windows[window][name] = value
    return windows


def _key_of(name: str) -> str:
    if name in named.SAMPLING_NAMES:
        return f"rl/sampling/{name}"
    if name in named.LEARNER_NAMES:
        return f"rl/learner/{DEFAULT_POLICY}/{name}"
    return f"rl/{name}" if name in named.EVALUATION_NAMES else name


def _translated(logged: Columns, tags: Sequence[Tag]) -> tuple[Columns, Columns]:
    """Return the series under our names, and the rest under their tags. The first tag wins."""
    ours: Columns = {}
    own = dict(logged)
    for row in tags:
        if row.name != named.STEP and row.applies_to(logged):
            rows, values = logged[row.tag]
            earlier = ours.get(row.name, NOTHING)
            new = Series(rows, -values if row.is_negated else values)
            new = new.where(~np.isin(rows, earlier.rows))
            if len(new.rows):
                ours[row.name] = joined([earlier, new])
                own.pop(row.tag, None)
    by_episode = {name: ours.pop(name) for name in named.BY_EPISODE if name in ours}
    ours = {name: series.last_in_each_row() for name, series in ours.items()}
    if named.EPISODE_RETURN in by_episode:
        ours |= _over_recent_episodes(by_episode)
    for prefix in ("", "evaluation/"):
        _drop_means_of_nothing(ours, prefix)
    return ours, own


def _over_recent_episodes(by_episode: Columns) -> Columns:
    rows, returns = by_episode[named.EPISODE_RETURN]
    first = np.repeat(returns[:1], RECENT_EPISODES - 1)
    windows = sliding_window_view(np.concatenate([first, returns]), RECENT_EPISODES)
    metrics = {
        "return_min": Series(rows, windows.min(1)),
        "return_max": Series(rows, windows.max(1)),
        "episodes": Series(rows, np.arange(1.0, len(rows) + 1)),
    }
    means = dict(zip(named.BY_EPISODE, ("return_mean", "length_mean", "success_rate"), strict=True))
    for name, series in by_episode.items():
        sums = np.convolve(series.values, np.ones(RECENT_EPISODES))[: len(series.rows)]
        sizes = np.arange(1, len(sums) + 1).clip(max=RECENT_EPISODES)
        metrics[means[name]] = Series(series.rows, sums / sizes)
    return {name: series.last_in_each_row() for name, series in metrics.items()}


def _drop_means_of_nothing(ours: Columns, prefix: str) -> None:
    """A real episode has a length, so a NaN there means none, unless the return is a number."""
    lengths = ours.get(f"{prefix}length_mean", NOTHING)
    without_length = lengths.rows[np.isnan(lengths.values)]
    for name in (f"{prefix}{each}" for each in named.SAMPLING_NAMES):
        if name in ours and len(without_length):
            rows, values = ours[name]
            ours[name] = ours[name].where(~(np.isnan(values) & np.isin(rows, without_length)))

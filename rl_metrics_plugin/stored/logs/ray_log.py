"""The log of a Tune trial, or of this package: whole results, one in each row."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array, mapping_at, with_value
from rl_metrics_plugin.compat.results import upgrade_result
from rl_metrics_plugin.health.goal import RETURN
from rl_metrics_plugin.metrics.episodes import is_placeholder
from rl_metrics_plugin.metrics.sources.rllib import RunNormalizer
from rl_metrics_plugin.metrics.sources.rllib_episodes import has_bare_return, sampling_metrics
from rl_metrics_plugin.metrics.sources.rllib_layouts import episode_block, is_normalized
from rl_metrics_plugin.stored.logs.base import Log, Table, Wants
from rl_metrics_plugin.stored.logs.positions import STEP_KEYS, Chosen, first_counts
from rl_metrics_plugin.stored.logs.ray_columns import EPISODES, EVALUATION, STEP, derived, is_new
from rl_metrics_plugin.stored.readers.columns import (
    NOTHING,
    ColumnBuilder,
    Columns,
    counts,
    joined,
    moved,
)
from rl_metrics_plugin.stored.readers.scans import Result, Scan
from rl_metrics_plugin.stored.windows import MOST_CHECKED_WHOLE

_NOT_OWN = ("rl/", "info/", "config/")
_CHUNK = 100  # Results.


class RayLog(Log):
    def __init__(
        self, scans: Sequence[Scan], chosen: Chosen, config: Mapping[str, Any], faults: Faults
    ) -> None:
        self._scans = scans
        self._chosen = chosen
        self._config = config
        self._faults = faults
        self._ours: tuple[Columns, frozenset[str]] | None = None  # Some metrics, and all names.
        self.size = len(chosen.rows)
        self.logged = self._chosen_columns()
        has_steps = (first_counts(self.logged, STEP_KEYS, self.size) > 0).any()
        self.axis = "steps" if has_steps or not self.size else "iterations"

    def _chosen_columns(self) -> Columns:
        parts = []
        for number in np.unique(self._chosen.files):
            scan = self._scans[number]
            is_own = self._chosen.files == number
            if is_own.all() and len(scan.lines) == self.size:
                return scan.columns
            new_rows = np.full(len(scan.lines), -1)
            new_rows[self._chosen.rows[is_own]] = np.flatnonzero(is_own)
            parts.append(moved(scan.columns, new_rows))
        names = dict.fromkeys(itertools.chain(*parts))
        return {name: joined(part.get(name, NOTHING) for part in parts) for name in names}

    def _stored(self, rows: Array) -> Iterator[Result]:
        files, own_rows = (column[rows] for column in self._chosen)
        readers = [scan.results(own_rows[files == n]) for n, scan in enumerate(self._scans)]
        for number in files.tolist():
            result = next(readers[number], None)
            if result is None:
                raise self._scans[number].source.error(1, "it has changed while it was read")
            result.setdefault("config", self._config)
            yield result

    def _normalized(self, results: Iterable[Result]) -> Iterator[tuple[Result, Result]]:
        """Yield each result as it was stored, and as a live run's monitor would have made it."""
        normalizer = RunNormalizer(self._faults)
        for stored in results:
            result = stored
            with self._faults.guard("A result is not normalized"):
                result = upgrade_result(stored)
                result.update(normalizer.added_keys(result))
            yield stored, result

    def results(self, rows: Array) -> Iterator[Result]:
        results = (result for _, result in self._normalized(self._stored(rows)))
        if len(rows) == self.size:
            yield from results
            return
        # These two are counted on from result to result, and so have to be taken from all of them.
        table = self.table(lambda name: False)
        totals = {
            key: table.columns.get(key, NOTHING).carried(self.size) for key in (STEP, EPISODES)
        }
        for row, result in zip(rows.tolist(), results, strict=True):
            for key, total in totals.items():
                if is_normalized(result) and total[row] > 0:
                    result = with_value(result, tuple(key.split("/")), int(total[row]))
            yield result

    def table(self, wants: Wants) -> Table:
        def needs(name: str) -> object:
            return name in (STEP, EPISODES, RETURN) or wants(name)

        if self._ours is None or any(
            needs(name) and name not in self._ours[0] for name in self._ours[1]
        ):
            is_long = self.size > MOST_CHECKED_WHOLE
            quick = is_long and derived(self.logged, self.size, self._stored, needs, self._faults)
            self._ours = quick or self._row_by_row()
        ours, names = self._ours
        own = {k: series for k, series in self.logged.items() if not k.startswith(_NOT_OWN)}
        steps = counts(ours.get(STEP, NOTHING)).carried(self.size, 0)
        if self.axis != "steps":
            steps = counts(own.get("training_iteration", NOTHING)).carried(self.size, 0)
        return Table(steps.astype(np.int64), {**own, **ours}, frozenset({*own, *names}))

    def _row_by_row(self) -> tuple[Columns, frozenset[str]]:
        builder = ColumnBuilder()
        pairs = self._normalized(self._stored(np.arange(self.size)))
        while chunk := [{"rl": _as_logged(*pair)} for pair in itertools.islice(pairs, _CHUNK)]:
            builder.add(chunk)
        columns = builder.columns()
        new = is_new(columns, self.logged)
        columns |= {k: each.within(new) for k, each in columns.items() if k.startswith(EVALUATION)}
        return columns, frozenset(columns)


def _as_logged(stored: Result, result: Result) -> dict[str, Any]:
    """Return a result's metrics without placeholders, and without a return that it only keeps."""
    rl = dict(mapping_at(result, "rl")) if is_normalized(result) else {}
    for section in ("sampling", "evaluation"):
        if is_placeholder(mapping_at(rl, section)):
            del rl[section]
    if "sampling" in rl and not is_normalized(stored):
        is_kept = is_placeholder(sampling_metrics(stored))
        if is_kept and not has_bare_return(episode_block(stored)):
            del rl["sampling"]
    return rl

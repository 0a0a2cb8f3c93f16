"""Holds a stored run in memory as a table, for comparisons, charts and `load_runs`."""

import dataclasses
import math
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from rl_metrics_plugin.common.nested import Array, count, flatten, mapping_at, scalar
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.health.goal import RETURN
from rl_metrics_plugin.metrics.episodes import is_placeholder
from rl_metrics_plugin.stored.discover import StoredTrial, find_trials, stored_trials
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.report import TrialReport
from rl_metrics_plugin.stored.trial_reader import ReadOptions, TrialReader

STEP = "step"
SECONDS = "seconds"


class Curve(NamedTuple):
    """One metric of one run. The seconds are NaN where the run has not logged them."""

    steps: Array
    seconds: Array
    values: Array

    def at(self, step: float) -> float | None:
        """Return the value at `step`, in a straight line between two results, or None outside."""
        if not len(self.steps) or not self.steps[0] <= step <= self.steps[-1]:
            return None
        index = int(self.steps.searchsorted(step, side="right")) - 1
        if self.steps[index] == step:
            return float(self.values[index])
        near = slice(index, index + 2)
        return float(np.interp(step, self.steps[near], self.values[near]))


@dataclass(frozen=True, eq=False)
class RunTable:
    """A stored run. `columns` has a row for each result, and is null where one lacks a metric."""

    trial: StoredTrial
    config: dict[str, Any]  # With flat keys.
    columns: pa.Table  # The step, the seconds, and the metrics that were asked for.
    axis: Literal["steps", "iterations"]  # What the step counts.
    report: TrialReport  # It has the run's findings and its recorded events.
    names: Collection[str] = ()  # Of all the metrics that the run has.

    @property
    def name(self) -> str:
        return self.trial.name

    @property
    def curve_names(self) -> list[str]:
        return list(self.columns.column_names[2:])

    def curve(self, name: str) -> Curve:
        if name not in self.curve_names:
            return Curve(np.empty(0), np.empty(0), np.empty(0))
        index = 2 + self.curve_names.index(name)  # A user's metric may be called "step" too.
        rows = self.columns.select([0, 1, index]).filter(self.columns[index].is_valid())
        return Curve(*(column.to_numpy().astype(float) for column in rows.columns))


class _ColumnBuilder:
    """Collects the metrics that `wants` accepts from a run's results, in order."""

    def __init__(self, wants: Callable[[str], object]) -> None:
        self.names: set[str] = set()
        self.judged_metric: str | None = None  # It always gets a column.
        self._wants = wants
        self._steps = array("q")
        self._seconds = array("d")
        self._cells: dict[str, tuple[array[int], array[float]]] = {}  # The rows, and the values.
        self._evaluation = ""

    def add(self, result: Mapping[str, Any]) -> None:
        """Add a normalized result. One that counts no steps is placed at its iteration."""
        rl = dict(mapping_at(result, "rl"))
        step = count(rl.pop("step", result.get("training_iteration"))) or 0
        untrained = mapping_at(rl.pop("step_zero", {}), "untrained")
        if step and not self._steps and untrained and not is_placeholder(untrained):
            self._add_row(0, 0, {RETURN: untrained.get("return_mean")})

        evaluation = repr(rl.get("evaluation"))
        if evaluation == self._evaluation or is_placeholder(mapping_at(rl, "evaluation")):
            rl.pop("evaluation", None)
        self._evaluation = evaluation
        if is_placeholder(mapping_at(rl, "sampling")):
            rl.pop("sampling", None)
        own = {key: value for key, value in result.items() if key not in ("rl", "config", "info")}
        self._add_row(step, scalar(result.get("time_total_s")), flatten({**own, "rl": rl}))

    def _add_row(self, step: int, seconds: float | None, metrics: Mapping[str, Any]) -> None:
        self.names.update(metrics)
        for name, value in metrics.items():
            if (self._wants(name) or name == self.judged_metric) and (
                number := scalar(value)
            ) is not None:
                rows, values = self._cells.setdefault(name, (array("q"), array("d")))
                rows.append(len(self._steps))
                values.append(number)
        self._steps.append(step)
        self._seconds.append(math.nan if seconds is None else seconds)

    def table(self) -> pa.Table:
        columns = [pa.array(np.array(self._steps)), pa.array(np.array(self._seconds))]
        for rows, values in self._cells.values():
            column = np.zeros(len(self._steps))
            is_absent = np.ones(len(self._steps), bool)
            column[rows] = values
            is_absent[rows] = False
            columns.append(pa.array(column, mask=is_absent))
        names = [name.encode(errors="backslashreplace").decode() for name in self._cells]
        return pa.Table.from_arrays(columns, [STEP, SECONDS, *names])


def trials_at(paths: Iterable[StoragePath]) -> list[StoredTrial]:
    """Return each trial once. Trials of one name get their whole paths as names."""
    stored_trials.cache_clear()
    found = (trial for path in paths for trial in find_trials(path))
    trials = list({trial.folder.resolve(): trial for trial in found}.values())
    counts = Counter(trial.name for trial in trials)
    return [
        dataclasses.replace(each, name=str(each.folder)) if counts[each.name] > 1 else each
        for each in trials
    ]


def read_run(
    trial: StoredTrial,
    options: ReadOptions,
    wants: Callable[[str], object] | None,
    advance: Callable[[int], None] = lambda size: None,
) -> RunTable:
    """Read a trial. If it cannot be read, the report of the run says why.

    `wants` picks the metrics that get a column. With None, only the report is made.
    """
    config = flatten(trial.config())
    report = TrialReport(trial.name)
    builder = _ColumnBuilder(wants or (lambda name: False))
    try:
        reader = TrialReader(trial, options, advance)
        builder.judged_metric = reader.goal.metric
        report.read(reader, builder.add if wants else lambda result: None)
    except (StoredError, OSError) as error:
        no_columns = _ColumnBuilder(lambda name: False).table()
        return RunTable(
            trial, config, no_columns, "steps", TrialReport(trial.name, error=str(error))
        )
    axis: Literal["steps", "iterations"] = "steps" if reader.has_steps else "iterations"
    return RunTable(trial, config, builder.table(), axis, report, builder.names)

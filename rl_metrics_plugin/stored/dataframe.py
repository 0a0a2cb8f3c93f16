"""Gives stored runs as a pandas table."""

import os
from collections.abc import Iterable

import numpy as np
import pandas as pd

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import Location, StoragePath
from rl_metrics_plugin.stored.groups import group_runs, seed_of
from rl_metrics_plugin.stored.table import RunTable, read_run, trials_at
from rl_metrics_plugin.stored.trial_reader import ReadOptions


@public
def load_runs(path: Location | Iterable[Location]) -> pd.DataFrame:
    """Read stored runs of any source that `rl-metrics report` reads, as a table.

    It has a row for each result of each trial. The columns are `trial`, `group`, `seed`, `step` and
    `seconds`, then `config/<name>` for each setting in which groups differ, and then each metric
    under its key, such as `rl/sampling/return_mean`. A metric that a result lacks is `pd.NA`, and
    one that was not a number is NaN.

    Args:
        path: A run, an experiment or any folder above those, as a path or a URI. Or several.

    Example:
        >>> table = load_runs("results/sweep")  # doctest: +SKIP
        >>> table.groupby(["group", "seed"])["rl/sampling/return_mean"].last()  # doctest: +SKIP
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    options = ReadOptions(runs_checks=False)
    faults = Faults()
    runs = [read_run(t, options, lambda name: True) for t in trials_at(map(StoragePath.of, paths))]
    for report in (run.report for run in runs):
        for remark in filter(None, [*report.remarks, report.error]):
            faults.report(remark)
    tables = []
    for group in group_runs(runs):
        settings = {f"config/{key}": value for key, value in group.settings.items()}
        for run in group.runs:
            points = _points_of(run)
            labels = {"trial": run.name, "group": group.name, "seed": seed_of(run), **settings}
            columns = {name: [value] * len(points) for name, value in labels.items()}
            tables.append(pd.concat([pd.DataFrame(columns), points], axis=1))
    table = pd.concat(tables, ignore_index=True)
    first = ["trial", "group", "seed", "step", "seconds"]
    rest = sorted(set(table) - set(first), key=lambda name: (not name.startswith("config/"), name))
    return table[[*first, *rest]]


def _points_of(run: RunTable) -> pd.DataFrame:
    """Return a row for each step at which the run has a result. Of several, the last counts."""
    curves = {name: run.curve(name) for name in run.curve_names}
    steps = np.unique(np.concatenate([[], *(curve.steps for curve in curves.values())]))
    seconds = np.full(len(steps), np.nan)
    columns = {}
    for name, curve in curves.items():
        rows = steps.searchsorted(curve.steps)
        values = np.zeros(len(steps))
        is_absent = np.ones(len(steps), bool)
        values[rows] = curve.values
        is_absent[rows] = False
        seconds[rows] = curve.seconds
        columns[name] = pd.arrays.FloatingArray(values, is_absent)
    return pd.DataFrame({**columns, "step": steps.astype(np.int64), "seconds": seconds})

"""Gives stored runs as a pandas table."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import Location, StoragePath
from rl_metrics_plugin.stored.groups import group_runs, seed_of
from rl_metrics_plugin.stored.table import RunTable, read_run, trials_at
from rl_metrics_plugin.stored.trial_reader import ReadOptions


@public
def load_runs(
    path: Location | Iterable[Location], *, group_by: str | Sequence[str] = ()
) -> pd.DataFrame:
    """Read stored runs of any source that `rl-metrics report` reads, as a table.

    It has a row for each result of each trial. The columns are `trial`, `group`, `seed`, `step` and
    `seconds`, then `config/<name>` for each setting in which groups differ, and then each metric
    under its key, such as `rl/sampling/return_mean`. A metric that a result lacks is `pd.NA`, and
    one that was not a number is NaN.

    Args:
        path: A run, an experiment or any folder above those, as a path or a URI. Or several.
        group_by: The settings that make a group, as for `rl-metrics compare --group-by`.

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
    for group in group_runs(runs, [group_by] if isinstance(group_by, str) else group_by):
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
    steps, rows = np.unique(run.steps, return_inverse=True)
    columns = {}
    for name, series in run.columns.items():
        at_steps = series.moved(rows)
        is_absent = np.ones(len(steps), bool)
        is_absent[at_steps.rows] = False
        columns[name] = pd.arrays.FloatingArray(at_steps.filled(len(steps), 0), is_absent)
    seconds = np.full(len(steps), np.nan)
    seconds[rows] = run.seconds
    return pd.DataFrame({**columns, "step": steps.astype(np.int64), "seconds": seconds})

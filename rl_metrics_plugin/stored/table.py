"""Holds a stored run in memory as a table, for comparisons, charts and `load_runs`."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array, flatten
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, RETURN, WIN_RATE
from rl_metrics_plugin.metrics.sources.libraries import Axis
from rl_metrics_plugin.stored.configs import StoredConfig, read_config
from rl_metrics_plugin.stored.discover import StoredTrial, find_trials, stored_trials
from rl_metrics_plugin.stored.logs.base import Table, Wants
from rl_metrics_plugin.stored.logs.ray_columns import EPISODES
from rl_metrics_plugin.stored.readers.columns import NOTHING, Columns, Series, joined
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.recorded import COUNTS
from rl_metrics_plugin.stored.report import MARKED_STAGES, TrialReport
from rl_metrics_plugin.stored.trial_reader import ReadOptions, TrialReader

# The curves that begin at step 0, and where their first points are.
_UNTRAINED = {
    RETURN: "rl/step_zero/untrained/return_mean",
    WIN_RATE: "rl/step_zero/untrained/win_rate",
}
# The settings that a log may show, by the ends of their tags.
_LOGGED_SETTINGS = {
    "learning_rate": re.compile(r".*(learning.rate|(cur_|last_|/)lr)", re.IGNORECASE),
    "clip_range": re.compile("train/clip_range"),
}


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
    """A stored run, with a row for each result. A column has only the rows that have logged it."""

    trial: StoredTrial
    stored_config: StoredConfig
    steps: Array
    seconds: Array
    columns: Columns  # The metrics that were asked for.
    axis: Axis  # What the step counts.
    report: TrialReport  # It has the run's findings and its recorded events.
    names: Collection[str] = ()  # Of all the metrics that the run has.
    library: str = ""  # Unless the results are Tune's or ours.
    logged_settings: dict[str, float] = dataclasses.field(default_factory=dict)
    stop: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # As the run has recorded it.

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The config with flat keys."""
        return flatten(self.stored_config.settings)

    @property
    def name(self) -> str:
        return self.trial.name

    @property
    def is_timed(self) -> bool:
        return bool(np.isfinite(self.seconds).sum() > 1)

    def curve(self, name: str) -> Curve:
        rows, values = self.columns.get(name, NOTHING)
        return Curve(self.steps[rows].astype(float), self.seconds[rows], values)


def trials_at(paths: Iterable[StoragePath], *, allows_none: bool = False) -> list[StoredTrial]:
    """Return each trial once. Trials of one name get their whole paths as names."""
    stored_trials.cache_clear()
    found = (trial for path in paths for trial in find_trials(path, allows_none=allows_none))
    by_identity: dict[StoragePath, StoredTrial] = {}
    for trial in found:  # W&B keeps links to a run's event files, beside the files themselves.
        is_real = trial.identity.parent == next(iter(trial.files), trial.folder).parent.resolve()
        if is_real or trial.identity not in by_identity:
            by_identity[trial.identity] = trial
    trials = list(by_identity.values())
    counts = Counter(trial.name for trial in trials)
    folders = Counter(trial.folder for trial in trials)

    def path_of(trial: StoredTrial) -> str:
        return str(trial.folder if folders[trial.folder] == 1 else trial.identity)

    return [
        dataclasses.replace(each, name=path_of(each)) if counts[each.name] > 1 else each
        for each in trials
    ]


def read_run(
    trial: StoredTrial,
    options: ReadOptions,
    wants: Wants,
    advance: Callable[[int], None] = lambda size: None,
    config: StoredConfig | None = None,
) -> RunTable:
    """Read a trial. If it cannot be read, the report of the run says why.

    `wants` picks the metrics that get a column, besides the returns and the judged metric.
    """
    config = config or read_config(trial)
    report = TrialReport(trial.name)
    try:
        reader = TrialReader(trial, config, options, advance)
        always = {RETURN, EPISODES, EVALUATION_RETURN, WIN_RATE, reader.goal.metric}
        for_report = {*always, *_UNTRAINED.values(), MARKED_STAGES, reader.goal.stage}
        table = reader.log.table(
            lambda name: name in for_report or name.startswith(COUNTS) or wants(name)
        )
        if options.runs_checks:
            report.read(reader, table)
        report.remarks = reader.remarks
    except (StoredError, OSError) as error:
        unread = TrialReport(trial.name, error=str(error))
        return RunTable(trial, config, NOTHING.rows, NOTHING.values, {}, "steps", unread)
    log = reader.log
    return RunTable(
        trial,
        config,
        *_from_step_zero(table, lambda name: name in always or wants(name), report.judged_by),
        log.axis,
        report,
        table.names,
        log.library.name,
        _settings_in(log.logged),
        reader.stop,
    )


def _from_step_zero(table: Table, wants: Wants, judged_by: str) -> tuple[Array, Array, Columns]:
    """Return steps, seconds and columns. The untrained policy's return gets a row of its own."""
    curve = WIN_RATE if judged_by == WIN_RATE else RETURN
    untrained = table.columns.get(_UNTRAINED[curve], NOTHING).within(np.zeros(1))
    untrained = untrained.where(np.isfinite(untrained.values) & table.steps[:1].any())
    shift = len(untrained.rows)
    columns = {
        name.encode(errors="backslashreplace").decode(): Series(rows + shift, values)
        for name, (rows, values) in table.columns.items()
        if len(rows) and wants(name) and name != "rl/step" and not name.startswith("rl/step_zero/")
    }
    if shift:
        columns[curve] = joined([untrained, columns.get(curve, NOTHING)])

    seconds = table.columns.get("time_total_s", NOTHING).filled(len(table.steps))
    return np.pad(table.steps, (shift, 0)), np.pad(seconds, (shift, 0)), columns


def _settings_in(logged: Columns) -> dict[str, float]:
    """Return the first value of each setting that is constant or on a falling schedule."""
    settings = {}
    for name, pattern in _LOGGED_SETTINGS.items():
        for tag in sorted(filter(pattern.fullmatch, logged))[:1]:
            values = logged[tag].values
            if np.isfinite(values).all() and (np.diff(values) <= 0).all():
                digits = 4 if values[0] == values[-1] else 2
                settings[name] = float(f"{values[0]:.{digits}g}")
    return settings

"""Follows the runs below some paths while their files grow."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import scalar
from rl_metrics_plugin.common.storage import STATUS, StoragePath
from rl_metrics_plugin.loggers.events import EVENTS
from rl_metrics_plugin.metrics.budget import is_budget, used_share
from rl_metrics_plugin.metrics.sources.libraries import UNITY
from rl_metrics_plugin.run.stalls.watchdog import PAUSES_TO_A_STALL, SHORTEST_LIMIT_S
from rl_metrics_plugin.stored.configs import StoredConfig
from rl_metrics_plugin.stored.discover import (
    ERROR,
    StoredTrial,
    recorded_status,
    recorded_stops,
)
from rl_metrics_plugin.stored.readers.files import GrowingFiles, WholeFiles
from rl_metrics_plugin.stored.readers.text_files import StoredError
from rl_metrics_plugin.stored.table import RunTable, read_run, trials_at
from rl_metrics_plugin.stored.trial_reader import ReadOptions

_SECONDS_BETWEEN_SEARCHES = 5
_LONG_OVER_S = 3600  # What was read of files this old is not kept in memory.
# The settings in which other libraries store the length of a run, by what that counts.
_BUDGET_SETTINGS = {
    "steps": ("total_timesteps", "n_timesteps", "train_for_env_steps", "max_steps"),
    "iterations": ("max_iterations",),
}
_STEP_KEY = "rl/step"
_ENDS = ("done", "diverged", "failed", "interrupted", "killed")


class FollowedRun:
    """One run, which is read again whenever one of its files has changed."""

    table: RunTable
    state: str | None  # As it is recorded.
    written_at: float  # Of its newest log.

    def __init__(self, trial: StoredTrial, options: ReadOptions, *, follows: bool) -> None:
        self.trial = trial
        self.has_grown = False  # Since it was first read.
        self._options = options
        self._follows = follows
        self._files = self._new_reader()
        self._config: StoredConfig | None = None
        self._versions: object = None
        self._longest_pause_s = 0.0
        self.refresh()

    def _new_reader(self) -> WholeFiles:
        return GrowingFiles() if self._follows else WholeFiles()

    def refresh(self) -> None:
        trial = self.trial
        status = recorded_status(trial.folder)
        self.state = status and status.state
        logs = [_version_of(file) for file in (*trial.files, trial.evaluations) if file]
        records = [_version_of(trial.folder / name) for name in (EVENTS, STATUS, ERROR)]
        if (logs, records) != self._versions:
            self._read(written_at=max((written_at for _, written_at in logs), default=time.time()))
            self._versions = logs, records

    def _read(self, written_at: float) -> None:
        is_first = self._versions is None
        options = self._options._replace(files=self._files)
        table = read_run(self.trial, options, is_budget, config=self._config)
        if table.stored_config.known_from in ("results", "file"):
            self._config = table.stored_config
        if not is_first and table.report.results > self.table.report.results:
            self.has_grown = True
            self._longest_pause_s = max(self._longest_pause_s, written_at - self.written_at)
        # A file that is replaced as a whole may have been caught half written.
        if is_first or not table.report.error or self.table.report.error:
            self.table = table
        self.written_at = written_at
        self._stops = [self.table.stop, *recorded_stops([self.trial.folder])]
        if self.state in _ENDS or self.quiet_s > _LONG_OVER_S:
            self._files = self._new_reader()

    @property
    def quiet_s(self) -> float:
        return max(time.time() - self.written_at, 0)

    @property
    def has_ended(self) -> bool:
        report = self.table.report
        return bool(self.state in _ENDS or report.crash or report.is_done or self.share == 1)

    @property
    def is_overdue(self) -> bool:
        """Whether it has written nothing for far longer than it used to take."""
        pause_s = max(self._longest_pause_s, self._longest_logged_pause_s)
        return self.quiet_s > max(SHORTEST_LIMIT_S, PAUSES_TO_A_STALL * pause_s)

    @property
    def _longest_logged_pause_s(self) -> float:
        seconds = self.table.seconds[np.isfinite(self.table.seconds)]
        return float(np.diff(seconds).max(initial=0))

    @property
    def share(self) -> float | None:
        """Of its budget, if the run or its library has recorded one."""
        table = self.table
        latest: dict[str, Any] = {name: each.values[-1] for name, each in table.columns.items()}
        latest[_STEP_KEY] = table.report.axis_end
        stops = (*self._stops, _stop_in_config(table))
        return next((x for stop in stops if (x := used_share(stop, latest)) is not None), None)


def _stop_in_config(table: RunTable) -> Mapping[str, Any]:
    """Unity's `max_steps` is its budget, but in other configs that is an episode's length."""
    names = [
        n
        for n in _BUDGET_SETTINGS.get(table.axis, ())
        if n != "max_steps" or table.library == UNITY.name
    ]
    budget = next(filter(None, (scalar(table.config.get(name)) for name in names)), None)
    return {_STEP_KEY: budget} if budget else {}


def _version_of(file: StoragePath) -> tuple[int, float]:
    with suppress(OSError):
        if file.is_file():
            return file.size(), file.modified_at()
    return -1, 0.0


class FollowedRuns:
    """With `follows`, a folder may still be empty, and only what is new in a file is read."""

    def __init__(
        self, paths: Sequence[StoragePath], options: ReadOptions, *, follows: bool
    ) -> None:
        self._paths = paths
        self._options = options
        self._follows = follows
        self._runs: dict[tuple[StoragePath, str], FollowedRun] = {}
        self._searched_at = -math.inf
        if not follows:
            trials_at(paths)  # It raises for a path that holds no run.
        for path in paths:
            if not path.exists():
                raise StoredError(f"{path} does not exist.")

    def refresh(self) -> list[FollowedRun]:
        if time.monotonic() - self._searched_at >= _SECONDS_BETWEEN_SEARCHES:
            self._searched_at = time.monotonic()
            with suppress(StoredError, OSError):  # A run may be moving its files.
                self._search()
        for run in self._runs.values():
            with suppress(OSError):
                run.refresh()
        return list(self._runs.values())

    def _search(self) -> None:
        runs = {}
        for trial in trials_at(self._paths, allows_none=True):
            key = trial.folder, trial.name
            runs[key] = self._runs.get(key) or FollowedRun(
                trial, self._options, follows=self._follows
            )
            runs[key].trial = trial
        self._runs = runs

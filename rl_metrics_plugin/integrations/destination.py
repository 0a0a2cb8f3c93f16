"""Where `attach` sends a run's results: to a local folder, or to the Tune trial that it runs in."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow.fs import LocalFileSystem

from rl_metrics_plugin.common.nested import mapping_at, with_value
from rl_metrics_plugin.common.run_lock import FolderInUseError, Lock, lock
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.core.options import Options
from rl_metrics_plugin.core.requests import DEFAULT_REQUESTS, Request, resolve, validate
from rl_metrics_plugin.diagnostics.base import Diagnostic
from rl_metrics_plugin.health.base import HealthCheck
from rl_metrics_plugin.loggers import earlier_run
from rl_metrics_plugin.loggers.progress_csv import ProgressWriter
from rl_metrics_plugin.loggers.run_status import RunStatus
from rl_metrics_plugin.loggers.state_log import StateLog
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter

_FINGERPRINT = "weights_fingerprint"


@dataclass(frozen=True)
class Choices:
    """What a list of callbacks asks for. The defaults are those of `default_callbacks()`."""

    requests: Sequence[Request] = DEFAULT_REQUESTS
    watches_updates: bool = True
    writes_events: bool = True
    writes_csv: bool = True

    @classmethod
    def of(cls, callbacks: Iterable[Any]) -> "Choices":
        """Read callbacks. They are Tune's, so unlike the defaults this imports Ray."""
        from .tune.base import FeatureCallback, TrialCallback
        from .tune.loggers import CSVLogger, TensorBoardLogger

        if not isinstance(callbacks, Iterable):
            raise TypeError(
                f"callbacks must be a list, such as [*default_callbacks(), {callbacks!r}]"
            )
        chosen, requests = list(callbacks), []
        for callback in chosen:
            if isinstance(callback, FeatureCallback):
                requests.append(callback._request())
            elif isinstance(callback, Diagnostic | HealthCheck):
                validate(callback)
                requests.append(callback)
            elif not isinstance(callback, CSVLogger):
                raise TypeError(
                    f"attach takes instances of this package's callbacks, not {callback!r}. They"
                    " are those of default_callbacks(), diagnostics and health checks."
                )
        kinds = TrialCallback | Diagnostic | HealthCheck, TensorBoardLogger, CSVLogger
        return cls(requests, *(any(isinstance(c, kind) for c in chosen) for kind in kinds))


class Destination(ABC):
    """Sets up `monitor` for a run, and takes each result that the monitor has processed."""

    monitor: RunMonitor
    config: Mapping[str, Any] = {}  # The run's settings, as far as the destination knows them.
    fingerprint: float | None = None  # Of the weights at the next result, in a user's own loop.

    @abstractmethod
    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None: ...

    def is_continued_by(self, step: int, fingerprint: float) -> bool:
        """Whether this holds a run that ends before `step`, and that once had these weights."""
        return False

    def resume(self, step: int) -> bool:
        """Go on from the state that an earlier run had at `step`. Return False if Tune does."""
        return False

    def start_over(self) -> None:  # noqa: B027 - Tune takes care of a trial's logs by itself.
        """Make room for a run that starts from nothing."""

    def close(self, error: BaseException | None = None) -> None:
        """Stop watching. `error` is what has ended the `with` block, if anything has."""
        self.monitor.learners.close()


class Folder(Destination):
    """Writes event files, `progress.csv`, dumps and the monitor's state to a local folder."""

    def __init__(self, monitor: RunMonitor, folder: Path, choices: Choices) -> None:
        self.monitor, self._choices = monitor, choices
        monitor.options = resolve(choices.requests, monitor.faults)
        self._folder = folder
        self._lock: Lock | None = None
        with monitor.faults.guard("logdir is not locked"):
            self._folder, self._lock = _first_unlocked(folder)
        if self._folder.resolve() != folder.resolve():
            monitor.faults.tell(
                f"{folder} is in use by a live run, so this one goes to {self._folder}."
            )
        self._earlier_dumps = earlier_run.dumps_in(self._folder)
        self._on_exit: weakref.finalize[Any, Any] | None = (
            None  # Set once the folder is this run's.
        )
        self._open_loggers()
        if choices.watches_updates:
            monitor.storage = LocalFileSystem(), self._folder.as_posix()

    def _open_loggers(self) -> None:
        monitor, options, folder = self.monitor, self.monitor.options, self._folder
        self._states = StateLog(folder)
        self._table = ProgressWriter(folder, monitor.faults) if self._choices.writes_csv else None
        self._board = None
        if self._choices.writes_events:
            self._board = TensorBoardWriter(
                folder, monitor.faults, stock_tags=options.stock_tags, declared=options.declared
            )
            self._board.start({}, {})
        monitor.loggers = [logger for logger in (self._board, self._table) if logger]

    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None:
        monitor = self.monitor
        if checkpoint is not None:
            monitor.faults.report("The checkpoint of a report is kept only under Tune.")
        self._mark_running()
        monitor.log(result, monitor.take_artifacts())
        if "rl" in result:
            with monitor.faults.guard("If this run is restored, it will go on without its history"):
                state = {**monitor.state_dict(), _FINGERPRINT: self.fingerprint}
                self._states.append(state, {**self.config, **mapping_at(result, "config")})

    def is_continued_by(self, step: int, fingerprint: float) -> bool:
        states = list(self._states)
        if not states or states[-1]["rl"]["step"] >= step:
            return False
        # An earlier release has logged no fingerprint.
        return any(state.get(_FINGERPRINT, fingerprint) == fingerprint for state in states)

    def resume(self, step: int) -> bool:
        state = self._states.find(step)
        if state is None and any(self._states):  # The folder's run has never been at this step.
            self.start_over()
        if state is None:  # Release 0.1.0 logged no state, so its event files stand in.
            state = {"rl": self._board.recall(step) if self._board else {}}
        self.monitor.load_state_dict(state := with_value(state, ("rl", "step"), step))
        if self._board:
            self._board.start({}, state)
        if self._table:
            self._table.go_back_to("rl/step", step)
        self._mark_running()
        return True

    def start_over(self) -> None:
        is_undecided = self._on_exit is None  # A loop may write a dump before its first report.
        dumps = self._earlier_dumps if is_undecided else earlier_run.dumps_in(self._folder)
        if moved_to := earlier_run.move_aside(self._folder, dumps):
            self.monitor.faults.tell(f"logdir held an earlier run, which is now in {moved_to}.")
            self._open_loggers()
            self._forget_status()
        self._mark_running()

    def _mark_running(self) -> None:
        if self._on_exit is None:
            # A script need not close its attachment, and is not killed for all that.
            self._on_exit = weakref.finalize(self, _record_end, self._folder, RunStatus("done"))
            with suppress(OSError):  # The loggers say why the folder cannot be written.
                RunStatus("running").write(Place.of(self._folder))

    def _forget_status(self) -> None:
        if self._on_exit:
            self._on_exit.detach()
        self._on_exit = None

    def close(self, error: BaseException | None = None) -> None:
        super().close()
        self.monitor.options, self.monitor.storage, self.monitor.loggers = Options(), None, []
        if self._on_exit:
            self._forget_status()
            _record_end(self._folder, _status_after(error))
        if self._lock:
            self._lock.release()


def _first_unlocked(wanted: Path) -> tuple[Path, Lock]:
    """Lock `wanted`, or if a live run has it, a new folder beside it."""
    for place in Place.of(wanted).numbered():
        if place.path == os.path.normpath(wanted) or not place.exists():
            with suppress(FolderInUseError):
                return Path(place.path), lock(place)
    raise AssertionError("The numbers have no end.")


def _status_after(error: BaseException | None) -> RunStatus:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return RunStatus("done")
    if isinstance(error, Exception):
        return RunStatus("failed", f"{type(error).__name__}: {error}")
    return RunStatus("interrupted", type(error).__name__)


def _record_end(folder: Path, status: RunStatus) -> None:
    if folder.is_dir():
        with suppress(OSError):
            status.write(Place.of(folder))

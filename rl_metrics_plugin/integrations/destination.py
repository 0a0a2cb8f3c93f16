"""Where `attach` sends a run's results: to a local folder, or to the Tune trial that it runs in."""

import atexit
import functools
import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at, with_value
from rl_metrics_plugin.common.storage import STATUS, FolderInUseError, Lock, StoragePath, lock
from rl_metrics_plugin.loggers.base import LoggedRun, LoggerRunner, finish
from rl_metrics_plugin.loggers.diagnosis import RepeatedDiagnosis
from rl_metrics_plugin.loggers.endings import crash_event, run_end_event
from rl_metrics_plugin.loggers.events import EventLog
from rl_metrics_plugin.loggers.run_folder import RunStatus, StateLog, dumps_in, move_aside
from rl_metrics_plugin.loggers.tensorboard.writer import plotted_metrics
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.run.integration import Integration
from rl_metrics_plugin.run.monitor import RunMonitor, RunState
from rl_metrics_plugin.run.options import Options, WatchdogOptions, merged

_FINGERPRINT = "weights_fingerprint"
_RANK = ".rl_metrics_rank"
_TRIALS_RESULTS = "result.json"
_LOGGER_WAIT_S = 5


class Destination(ABC):
    """Sets up `monitor` for a run, and passes each result through it and on."""

    monitor: RunMonitor
    config: Mapping[str, Any] = {}  # The run's settings, as far as the destination knows them.
    fingerprint: float | None = None  # Of the weights at the next result, once a loop has trained.

    stop: Mapping[str, Any] = {}  # Where the run is going to end, if that is known.

    @property
    def watchdog_options(self) -> WatchdogOptions | None:
        """Those of the watchdog that the attachment has to run."""
        return self.monitor.options.watchdog

    @abstractmethod
    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None: ...

    def tell(self, event: Event) -> None:
        """Pass on an event that cannot wait for a result. Any thread may call this."""
        self.monitor.faults.warn(event.text)

    def step_of_weights(self, fingerprint: float, before: float) -> int | None:
        """Return the last step below `before` at which the logged run had these weights."""
        return None

    def resume(self, step: int) -> bool:
        """Go on from the state that an earlier run had at `step`. Return False if Tune does."""
        return False

    def start_over(self) -> None:  # noqa: B027 - Tune takes care of a trial's logs by itself.
        """Make room for a run that starts from nothing."""

    def close(self, error: BaseException | None = None) -> None:
        """Stop watching. `error` is what has ended the `with` block, if anything has."""
        self.monitor.close()


class OtherRank(Destination):
    """Holds the options on a rank that sends all that it has to rank 0."""

    def __init__(self, parts: Sequence[Options], state: RunState) -> None:
        self.monitor = RunMonitor(merged(parts), state=state)

    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None:
        raise AssertionError("Only rank 0 delivers results.")


class Folder(Destination):
    """Runs the loggers, and keeps dumps and the monitor's state, in a local folder."""

    def __init__(
        self,
        folder: Path,
        parts: Sequence[Options],
        integration: Integration | None,
        state: RunState,
        lone_rank: int | None = None,
        settings: Mapping[str, Any] = MappingProxyType({}),
    ) -> None:
        """`lone_rank` is that of a distributed process which is watched by itself."""
        self.config = settings
        self._settings = settings  # The user's, which go before those of an algorithm.
        self._folder = folder
        self._lock: Lock | None = None
        with state.faults.guard("logdir is not locked"):
            self._folder, self._lock = _first_free_to_use(folder, lone_rank)
        if self._folder.resolve() != folder.resolve():
            state.faults.warn(
                f"{folder} belongs to another run, so this one goes to {self._folder}."
            )

        options = merged(parts, state.faults)
        dump_folder = StoragePath.of(self._folder) if options.watches_trainer else None
        self.monitor = RunMonitor(options, integration, state=state, folder=dump_folder)
        self._diagnosis = RepeatedDiagnosis()
        self._loggers = (EventLog(), self._diagnosis, *options.loggers)
        self._logging = threading.RLock()
        self._runner = self._new_runner(restored={})
        self._states = StateLog(self._folder)
        self._earlier_dumps = dumps_in(self._folder)
        self._on_exit: weakref.finalize[Any, Any] | None = None  # Set once the folder is ours.
        self._announce_at_exit = functools.partial(_announce_exit, weakref.ref(self))
        atexit.register(self._announce_at_exit)

    def _new_runner(self, restored: Mapping[str, Any]) -> LoggerRunner:
        monitor = self.monitor
        run = LoggedRun(
            name=self._folder.name,
            folder=self._folder,
            faults=monitor.faults,
            options=monitor.options.plain(),
            declared=monitor.options.declared,
            stop=self.stop,
            restored=restored,
            best_return=monitor.state.best_return,
        )
        return LoggerRunner(run)

    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None:
        monitor = self.monitor
        record = monitor.process(result)
        if checkpoint is not None:
            monitor.faults.report("The checkpoint of a report is kept only under Tune.")
        self._mark_running()
        with self._logging:
            for logger in self._loggers:
                self._runner.write(logger, record)
        if "rl" in result:
            with monitor.faults.guard("If this run is restored, it will go on without its history"):
                state = {**monitor.state.saved(), _FINGERPRINT: self.fingerprint}
                self._states.append(
                    state, {**self.config, **mapping_at(result, "config"), **self._settings}
                )

    def tell(self, event: Event) -> None:
        super().tell(event)
        self._write_events([event])

    def _write_events(self, events: Sequence[Event]) -> None:
        """Before its first result, it is not known whether the folder's files are this run's."""
        is_locked = self._logging.acquire(timeout=_LOGGER_WAIT_S)  # A logger may be what hangs.
        try:
            for logger in self._loggers:
                if events and (self._on_exit or not logger.files):
                    self._runner.write_events(logger, events)
        finally:
            if is_locked:
                self._logging.release()

    def step_of_weights(self, fingerprint: float, before: float) -> int | None:
        states = list(self._states)
        steps = [state["rl"]["step"] for state in states if state.get(_FINGERPRINT) == fingerprint]
        if states and _FINGERPRINT not in states[-1]:  # That run may have ended with any weights.
            steps.append(states[-1]["rl"]["step"])
        return max((step for step in steps if step < before), default=None)

    def resume(self, step: int) -> bool:
        state = self._states.find(step)
        if state is None and any(self._states):  # The folder's run has never been at this step.
            self.start_over()
        if state is None:  # Where no state is logged, the event files stand in.
            state = {"rl": plotted_metrics(self._folder, step)}
        state = with_value(state, ("rl", "step"), step)
        self.monitor.restore(state)
        self._runner = self._new_runner(restored={"rl": state["rl"]})
        self._mark_running()
        return True

    def start_over(self) -> None:
        is_undecided = self._on_exit is None  # A loop may write a dump before its first report.
        dumps = self._earlier_dumps if is_undecided else dumps_in(self._folder)
        self._runner.end_started(failed=False)
        if moved_to := move_aside(self._folder, dumps):
            self.monitor.faults.warn(f"logdir held an earlier run, which is now in {moved_to}.")
            self._states = StateLog(self._folder)
            self._forget_status()
        self._runner = self._new_runner(restored={})
        self._mark_running()

    def _mark_running(self) -> None:
        if self._on_exit is None:
            # A script need not close its attachment, and is not killed for all that.
            self._on_exit = weakref.finalize(self, _record_end, self._folder, RunStatus("done"))
            with suppress(OSError):  # The loggers say why the folder cannot be written.
                RunStatus("running").write(StoragePath.of(self._folder))

    def _forget_status(self) -> None:
        if self._on_exit:
            self._on_exit.detach()
        self._on_exit = None

    def close(self, error: BaseException | None = None) -> None:
        atexit.unregister(self._announce_at_exit)
        self._write_events(self.monitor.last_events())
        self.announce_end(error)
        super().close()
        if self._lock:
            self._lock.release()
        self._diagnosis.repeat(error)

    def announce_end(self, error: BaseException | None) -> None:
        """Tell the loggers and the folder how the run has ended."""
        status = _status_after(error)
        has_failed = status.state == "failed"
        step = count(self.monitor.state.latest.get("step")) or 0
        if has_failed:
            self._write_events([crash_event(status.cause, step, StoragePath.of(self._folder))])
        self._runner.end_started(failed=has_failed)
        if self._on_exit:
            self._forget_status()
            _record_end(self._folder, status)
        is_stopped = status.state == "done" and self.monitor.stop_reason
        end = run_end_event(self._folder.name, "diverged" if is_stopped else status.state, step)
        for logger in self._loggers:
            finish(logger, end, self.monitor.faults)


def _announce_exit(reference: "weakref.ref[Folder]") -> None:
    """A script need not close its attachment. Python keeps the error that has ended it."""
    is_interactive = hasattr(sys, "ps1")
    if folder := reference():
        folder.announce_end(None if is_interactive else getattr(sys, "last_value", None))


def _first_free_to_use(wanted: Path, rank: int | None) -> tuple[Path, Lock]:
    """Lock `wanted`, or a new folder beside it if a live run has it or it is a trial's folder.

    A trial has results and checkpoints that `attach` could neither go on with nor move aside. A
    rank that is watched by itself also passes over another rank's folder, and finds its own again.
    """
    for place in StoragePath.of(wanted).numbered():
        is_wanted = place.path == os.path.normpath(wanted)
        is_stored_trial = (place / STATUS).is_file() and (place / _TRIALS_RESULTS).is_file()
        is_of_a_rank = rank is not None and (place / _RANK).is_file()
        if (is_wanted and not is_stored_trial) or is_of_a_rank or not place.exists():
            with suppress(FolderInUseError):
                held = lock(place)
                if rank is None or _claim(Path(place.path, _RANK), rank):
                    return Path(place.path), held
                held.release()
    raise AssertionError("The numbers have no end.")


def _claim(marker: Path, rank: int) -> bool:
    if not marker.exists():
        marker.write_text(str(rank))
    return marker.read_text() == str(rank)


def _status_after(error: BaseException | None) -> RunStatus:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return RunStatus("done")
    if isinstance(error, Exception):
        return RunStatus("failed", f"{type(error).__name__}: {error}")
    return RunStatus("interrupted", type(error).__name__)


def _record_end(folder: Path, status: RunStatus) -> None:
    if folder.is_dir():
        with suppress(OSError):
            status.write(StoragePath.of(folder))

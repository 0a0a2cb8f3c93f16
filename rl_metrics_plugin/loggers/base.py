"""The base class of all that a run writes to: TensorBoard, its files, and the user's own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_metrics_plugin.common.extension import Listable, check_hooks, public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.metrics.record import Event, Record
from rl_metrics_plugin.metrics.schema import Declared


@dataclass(frozen=True)
class LoggedRun:
    """Describes a run to its loggers.

    Attributes:
        name: The trial's name, or that of the `logdir`.
        folder: The local folder for the run's logs. It is the same after a restore.
        faults: Its `report(message)` counts a fault and warns of it once.
        options: The options that the callbacks have set, as plain data.
        declared: The metrics that the run's diagnostics and checks add to the built-in ones.
        searched: The settings in which this trial differs from the others of its experiment.
        stop: The trial's stop conditions.
        restored: The result of the checkpoint that the run goes on from. It is empty for a new run.
        best_return: The highest mean training return up to that checkpoint.
    """

    name: str
    folder: Path
    faults: Faults
    options: Mapping[str, Any] = field(default_factory=dict)
    declared: Declared = ()
    searched: Mapping[str, Any] = field(default_factory=dict)
    stop: Mapping[str, Any] = field(default_factory=dict)
    restored: Mapping[str, Any] = field(default_factory=dict)
    best_return: float | None = None


@public
class Logger(Listable):
    """Sends each run's results and events somewhere. Subclass it, and list it among the callbacks.

    Under a Tuner, one instance serves all trials on the driver, so each hook is told of its run. A
    hook that raises costs a warning, and training goes on.

    Attributes:
        output: Names what the logger writes to. Of two with one `output`, only the later is used.
        files: Patterns of the files in `run.folder` that the logger goes on writing after a
            restore. Under a Tuner they are fetched from the trial's storage before `on_start`.

    Example:
        >>> class PrintEvents(Logger):
        ...     def on_event(self, run, event):
        ...         print(run.name, event.kind, event.name, event.step)
        >>> callbacks = [*default_callbacks(), PrintEvents()]
    """

    output: str = ""
    files: Sequence[str] = ()

    def on_start(self, run: LoggedRun) -> None:
        """Run before the first result, and again before the first one after each restore."""

    def on_event(self, run: LoggedRun, event: Event) -> None:
        """Run for each event, before the `on_result` of the result that it has come with."""

    def on_result(self, run: LoggedRun, record: Record) -> None:
        """Run for each result, which is `record.result`. Do not change it."""

    def on_end(self, run: LoggedRun, failed: bool) -> None:
        """Run once the run has ended. `failed` says that an error has ended it."""

    def on_finish(self, event: Event) -> None:
        """Run once the whole experiment has ended, with an `"end"` event that sums it up."""


def validate_logger(logger: Logger) -> None:
    """Raise if a logger could never work, so that the mistake shows before training starts."""
    check_hooks(logger, Logger, ("on_",))


def finish(logger: Logger, event: Event, faults: Faults) -> None:
    with faults.guard(f"The end is missing from {_label(logger)}", is_users=True):
        logger.on_finish(event)


class LoggerRunner:
    """Calls the hooks of one run's loggers, in their order and with no error reaching the run.

    `prepare` runs before each logger's `on_start`. Until both have succeeded, it gets no result.
    """

    def __init__(
        self, run: LoggedRun, prepare: Callable[[Logger], None] = lambda logger: None
    ) -> None:
        self.run = run
        self._prepare = prepare
        self._started: list[Logger] = []

    def write(self, logger: Logger, record: Record) -> None:
        self.write_events(logger, record.events)
        if self._has_started(logger):
            with self._guard(f"A result is missing from {_label(logger)}"):
                logger.on_result(self.run, record)

    def write_events(self, logger: Logger, events: Iterable[Event]) -> None:
        self._start(logger)
        for event in events if self._has_started(logger) else ():
            with self._guard(f"An event is missing from {_label(logger)}"):
                logger.on_event(self.run, event)

    def end(self, logger: Logger, *, failed: bool) -> None:
        self._start(logger)
        if self._has_started(logger):
            self._started = [other for other in self._started if other is not logger]
            with self._guard(f"The end of the run is missing from {_label(logger)}"):
                logger.on_end(self.run, failed)

    def end_started(self, *, failed: bool) -> None:
        for logger in self._started:
            self.end(logger, failed=failed)

    def _start(self, logger: Logger) -> None:
        if not self._has_started(logger):
            with self._guard(f"A result is missing from {_label(logger)}"):
                self._prepare(logger)
                logger.on_start(self.run)
                self._started.append(logger)

    def _has_started(self, logger: Logger) -> bool:
        return any(other is logger for other in self._started)

    def _guard(self, consequence: str) -> AbstractContextManager[None]:
        return self.run.faults.guard(consequence, is_users=True)


def _label(logger: Logger) -> str:
    return logger.output or type(logger).__name__

"""Where `attach` sends a run's results: to a local folder, or to the Tune trial that it runs in."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow.fs import LocalFileSystem

from rl_metrics_plugin.common.faults import log
from rl_metrics_plugin.common.nested import mapping_at, with_value
from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.core.options import Options
from rl_metrics_plugin.core.requests import DEFAULT_REQUESTS, Request, resolve, validate
from rl_metrics_plugin.diagnostics.base import Diagnostic
from rl_metrics_plugin.health.base import HealthCheck
from rl_metrics_plugin.loggers.progress_csv import ProgressWriter
from rl_metrics_plugin.loggers.state_log import StateLog
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter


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

    @abstractmethod
    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None: ...

    def ends_before(self, step: int) -> bool:
        """Whether this holds an earlier run, all of whose results lie before `step`."""
        return False

    def resume(self, step: int) -> bool:
        """Go on from the state that an earlier run had at `step`. Return False if Tune does."""
        return False

    def start_over(self) -> None:  # noqa: B027 - Tune takes care of a trial's logs by itself.
        """Make room for a run that starts from nothing."""

    def close(self) -> None:
        self.monitor.learners.close()


class Folder(Destination):
    """Writes event files, `progress.csv`, dumps and the monitor's state to a local folder."""

    def __init__(self, monitor: RunMonitor, folder: Path, choices: Choices) -> None:
        self.monitor, self._states = monitor, StateLog(folder)
        monitor.options = options = resolve(choices.requests, monitor.faults)
        self._table = ProgressWriter(folder, monitor.faults) if choices.writes_csv else None
        self._board = None
        if choices.writes_events:
            self._board = TensorBoardWriter(
                folder, monitor.faults, stock_tags=options.stock_tags, declared=options.declared
            )
            self._board.start({}, {})
        if choices.watches_updates:
            monitor.storage = LocalFileSystem(), folder.as_posix()
        monitor.loggers = [logger for logger in (self._board, self._table) if logger]

    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None:
        monitor = self.monitor
        if checkpoint is not None:
            monitor.faults.report("The checkpoint of a report is kept only under Tune.")
        monitor.log(result, monitor.take_artifacts())
        if "rl" in result:
            with monitor.faults.guard("If this run is restored, it will go on without its history"):
                self._states.append(
                    monitor.state_dict(), {**self.config, **mapping_at(result, "config")}
                )

    def ends_before(self, step: int) -> bool:
        last = self._states.find(2**63)
        return last is not None and last["rl"]["step"] < step

    def resume(self, step: int) -> bool:
        state = self._states.find(step)
        if state is None:  # Release 0.1.0 logged no state, so its event files stand in.
            state = {"rl": self._board.recall(step) if self._board else {}}
        self.monitor.load_state_dict(state := with_value(state, ("rl", "step"), step))
        if self._board:
            self._board.start({}, state)
        return True

    def start_over(self) -> None:
        self._states.start_over()
        if self._table:
            self._table.start_over()
        if self._board and self._board.start_over():
            log.warning(
                "rl_metrics_plugin: logdir holds an earlier run, and this one takes its place in"
                " TensorBoard. Give each run a folder of its own."
            )

    def close(self) -> None:
        super().close()
        self.monitor.options, self.monitor.storage, self.monitor.loggers = Options(), None, []

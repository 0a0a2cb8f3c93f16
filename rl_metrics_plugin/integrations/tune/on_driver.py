"""What the callbacks share about one trial, on the driver.

It is not kept on the callbacks: Tune pickles those, and all callbacks in one list must share it.
"""

from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ray.tune.experiment import Trial

from rl_metrics_plugin.common.nested import count, mapping_at, with_value
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.core.monitor import Logger, RunMonitor
from rl_metrics_plugin.core.requests import Request, resolve
from rl_metrics_plugin.metrics.artifacts import Artifacts
from rl_metrics_plugin.metrics.sources.rllib.layouts import is_normalized

from . import side_channel

L = TypeVar("L", bound=Logger)

_LOGGER_FAULTS = "logger_faults"


class TrialLogs:
    """Feeds a trial's loggers. It also processes the results that the trial itself has not."""

    def __init__(self, trial: Trial) -> None:
        self.monitor = RunMonitor(str(trial), is_with_trainer=False)
        # `rl-metrics train` has folders of its own. Without these, the trial's files go to Tune's.
        self.log_folder: Path | None = None
        self.dump_folder: Place | None = None
        self.best_return: float | None = None
        self.faults, health = self.monitor.faults, mapping_at(trial.last_result, "rl", "health")
        self._earlier_faults = count(health.get(_LOGGER_FAULTS)) or 0
        self._requests: list[Request] = []  # Since the trial last started, until its next result.
        self._result: tuple[object, object] = None, None  # The latest one, and its iteration.
        self._added: dict[str, Any] = {}
        self._artifacts = Artifacts()
        self._written: list[Logger] = []

    def start(self, trial: Trial, request: Request) -> None:
        """Take one callback's request as the trial starts, or starts again."""
        self._requests.append(request)
        if len(self._requests) > 1:
            return
        with self.faults.guard("A restored run goes on without its history"):
            self.monitor.load_state_dict(side_channel.state_at_checkpoint(trial) or {})

    def receive(self, result: dict[str, Any]) -> dict[str, Any]:
        """Take in a result once, however many callbacks pass it. Return the keys that it lacks."""
        if self._requests:
            self.monitor.options, self._requests = resolve(self._requests), []
        iteration = result.get("training_iteration")
        if result is not self._result[0] or iteration != self._result[1]:
            self._result, self._added, self._written = (result, iteration), {}, []
            if (artifacts := side_channel.receive(result)) is None:
                self.monitor.process(processed := dict(result))
                self._added = {key: processed[key] for key in ("rl", "info") if key in processed}
            self._artifacts = artifacts or self.monitor.take_artifacts()
        return self._added

    def write(self, logger: Logger, result: dict[str, Any], *, normalized: bool) -> None:
        """Log the result that was received, as it is or `normalized`, but only once."""
        if logger not in self._written:  # A logger may be listed twice.
            self._written.append(logger)
            faults = self._earlier_faults + self.faults.count
            for holder in filter(is_normalized, (result, self._added) if faults else ()):
                holder["rl"] = with_value(holder["rl"], ("health", _LOGGER_FAULTS), faults)
            result = {**result, **self._added} if normalized else result
            self.monitor.log(result, self._artifacts, only=[logger])

    def find(self, kind: type[L]) -> L | None:
        return next((logger for logger in self.monitor.loggers if isinstance(logger, kind)), None)

    def remove(self, kind: type[L]) -> L | None:
        """Drop the logger of a trial that has ended or paused, and return it."""
        if logger := self.find(kind):
            self.monitor.loggers.remove(logger)
        self._written.clear()
        return logger


def log_folder_of(trial: Trial) -> Path:
    return logs_of(trial).log_folder or Path(str(trial.local_path))


def logs_of(trial: Trial) -> TrialLogs:
    if trial not in _logs:
        _logs[trial] = TrialLogs(trial)
    return _logs[trial]


_logs: "WeakKeyDictionary[Trial, TrialLogs]" = WeakKeyDictionary()

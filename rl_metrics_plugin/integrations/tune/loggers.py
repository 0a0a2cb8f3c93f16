"""The Tune logger that takes the stock TensorBoard logger's place."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ray.tune.experiment import Trial
from ray.tune.logger import TBXLoggerCallback

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import mapping_at, unflatten
from rl_metrics_plugin.loggers.tensorboard.event_file import EVENT_FILE
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter
from rl_metrics_plugin.metrics.artifacts import Artifacts
from rl_metrics_plugin.metrics.sources.rllib.history import RunNormalizer
from rl_metrics_plugin.metrics.sources.rllib.normalize import normalize

from . import internals, side_channel
from .on_driver import state_of


class TensorBoardLogger(TBXLoggerCallback):
    """Writes the `rl` vocabulary against environment steps, a dashboard, and HParams.

    `stock_tags=False` leaves out the `ray/tune/...` tags of RL results.
    """

    def __init__(self, *, stock_tags: bool = True) -> None:
        if not isinstance(stock_tags, bool):
            raise TypeError(f"stock_tags must be True or False, not {stock_tags!r}")
        self._stock_tags = stock_tags

    def log_trial_start(self, trial: Trial) -> None:
        with _faults.guard("A trial is not logged to TensorBoard"):
            self._log_of(trial).start(trial)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        with _faults.guard("A result is not logged to TensorBoard"):
            side_channel.receive(trial, result)
            if trial not in _logs:
                self._log_of(trial).start(trial)
            _logs[trial].write(result, side_channel.take(trial))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if log := _logs.pop(trial, None):
            log.writer.end(failed=failed)

    def _log_of(self, trial: Trial) -> "_TrialLog":
        if trial not in _logs:
            _logs[trial] = _TrialLog(trial, stock_tags=self._stock_tags)
        return _logs[trial]

    def _writer_for(self, folder: Path, faults: Faults) -> TensorBoardWriter:
        return TensorBoardWriter(folder, faults, stock_tags=self._stock_tags)


class _TrialLog:
    def __init__(self, trial: Trial, *, stock_tags: bool) -> None:
        self._state = state_of(trial)
        self._faults = self._state.faults
        self._history = RunNormalizer(self._faults)
        with self._faults.guard("If this trial was restored, some steps may show twice"):
            internals.fetch_from_storage(trial, EVENT_FILE.match)
        self.writer = TensorBoardWriter(
            Path(str(trial.local_path)), self._faults, stock_tags=stock_tags
        )

    def start(self, trial: Trial) -> None:
        checkpoint = {}
        with self._faults.guard("If this trial was restored, some steps may show twice"):
            checkpoint = normalize(unflatten(internals.checkpoint_result(trial) or {}))
        self._history = RunNormalizer(self._faults, mapping_at(checkpoint, "rl"))
        self.writer.start(trial.evaluated_params or {}, checkpoint)

    def write(self, result: dict[str, Any], artifacts: Artifacts | None) -> None:
        if not self._state.should_log("events", result):
            return
        added = {}  # Stays empty if the trial normalized the result.
        with self._faults.guard("A result is not normalized"):
            added = self._history.added_keys(result)
        self.writer.write({**result, **added}, artifacts)


_logs: "WeakKeyDictionary[Trial, _TrialLog]" = WeakKeyDictionary()
_faults = Faults()

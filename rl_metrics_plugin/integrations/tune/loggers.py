"""The Tune loggers that take the place of the stock ones. They run on the driver."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.logger import CSVLoggerCallback, TBXLoggerCallback

from rl_metrics_plugin.common.display import as_settings
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.validate import check_arguments, flag
from rl_metrics_plugin.loggers import progress_csv
from rl_metrics_plugin.loggers.progress_csv import ProgressWriter
from rl_metrics_plugin.loggers.tensorboard.baseline import BaselineRun
from rl_metrics_plugin.loggers.tensorboard.dashboard import random_return
from rl_metrics_plugin.loggers.tensorboard.file_names import EVENT_FILE
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardWriter

from . import internals, side_channel
from .base import FeatureCallback, records_options
from .on_driver import log_folder_of, logs_of

_STEPS_TWICE = "If this trial was restored, some steps may show twice"
_faults = Faults()
_baselines: dict[Path, BaselineRun] = {}  # Not on the callback, which Tune pickles.


@public
class TensorBoardLogger(TBXLoggerCallback, FeatureCallback):
    """Writes the `rl/` metrics against environment steps, with a dashboard and HParams.

    Args:
        stock_tags: If false, the `ray/tune/...` tags of RL results are left out.
        baseline_run: If true, the experiment gets one more run, `random_policy`, which draws the
            random policy's return as a line in the first chart.

    Example:
        >>> callbacks = [*default_callbacks(), TensorBoardLogger(stock_tags=False)]
    """

    _feature, _has_baseline_run = "tensorboard", False

    @records_options
    def __init__(self, *, stock_tags: bool = True, baseline_run: bool = False) -> None:
        check_arguments("TensorBoardLogger", locals(), stock_tags=flag, baseline_run=flag)
        self._has_baseline_run = baseline_run

    def log_trial_start(self, trial: Trial) -> None:
        with _faults.guard("A trial is not logged to TensorBoard"):
            (logs := logs_of(trial)).start(trial, self._request())
            if (writer := logs.find(TensorBoardWriter)) is None:
                with logs.faults.guard(_STEPS_TWICE):
                    internals.fetch_from_storage(trial, EVENT_FILE.match)
                writer = TensorBoardWriter(log_folder_of(trial), logs.faults)
                logs.monitor.loggers.append(writer)
            checkpoint = None
            with logs.faults.guard(_STEPS_TWICE):
                checkpoint = side_channel.result_at_checkpoint(trial)
            writer.start(trial.evaluated_params or {}, checkpoint or {})

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        with _faults.guard("A result is not logged to TensorBoard"):
            if (logs := logs_of(trial)).find(TensorBoardWriter) is None:
                self.log_trial_start(trial)
            logs.receive(result)
            if writer := logs.find(TensorBoardWriter):
                options = logs.monitor.options
                writer.stock_tags, writer.declared = options.stock_tags, options.declared
                logs.write(writer, result, normalized=True)
        if self._has_baseline_run:
            with _faults.guard("The random policy's line is not drawn"):
                _draw_baseline(trial, mapping_at(result, "rl"))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        if writer := logs_of(trial).remove(TensorBoardWriter):
            writer.end(failed=failed)


def _draw_baseline(trial: Trial, rl: Mapping[str, Any]) -> None:
    """Draw one line for each environment of the experiment, at the value of its first trial."""
    if (value := random_return(mapping_at(rl, "step_zero"))) is not None:
        searched = masked(trial.evaluated_params or {})
        env = as_settings({key: v for key, v in searched.items() if key.startswith("env")})
        name = re.sub(r"[^\w=,.-]+", "_", f"random_policy,{env}".rstrip(","))[:150]
        folder = log_folder_of(trial).with_name(name)
        _baselines.setdefault(folder, BaselineRun(folder, value)).reach(rl["step"])


@public
class CSVLogger(CSVLoggerCallback):
    """Writes Tune's `progress.csv`. Unlike in Tune's, a key that appears late gets its column.

    Example:
        >>> callbacks = [NormalizeStats(), CSVLogger()]
    """

    def __init__(self) -> None:
        """Hold no open file, unlike Tune's own logger."""

    def log_trial_start(self, trial: Trial) -> None:
        with logs_of(trial).faults.guard(_STEPS_TWICE):
            checkpoint = internals.checkpoint_result(trial) or {}
            if (iteration := checkpoint.get("training_iteration")) is not None:
                _progress_writer(trial).go_back_to("training_iteration", iteration)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        logs = logs_of(trial)
        with logs.faults.guard(f"A result is missing from {progress_csv.NAME}"):
            logs.receive(result)
            logs.write(_progress_writer(trial), result, normalized=False)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        logs_of(trial).remove(ProgressWriter)


def _progress_writer(trial: Trial) -> ProgressWriter:
    logs = logs_of(trial)
    if (writer := logs.find(ProgressWriter)) is None:
        # If this fails, nothing is written: a new file would replace the stored one.
        internals.fetch_from_storage(trial, lambda name: name == progress_csv.NAME)
        writer = ProgressWriter(log_folder_of(trial), logs.faults)
        logs.monitor.loggers.append(writer)
    return writer

"""The Tune logger that takes the stock CSV logger's place."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ray.tune.experiment import Trial
from ray.tune.logger import CSVLoggerCallback
from ray.tune.utils import flatten_dict

from rl_metrics_plugin.loggers.progress_csv import NAME, ProgressWriter

from . import internals, side_channel
from .on_driver import state_of

NOT_LOGGED = f"A result is missing from {NAME}"


class CSVLogger(CSVLoggerCallback):
    """Writes Tune's `progress.csv`, in which a key that first appears late gets its column."""

    def __init__(self) -> None:
        """Unlike Tune's, it holds no file."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        state = state_of(trial)
        with state.faults.guard(NOT_LOGGED):
            side_channel.receive(trial, result)
            if state.should_log(NAME, result):
                if trial not in _files:
                    # If this fails, nothing is written: a new file would replace the stored one.
                    internals.fetch_from_storage(trial, lambda name: name == NAME)
                    _files[trial] = ProgressWriter(Path(str(trial.local_path)), state.faults)
                _files[trial].append(row_of(result))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        _files.pop(trial, None)


def row_of(result: Mapping[str, Any]) -> dict[str, Any]:
    flat = flatten_dict({key: value for key, value in result.items() if key != "config"})
    return {str(key): value for key, value in flat.items()}


_files: "WeakKeyDictionary[Trial, ProgressWriter]" = WeakKeyDictionary()

"""Reads the file in which Tune stores the state of an experiment's trials. It needs no Ray."""

import fnmatch
import functools
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.common.storage import Place

_FIELDS = ("trainable_name", "status", "stopping_criterion")


def stored_trials(experiment: Place) -> Mapping[str, Mapping[str, Any]]:
    """Map the name of each trial's folder to Tune's record of it, as far as that can be read."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        # Each `fit()` names a new file by its time.
        file = experiment / max(fnmatch.filter(experiment.entries(), "experiment_state-*.json"))
        return _read(file, file.size())
    return {}


@functools.lru_cache(maxsize=16)  # Each trial of an experiment asks for the same large file.
def _read(file: Place, size: int) -> dict[str, dict[str, Any]]:
    trials = [json.loads(state) for state, _ in json.loads(file.read_bytes())["trial_data"]]
    return {trial["relative_logdir"]: {key: trial.get(key) for key in _FIELDS} for trial in trials}

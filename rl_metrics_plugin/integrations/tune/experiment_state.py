"""Reads the file in which Tune stores the state of an experiment's trials. It needs no Ray."""

import fnmatch
import functools
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.common.storage import Place

_FIELDS = ("trainable_name", "status", "stopping_criterion")


@functools.cache  # Each trial asks. Whoever starts to read runs anew has to clear this.
def stored_trials(experiment: Place) -> Mapping[str, Mapping[str, Any]]:
    """Map the name of each trial's folder to Tune's record of it, as far as that can be read."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        # Each `fit()` names a new file by its time.
        file = experiment / max(fnmatch.filter(experiment.entries(), "experiment_state-*.json"))
        trials = [json.loads(state) for state, _ in json.loads(file.read_bytes())["trial_data"]]
        return {each["relative_logdir"]: {key: each.get(key) for key in _FIELDS} for each in trials}
    return {}

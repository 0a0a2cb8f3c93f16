"""Reads the file in which Tune stores the state of an experiment's trials. It needs no Ray."""

import fnmatch
import json
from typing import Any

from rl_metrics_plugin.common.storage import Place


def newest_state(experiment: Place) -> tuple[Place, dict[str, Any]]:
    """Return the latest state file and its contents. Each `fit()` names a new one by its time."""
    file = experiment / max(fnmatch.filter(experiment.entries(), "experiment_state-*.json"))
    with file.open() as stream:
        return file, json.load(stream)


def trainable_names(experiment: Place) -> dict[str, str]:
    """Map the name of each trial's folder to the name of its trainable."""
    trials = [json.loads(state) for state, _ in newest_state(experiment)[1]["trial_data"]]
    return {trial["relative_logdir"]: str(trial["trainable_name"]) for trial in trials}

"""Restores the Tuner of an earlier command, for `--resume`."""

import shlex
from collections.abc import Mapping
from typing import Any

from ray import tune

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.integrations.tune import stored_experiment
from rl_metrics_plugin.trainer import checkpoint

from .document import InputError
from .experiments import Experiment
from .output import say

_ADDED_BY_THE_COMMAND = ("keep_best_checkpoint", "from_checkpoint")
_faults = Faults()


def train_on_hint(folder: Place) -> str:
    command = shlex.join(["rl-metrics", "train", "--from", str(folder)])
    return f"To train on with a new stop or other settings, use: {command} --stop ..."


def restored_tuner(experiment: Experiment, folder: Place) -> tune.Tuner:
    try:
        tuner = tune.Tuner.restore(
            folder.path,
            experiment.trainer,
            resume_errored=True,
            storage_filesystem=folder.filesystem,
        )
    except ValueError as error:
        raise InputError(f"{folder} cannot be resumed: {error}") from None
    changes, fallbacks = [], []
    with _faults.guard("The settings are not compared with those that the run started with"):
        changes = _changes(experiment, *stored_experiment.started_with(tuner))
    if changes:
        raise InputError(
            f"--resume goes on exactly as {folder} started, but {' and '.join(changes)}."
            f" {train_on_hint(folder)}"
        )
    with _faults.guard("The checkpoints are not checked"):
        fallbacks = stored_experiment.fall_back(folder, checkpoint.read)
    for problem in (problem for problem, earlier in fallbacks if earlier is None):
        raise InputError(f"{problem} Its trial has no earlier one. {train_on_hint(folder)}")
    for problem, earlier in fallbacks:
        say(f"Warning: {problem}\nIts trial goes on from the checkpoint before, {earlier}.")
    return tuner


def _changes(
    experiment: Experiment, space: Mapping[str, Any], stop: Mapping[str, Any], num_samples: int
) -> list[str]:
    """Name what differs. A stop or a config that the command leaves out is taken to be the same."""
    changes = []
    if "stop" in experiment.stated and experiment.stop != stop:
        changes.append("the stop has changed")
    if experiment.num_samples != num_samples:
        changes.append("num_samples has changed")
    now = experiment.param_space
    keys = {**space, **now} if "config" in experiment.stated else now
    changed = [k for k in keys if space.get(k) != now.get(k) and k not in _ADDED_BY_THE_COMMAND]
    return changes + [f"{key} has changed" for key in changed]

"""Restores the Tuner of an earlier command, for `--resume`."""

import shlex

from ray import tune

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.integrations.tune import experiment_state, stored_experiment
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
        experiment_state.newest_state(folder)
    except Exception as error:  # What a damaged pickle raises depends on where the damage is.
        raise InputError(
            f"{folder} cannot be resumed, since Tune cannot read its tuner.pkl or its"
            f" experiment_state file ({type(error).__name__}: {error}). {train_on_hint(folder)}"
        ) from None
    changes, fallbacks = [], []
    with _faults.guard("The settings are not compared with those that the run started with"):
        changes = _changes(experiment, stored_experiment.started_with(folder))
    if changes:
        raise InputError(
            f"--resume goes on exactly as {folder} started, but {', '.join(changes)} "
            f"{'have' if changes[1:] else 'has'} changed."
            f" {train_on_hint(folder)}"
        )
    with _faults.guard("The checkpoints are not checked"):
        fallbacks = stored_experiment.fall_back(folder, checkpoint.read)
    for problem in (each.problem for each in fallbacks if each.is_stuck):
        raise InputError(f"{problem} Its trial has no earlier one. {train_on_hint(folder)}")
    for problem, earlier, _ in fallbacks:
        start = f"goes on from the checkpoint before, {earlier}" if earlier else "starts again"
        say(f"Warning: {problem}\nIts trial {start}.")
    return tuner


def _changes(experiment: Experiment, started: stored_experiment.Started) -> list[str]:
    """Name what differs. A stop or a config that the command leaves out is taken to be the same."""
    changed = ["the stop"] * ("stop" in experiment.stated and experiment.stop != started.stop)
    now, then = experiment.variants, started.configs
    keys = {key: None for config in now + then * ("config" in experiment.stated) for key in config}
    for key in keys:
        new, old = ([config.get(key) for config in configs] for configs in (now, then))
        # Until an experiment has finished, Tune may have yet to make some of its trials.
        is_added = started.is_finished and any(value not in old for value in new)
        if key not in _ADDED_BY_THE_COMMAND and (is_added or any(v not in new for v in old)):
            changed.append(key)
    return changed

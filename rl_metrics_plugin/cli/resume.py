"""Finds the run that `--resume` goes on with, and checks that the command is still the same."""

import dataclasses
import shlex
from typing import Any

from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.runs.experiment_record import NAME, ExperimentRecord

from . import earlier_experiments
from .document import Document, InputError
from .experiments import Experiment, read_experiments
from .run_folder import runs_of
from .stored_settings import Permissions, refuse_imports_in_grid, with_secrets
from .trial_names import trial_names

_FROM = "from_checkpoint"


def train_on_hint(folder: Place) -> str:
    command = shlex.join(["rl-metrics", "train", "--from", str(folder)])
    return f"To train on with a new stop or other settings, use: {command} --stop ..."


def record_of(experiment: Experiment, *, rollback: bool) -> ExperimentRecord:
    return ExperimentRecord(
        run=experiment.trainer._algorithm,
        config=experiment.param_space,
        stop=experiment.stop,
        num_samples=experiment.num_samples,
        rollback=rollback,
        trials=trial_names(experiment),
    )


def find_run(
    output: Place, experiment: Experiment, *, rollback: bool
) -> tuple[Place, ExperimentRecord] | None:
    """Return the latest run of this experiment, or None if its name has no run at all."""
    refusals = []
    for folder in runs_of(output, experiment.name):
        asked = record_of(experiment, rollback=rollback)
        try:
            record = ExperimentRecord.read(folder) or earlier_experiments.record_of(
                folder, experiment, asked
            )
        except ValueError as error:
            raise InputError(
                f"{error}. Delete it, and --resume rebuilds it from the trials"
            ) from None
        if record is None:
            continue
        changes = _changes(experiment, record)
        if not changes:
            return folder, record
        refusals.append(
            f"--resume goes on exactly as {folder} started, but {', '.join(changes)}"
            f" {'have' if changes[1:] else 'has'} changed. {train_on_hint(folder)}"
        )
    if refusals:
        raise InputError(refusals[0])
    return None


def _changes(experiment: Experiment, record: ExperimentRecord) -> list[str]:
    """Name what differs. A stop or a config that the command leaves out is taken to be the same."""
    changes = []
    if experiment.trainer._algorithm != record.run:
        changes.append("the algorithm")
    if "stop" in experiment.stated and experiment.stop != record.stop:
        changes.append("the stop")
    if experiment.num_samples != record.num_samples:
        changes.append("num_samples")
    now, then = _comparable(masked(experiment.param_space)), _comparable(record.config)
    if (_FROM in now) != (_FROM in then):
        changes.append("--from")
    keys = {**now, **then} if "config" in experiment.stated else now
    changes += [str(key) for key in keys if key != _FROM and now.get(key) != then.get(key)]
    return changes


def _comparable(value: Any) -> Any:
    """A file gives a tuple back as a list, and a NaN equals no other."""
    if isinstance(value, dict):
        return {key: _comparable(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return "nan" if value != value else value


def as_recorded(
    experiment: Experiment, folder: Place, record: ExperimentRecord, permissions: Permissions
) -> Experiment:
    """Return the experiment with what the command has left out filled in from the record."""
    config = {key: value for key, value in record.config.items() if key != _FROM}
    if left_out := config.keys() - experiment.param_space.keys():
        stored = {key: config[key] for key in left_out}
        refuse_imports_in_grid(stored, folder, permissions)
        stored = with_secrets(stored, folder, permissions)
        spec: dict[str, Any] = {"run": record.run, "num_samples": record.num_samples}
        spec["config"] = {key: {**experiment.param_space, **stored}[key] for key in config}
        (whole,) = read_experiments(Document({experiment.name: spec}, {(): str(folder / NAME)}))
        experiment = dataclasses.replace(experiment, variants=whole.variants, configs=whole.configs)
    if len(experiment.variants) * experiment.num_samples != len(record.trials):
        raise InputError(f"{folder / NAME} is damaged: its trials are not those of its config")
    kept = {**record.earlier_settings, **{k: v for k, v in record.config.items() if k == _FROM}}
    variants = [{**variant, **kept} for variant in experiment.variants]
    return dataclasses.replace(experiment, variants=variants, stop=record.stop)

"""Goes on from an earlier run: as it was with `--resume`, or from its weights with `--from`."""

import dataclasses
import re
import shlex
from typing import Any

from rl_metrics_plugin.cli.document import Document, InputError
from rl_metrics_plugin.cli.experiment_file import (
    DEFAULT_STEPS,
    Experiment,
    read_experiments,
    trial_names,
)
from rl_metrics_plugin.cli.folders import runs_of
from rl_metrics_plugin.cli.stored_settings import (
    Permissions,
    merged,
    refuse_imports_in_grid,
    usable,
    with_secrets,
)
from rl_metrics_plugin.common.nested import flatten, mapping_at
from rl_metrics_plugin.common.secrets import masked, masked_paths
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.compat.experiments import reconstructed_record
from rl_metrics_plugin.stored.discover import EXPERIMENT_RECORD, ExperimentRecord, stored_trials
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.best_checkpoint import LoadedCheckpoint
from rl_metrics_plugin.trainer.config import SCHEDULES, ConfigError
from rl_metrics_plugin.trainer.defaults import for_checkpoint, translated
from rl_metrics_plugin.trainer.envs.scripted import RandomOpponent
from rl_metrics_plugin.trainer.models.policy_mapping import find_policies
from rl_metrics_plugin.trainer.rllib_conversions import FROM_RLLIB
from rl_metrics_plugin.trainer.rllib_table import SPELLINGS
from rl_metrics_plugin.trainer.trainable import resolve_env

_FROM = "from_checkpoint"


def train_on_hint(folder: StoragePath) -> str:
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
        search=dict(experiment.search.written),
    )


def find_run(
    output: StoragePath, experiment: Experiment, *, rollback: bool
) -> tuple[StoragePath, ExperimentRecord] | None:
    """Return the latest run of this experiment, or None if its name has no run at all."""
    refusals = []
    for folder in runs_of(output, experiment.name):
        asked = record_of(experiment, rollback=rollback)
        try:
            record = ExperimentRecord.read(folder) or _record_without_file(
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
        if changes == ["env_config"] and _lacks_only_secrets(experiment, record):
            with_secrets(record.config, folder, Permissions(allow_import=False, env_config={}))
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
    deciding = ("search", "scheduler", "metric")
    changes += [k for k in deciding if experiment.search.written.get(k) != record.search.get(k)]
    now = _comparable(masked(experiment.param_space))
    then = _comparable(record.config)
    if (_FROM in now) != (_FROM in then):
        changes.append("--from")
    keys = {**now, **then} if "config" in experiment.stated else now
    changes += [str(key) for key in keys if key != _FROM and now.get(key) != then.get(key)]
    return changes


def _lacks_only_secrets(experiment: Experiment, record: ExperimentRecord) -> bool:
    given = flatten(_comparable(masked(mapping_at(experiment.param_space, "env_config"))))
    stored = flatten(_comparable(mapping_at(record.config, "env_config")))
    secrets = {key: value for key, value in stored.items() if list(masked_paths(value))}
    return secrets | given == stored


def _comparable(value: Any) -> Any:
    """A file gives a tuple back as a list, and a NaN equals no other."""
    if isinstance(value, dict):
        return {key: _comparable(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return "nan" if value != value else value


def as_recorded(
    experiment: Experiment, folder: StoragePath, record: ExperimentRecord, permissions: Permissions
) -> Experiment:
    """Return the experiment with what the command has left out filled in from the record."""
    config = {key: value for key, value in record.config.items() if key != _FROM}
    if left_out := config.keys() - experiment.param_space.keys():
        stored = {key: config[key] for key in left_out}
        refuse_imports_in_grid(stored, folder, permissions)
        stored = with_secrets(stored, folder, permissions)
        spec: dict[str, Any] = {
            "run": record.run,
            "num_samples": record.num_samples,
            **record.search,
        }
        spec["config"] = {key: {**experiment.param_space, **stored}[key] for key in config}
        (whole,) = read_experiments(
            Document({experiment.name: spec}, {(): str(folder / EXPERIMENT_RECORD)})
        )
        experiment = dataclasses.replace(
            experiment, variants=whole.variants, configs=whole.configs, search=whole.search
        )
    if len(experiment.variants) * experiment.num_samples != len(record.trials):
        raise InputError(
            f"{folder / EXPERIMENT_RECORD} is damaged: its trials are not those of its config"
        )
    kept = {**record.earlier_settings, **{k: v for k, v in record.config.items() if k == _FROM}}
    variants = [{**variant, **kept} for variant in experiment.variants]
    return dataclasses.replace(experiment, variants=variants, stop=record.stop)


def document_from(
    found: LoadedCheckpoint,
    permissions: Permissions,
    *,
    run: str | None,
    env: str | None,
    config: str | None,
    stop: str | None,
) -> Document:
    """Return the checkpoint's own experiment, with the command's options on top of it."""
    stored, lost = usable(found.settings())
    is_env_given = env is not None
    env = env or stored.get("env")
    if env is None:
        raise InputError(f"{found.place} does not say what its environment is. Give --env")
    run = run or found.contents["algorithm"]
    document = Document.from_options(
        run=run, env=env, config=config, stop=stop, name=_experiment_name(found)
    )
    (experiment,) = document.data.values()
    given = experiment.get("config") or {}
    if not isinstance(given, dict):
        return document  # Reading it will say so.
    is_drawn = stored.get("map_each_episode")  # How such a function draws is not stored.
    if "agents" in found.contents and "policy_mapping_fn" in lost and not is_drawn:
        stored["policy_mapping_fn"] = found.contents["agents"]
    lost = [key for key in lost if key not in {*stored, *given, "env", "after_train_step"}]
    if lost:
        raise InputError(
            f"The run's {' and '.join(lost)} held code, which no checkpoint stores. Give that in"
            " --config, as an import path"
        )
    if env != stored.get("env"):  # Those were the other environment's arguments.
        stored = {key: value for key, value in stored.items() if not key.startswith("env_")}
    given = {("model" if key == "model_config" else key): value for key, value in given.items()}
    new = {*given, *translated(given).values}
    replaced = {_FROM, *new, *(SCHEDULES[key] for key in new if key in SCHEDULES)}
    replaced |= {spelling for spelling, ours in SPELLINGS.items() if ours in new}
    kept = {key: value for key, value in stored.items() if key not in {"env", *replaced}}
    # The stored settings have been translated already, and must not be again.
    settings = {FROM_RLLIB: False, **kept}
    settings |= {key: merged(stored.get(key), value) for key, value in given.items()}

    not_given = _without(stored, {**given, **({"env": env} if is_env_given else {})})
    refuse_imports_in_grid(not_given, found.place, permissions)
    experiment["config"] = with_secrets(settings, found.place, permissions)
    return document


def _without(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the stored settings that the given ones leave in force."""
    left = {}
    for key, value in stored.items():
        if key not in given:
            left[key] = value
        elif isinstance(value, dict) and isinstance(given[key], dict):
            left[key] = _without(value, given[key])
    return left


def _experiment_name(found: LoadedCheckpoint) -> str | None:
    folder = found.place.resolve().parent.parent
    is_experiment = any((folder / name).is_file() for name in (EXPERIMENT_RECORD, "tuner.pkl"))
    return re.sub(r"\.\d+$", "", folder.name) if is_experiment else None


def starting_from(found: LoadedCheckpoint, experiment: Experiment) -> Experiment:
    """Check that an experiment can go on from a checkpoint, and make it do so."""
    saved = found.contents
    if saved["algorithm"] != experiment.trainer._algorithm:
        raise InputError(
            f"{found.place} was trained with {saved['algorithm']}, and only that can go on from it"
        )
    for config in {repr((c.env, c.env_config, c.model)): c for c in experiment.configs}.values():
        config = for_checkpoint(config, saved)
        try:
            env = dataclasses.replace(
                resolve_env(config), opponent=RandomOpponent if config.opponent else None
            )
            models = find_policies(config, env).models
            checkpoint.specs_to_go_on(saved["policies"], models, config)
        except (ConfigError, ValueError) as error:
            raise InputError(f"--from {found.place}: {error}") from None
    has_stop = "stop" in experiment.stated
    stop = experiment.stop if has_stop else {"rl/step": float(found.step + DEFAULT_STEPS)}
    for key, so_far in _counts(found).items():
        if key in stop and stop[key] <= so_far:
            raise InputError(
                f"The stop counts from the start of the first run, and {found.place} has {key} at"
                f" {so_far:,.0f} already. Give a stop above that"
            )
    path = str(found.place.resolve())
    space = {**experiment.param_space, "from_checkpoint": path}
    configs = [each.model_copy(update={_FROM: path}) for each in experiment.configs]
    variants = [{**variant, "from_checkpoint": path} for variant in experiment.variants]
    return dataclasses.replace(
        experiment, stop=stop, param_space=space, variants=variants, configs=configs, networks=[]
    )


def _counts(found: LoadedCheckpoint) -> dict[str, Any]:
    iteration, seconds = found.contents["clock"]
    steps = dict.fromkeys(("rl/step", "timesteps_total"), found.step)
    return {**steps, "training_iteration": iteration, "time_total_s": seconds}


def _record_without_file(
    folder: StoragePath, experiment: Experiment, asked: ExperimentRecord
) -> ExperimentRecord | None:
    variants = experiment.variants * experiment.num_samples
    by_tune = next(iter(stored_trials(folder).values()), {})
    try:
        fields = reconstructed_record(folder, vars(asked), variants, by_tune)
    except ValueError as error:
        raise InputError(str(error)) from None
    return ExperimentRecord(**fields) if fields else None

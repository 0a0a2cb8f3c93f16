"""Turns `--from PATH` into experiments that start from a checkpoint."""

import dataclasses
import re
from typing import Any

from rl_metrics_plugin.runs import experiment_record
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.checkpoint_search import Found
from rl_metrics_plugin.trainer.defaults import for_checkpoint, translated
from rl_metrics_plugin.trainer.models.policy_mapping import find_policies
from rl_metrics_plugin.trainer.rllib_settings.draft import FROM_RLLIB
from rl_metrics_plugin.trainer.settings import ConfigError
from rl_metrics_plugin.trainer.stored_settings import usable
from rl_metrics_plugin.trainer.trainable import env_source

from .document import Document, InputError
from .experiments import DEFAULT_STEPS, Experiment
from .stored_settings import Permissions, merged, refuse_imports_in_grid, with_secrets

# A setting that is given anew takes the place of these stored ones too.
_REPLACES = {
    "lr": ["lr_schedule"],
    "entropy_coeff": ["entropy_coeff_schedule"],
    "num_epochs": ["num_sgd_iter"],
    "num_sgd_iter": ["num_epochs"],
    "num_workers": ["num_env_runners"],
    "num_env_runners": ["num_workers"],
    "num_envs_per_worker": ["num_envs_per_env_runner"],
    "num_envs_per_env_runner": ["num_envs_per_worker"],
    "minibatch_size": ["sgd_minibatch_size"],
}


def document_from(
    found: Found,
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
    if (env := env or stored.get("env")) is None:
        raise InputError(f"{found.place} does not say what its environment is. Give --env")
    run = run or found.contents["algorithm"]
    document = Document.from_options(
        run=run, env=env, config=config, stop=stop, name=_experiment_name(found)
    )
    (experiment,) = document.data.values()
    if not isinstance(given := experiment.get("config") or {}, dict):
        return document  # Reading it will say so.
    if "agents" in found.contents and "policy_mapping_fn" in lost:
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
    replaced = {"from_checkpoint", *new, *(k for key in new for k in _REPLACES.get(key, ()))}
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


def _experiment_name(found: Found) -> str | None:
    folder = found.place.resolve().parent.parent
    is_experiment = any((folder / name).is_file() for name in (experiment_record.NAME, "tuner.pkl"))
    return re.sub(r"\.\d+$", "", folder.name) if is_experiment else None


def starting_from(found: Found, experiment: Experiment) -> Experiment:
    """Check that an experiment can go on from a checkpoint, and make it do so."""
    saved = found.contents
    if saved["algorithm"] != experiment.trainer._algorithm:
        raise InputError(
            f"{found.place} was trained with {saved['algorithm']}, and only that can go on from it"
        )
    for config in {repr((c.env, c.env_config, c.model)): c for c in experiment.configs}.values():
        config = for_checkpoint(config, saved)
        try:
            models = find_policies(config, env_source(config)).models
            checkpoint.check_policies(saved["policies"], models)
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
    configs = [dataclasses.replace(each, from_checkpoint=path) for each in experiment.configs]
    variants = [{**variant, "from_checkpoint": path} for variant in experiment.variants]
    return dataclasses.replace(
        experiment, stop=stop, param_space=space, variants=variants, configs=configs, networks=[]
    )


def _counts(found: Found) -> dict[str, Any]:
    iteration, seconds = found.contents["clock"]
    steps = dict.fromkeys(("rl/step", "timesteps_total"), found.step)
    return {**steps, "training_iteration": iteration, "time_total_s": seconds}

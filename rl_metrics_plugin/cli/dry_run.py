"""Says what an experiment would do: the settings that are in use, with their resolved values."""

import os
from typing import Any

import torch

from rl_metrics_plugin.cli.experiment_file import Experiment, Tried
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.trainer.config import CODE_KEYS, Config, default_of, key_of
from rl_metrics_plugin.trainer.distributed.resources import needed, unused_gpus
from rl_metrics_plugin.trainer.envs.sequences import PaddedSequence
from rl_metrics_plugin.trainer.models.model import SCALING, ModelSpec, precision_for
from rl_metrics_plugin.trainer.setting_relations import unmet_needs
from rl_metrics_plugin.trainer.trainable import resolve_env

_FILTERS = {scaling: name for name, scaling in SCALING.items()}


class _Words(str):
    """A value that is described, and so is shown without quotes."""

    __repr__ = str.__str__


def describe(experiment: Experiment) -> str:
    trials = len(experiment.variants) * experiment.num_samples
    search = experiment.search
    lines = [
        f"{experiment.name}: {trials} {'trials' if trials > 1 else 'trial'} of"
        f" {experiment.trainer._algorithm}, {experiment.goal}",
        *(f"  {note}" for note in experiment.notes),
        *(f"  {key}: {value}" for key, value in search.written.items()),
        *experiment.networks,
        f"  resources: {_resources(experiment.configs)}",
        "  settings in use, with * for those that were given:",
    ]
    in_use = list(map(_settings_in_use, experiment.configs, experiment.tried))
    config = experiment.configs[0]
    kind = type(config)
    given = {key_of(kind, name) for name in config.model_fields_set - {"model"}}
    given |= {f"model.{name}" for name in config.model.model_fields_set}
    given |= {key for own in (config.policies or {}).values() for key in own}
    drawn = {each.name: str(each) for each in search.dimensions}
    for key in dict.fromkeys(key for settings in in_use for key in settings):
        values = dict.fromkeys(settings[key] for settings in in_use if key in settings)
        lines.append(
            f"  {'*' if key in given else ' '} {key}: {drawn.pop(key, ' | '.join(values))}"
        )
    lines += [f"  * {name}: {domain}" for name, domain in drawn.items()]
    lines += [
        f"  {key_of(kind, name)} has no effect: it needs {condition}."
        for name, condition in unmet_needs(
            config, plays_matches=experiment.tried[0].plays_matches
        ).items()
        if name in config.model_fields_set
        and all(key_of(kind, name) not in each for each in in_use)
    ]
    return "\n".join(lines)


def _settings_in_use(config: Config, tried: Tried) -> dict[str, str]:
    """Show each value once, or for each policy where they differ."""
    models = tried.models
    by_policy = {
        policy: _of_policy(config.of_policy(policy), spec, plays_matches=tried.plays_matches)
        for policy, spec in models.items()
    }
    shown = {}
    for key in dict.fromkeys(key for settings in by_policy.values() for key in settings):
        values = {policy: repr(own[key]) for policy, own in by_policy.items() if key in own}
        is_shared = len(set(values.values())) == 1 and len(values) == len(models)
        by_name = ", ".join(f"{value} for {policy}" for policy, value in values.items())
        shown[key] = next(iter(values.values())) if is_shared else by_name
    return shown


def _of_policy(config: Config, spec: ModelSpec, *, plays_matches: bool) -> dict[str, Any]:
    kind = type(config)
    unused = {"framework", "model", *unmet_needs(config, plays_matches=plays_matches)}
    if not spec.is_continuous or spec.config.custom_model is not None:
        unused.add("initial_log_std")
    if not any(isinstance(leaf, PaddedSequence) for leaf in spec.observations.leaves):
        unused.add("max_sequence_length")
    values = dict(config) | _resolved(config, spec)
    if plays_matches and "evaluation_duration" not in config.model_fields_set:
        values["evaluation_duration"] = _Words("32 to 128 games, by their length")
    settings = {}
    for name, value in values.items():
        is_empty = value is None or (isinstance(value, int | float) and not value)
        is_off = is_empty and not default_of(kind, name) and name not in config.model_fields_set
        if name not in unused and not is_off:
            settings[key_of(kind, name)] = value
    return settings | {f"model.{name}": value for name, value in _model_settings(spec).items()}


def _resolved(config: Config, spec: ModelSpec) -> dict[str, Any]:
    """Return the settings whose values depend on others, or on the environment."""
    learner = config.for_learner(is_continuous=spec.is_continuous)
    is_on_gpu = config.has_real_gpus
    has_device = not is_on_gpu or torch.cuda.is_available()
    device = torch.device("cuda" if is_on_gpu else "cpu")
    stages = [
        {"env_config": masked(stage.env_config), "until": " or ".join(map(str, stage.until))}
        for stage in config.curriculum or ()
    ]
    resolved = {
        "env_config": config.env_config and masked(config.env_config),
        "curriculum": stages or None,
        "precision": precision_for(config.precision, spec, device)
        if has_device
        else config.precision,
        "policies": config.policies and list(config.policies),
        "num_multi_gpu_tower_stacks": config.tower_stacks,
        "train_batch_size": config.sequences_per_batch * config.rollout_fragment_length,
        "minibatch_size": learner.minibatch_size or _Words("the whole batch"),
        "entropy_coeff": learner.entropy_coeff,
        "evaluation_parallel_to_training": config.evaluates_in_parallel,
        "observation_filter": _FILTERS[spec.scale_observations],
        "min_sample_timesteps_per_iteration": config.steps_per_iteration,
        "evaluation_config": masked(config.evaluation_config.model_dump(exclude_none=True)),
    }
    open_values = {
        "seed": _Words("drawn at the start"),
        "lr": _Words("adapts to the KL"),
        "clip_rewards": resolve_env(config).clips_rewards_by_default,
        "target_network_update_freq": _Words("once per batch"),
    }
    resolved |= {
        name: value for name, value in open_values.items() if getattr(config, name, 0) is None
    }
    return resolved


def _model_settings(spec: ModelSpec) -> dict[str, Any]:
    code = {key: masked(value) for key in CODE_KEYS if (value := getattr(spec.config, key))}
    if spec.config.custom_model is not None:
        return code
    architecture = spec.architecture
    settings = {
        **code,
        "fcnet_hiddens": list(architecture.hiddens),
        "fcnet_activation": architecture.activation,
        "vf_share_layers": architecture.shares_torso,
    }
    layers = next(filter(None, architecture.convolutions), None)
    if layers and spec.config.custom_encoder is None:
        settings["conv_filters"] = [[part for part in layer if part] for layer in layers]
    if architecture.lstm_size:
        settings |= {"use_lstm": True, "lstm_cell_size": architecture.lstm_size}
    return settings


def _resources(configs: list[Config]) -> str:
    here = {"CPU": os.cpu_count() or 1, "GPU": torch.cuda.device_count()}
    most = {kind: max(needed(config, kind) for config in configs) for kind in here}
    text = f"a trial needs {most['CPU']:g} CPUs and {most['GPU']:g} GPUs."
    for kind, setting in (("CPU", "num_workers"), ("GPU", "num_gpus")):
        if most[kind] > here[kind]:
            text += f" This machine has {here[kind]} {kind}s: use a larger one, or lower {setting}."
    note = unused_gpus(configs, here["GPU"])
    return f"{text} {note}" if note else text

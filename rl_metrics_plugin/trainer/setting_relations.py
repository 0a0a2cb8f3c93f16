"""Finds the settings that contradict each other, and those that others leave without effect."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from rl_metrics_plugin.trainer.config import (
    Config,
    ConfigError,
    ModelConfig,
    PolicyConfig,
    default_of,
    key_of,
    parse_valid,
)

# One feed cuts the batches of all policies, so those settings are shared.
_OF_ONE_POLICY = {each.name for each in dataclasses.fields(PolicyConfig)} - {
    "num_epochs",
    "minibatch_size",
    "precision",
}
_OF_ONE_POLICY |= {"model", "observation_filter", "initial_weights", "initial_policy"}


def contradictions(config: Config) -> list[ConfigError]:
    """Return an error for each setting that is valid by itself, but not beside the others."""
    problems = {}
    if config.env is None:
        problems["env"] = "env is missing. Give a gymnasium id, such as 'CartPole-v1'"
    if config.train_batch_size < config.rollout_fragment_length:
        problems["train_batch_size"] = (
            f"train_batch_size ({config.train_batch_size}) must be at least"
            f" rollout_fragment_length ({config.rollout_fragment_length})"
        )
    if config.replay_proportion and not config.replay_buffer_num_slots:
        problems["replay_proportion"] = (
            "replay_proportion needs replay_buffer_num_slots of 1 or more"
        )
    if config.tower_stacks < config.minibatch_buffer_size:
        problems["num_multi_gpu_tower_stacks"] = (
            f"num_multi_gpu_tower_stacks ({config.tower_stacks}) must be at least"
            f" minibatch_buffer_size ({config.minibatch_buffer_size})"
        )
    if config.map_each_episode and not (callable(config.policy_mapping_fn) and config.policies):
        problems["map_each_episode"] = (
            "map_each_episode needs a function as policy_mapping_fn, and all ids in policies"
        )
    stages = config.curriculum or ()
    metrics = [condition.metric for stage in stages for condition in stage.until]
    has_evaluations = config.evaluation_interval or config.self_play
    if any(each.startswith("rl/evaluation/") for each in metrics) and not has_evaluations:
        problems["curriculum"] = (
            "curriculum waits for an evaluation, which needs evaluation_interval"
        )
    problems |= _problems_of_model(config)
    errors = [ConfigError(f"{text}.", tuple(key.split("."))) for key, text in problems.items()]
    for policy in config.policies or ():
        errors += _errors_of_policy(config, policy)
    return errors


def _problems_of_model(config: Config) -> dict[str, str]:
    problems = {}
    model = config.model
    for name, value in model if model.custom_model is not None else ():
        if not name.startswith("custom_model") and value != default_of(ModelConfig, name):
            key = f"model.{name}"
            problems[key] = f"{key} shapes the built-in model, which model.custom_model replaces"
    for name in ("custom_model", "custom_encoder"):
        if getattr(model, f"{name}_config") and getattr(model, name) is None:
            problems[f"model.{name}_config"] = f"model.{name}_config needs model.{name}"
    if model.custom_encoder is not None and model.conv_filters is not None:
        problems["model.conv_filters"] = (
            "model.conv_filters shapes the built-in encoder, which model.custom_encoder replaces"
        )
    if config.critic_only and model.vf_share_layers:
        problems["model.vf_share_layers"] = (
            "With model.vf_share_layers, the policy would see what is in critic_only"
        )
    return problems


def _errors_of_policy(config: Config, policy: str) -> Iterator[ConfigError]:
    """Check the settings that `policies` gives to one policy."""
    kind = type(config)
    given = (config.policies or {})[policy]
    own, errors = parse_valid(kind, given)
    for name in sorted(own.model_fields_set - _OF_ONE_POLICY):
        key = key_of(kind, name)
        errors.append(ConfigError(f"{key} is the same for all policies. Move it up.", (key,)))
    if given and not errors:
        problems = _problems_of_model(config.of_policy(policy))
        errors = [ConfigError(f"{text}.", tuple(key.split("."))) for key, text in problems.items()]
    for error in errors:
        yield ConfigError(f"In the policy {policy}: {error}", ("policies", policy, *error.path))


def _has_lagging_target(config: Any) -> bool:
    """Whether any update of APPO's runs with a target network that is behind the policy."""
    if period := getattr(config, "target_network_update_freq", None):
        return bool(period > 1)
    return bool(config.num_epochs > 1 or config.has_minibatches)


# Settings that do nothing unless a condition holds. A sweep may well vary that condition, so
# changing one of them in vain is a warning and no error.
_NEEDS: tuple[tuple[str, str, Callable[[Any], object]], ...] = (
    (
        "max_sample_requests_in_flight_per_worker learner_queue_size sampler_failures_tolerance"
        " num_cpus_per_worker",
        "num_workers above 0",
        lambda c: c.num_workers,
    ),
    (
        "learner_queue_timeout",
        "num_workers above 0",
        lambda c: c.num_workers or c.num_towers > 1 or c.policies_to_train,
    ),
    ("fake_gpus num_multi_gpu_tower_stacks", "num_gpus above 0", lambda c: c.num_gpus),
    ("minibatch_buffer_size", "num_epochs above 1", lambda c: c.num_epochs > 1),
    ("replay_buffer_num_slots", "replay_proportion above 0", lambda c: c.replay_proportion),
    ("vtrace_clip_rho_threshold vtrace_clip_pg_rho_threshold", "vtrace", lambda c: c.vtrace),
    ("decay momentum epsilon", "opt_type='rmsprop'", lambda c: c.opt_type == "rmsprop"),
    ("grad_clip_by", "grad_clip", lambda c: c.grad_clip),
    ("lr", "lr_schedule to be unset", lambda c: not c.lr_schedule),
    ("entropy_coeff", "entropy_coeff_schedule to be unset", lambda c: not c.entropy_coeff_schedule),
    (
        "use_kl_loss",
        "target_network_update_freq above 1",
        _has_lagging_target,
    ),
    ("kl_coeff kl_target", "use_kl_loss", lambda c: getattr(c, "use_kl_loss", False)),
    ("random_opening_moves", "self_play", lambda c: c.self_play),
    ("initial_policy", "initial_weights", lambda c: c.initial_weights is not None),
    ("evaluation_duration", "evaluation_interval", lambda c: c.evaluation_interval),
    (
        "evaluation_parallel_to_training",
        "evaluation_interval, and num_workers above 0",
        lambda c: c.evaluation_interval and c.num_workers,
    ),
    (
        "evaluation_sample_timeout_s",
        "evaluation_interval",
        lambda c: c.evaluation_interval or c.keep_best_checkpoint,
    ),
    (
        "evaluation_config",
        "evaluation_interval",
        lambda c: c.evaluation_interval or c.record_video or c.keep_best_checkpoint,
    ),
)


def unmet_needs(config: Config, *, plays_matches: bool) -> dict[str, str]:
    """Map each setting that has an effect on no policy to what it would need."""
    if plays_matches:  # They are evaluations, which need no interval.
        config = config.model_copy(update={"evaluation_interval": 1})
    configs = [config.of_policy(policy) for policy in config.policies or ()] or [config]
    unmet = {
        name: condition
        for names, condition, holds in _NEEDS
        for name in names.split()
        if not any(map(holds, configs))
    }
    if plays_matches:  # Training goes on with the snapshot that a match has rated.
        unmet["evaluation_parallel_to_training"] = "a task other than a competitive game"
    return unmet


def settings_without_effect(config: Config, *, plays_matches: bool) -> list[str]:
    """Return a warning for each setting that has been changed in vain."""
    found = [
        f"{key_of(type(config), name)} has no effect: it needs {condition}."
        for name, condition in unmet_needs(config, plays_matches=plays_matches).items()
        if name in config.model_fields_set and _is_changed(config, name)
    ]
    model = config.model
    if model.lstm_cell_size != default_of(ModelConfig, "lstm_cell_size") and not model.use_lstm:
        found.append("model.lstm_cell_size has no effect: it needs model.use_lstm.")
    for stage in (config.curriculum or ())[:1]:
        found += [
            f"env_config.{key} has no effect: the first stage of the curriculum replaces it."
            for key in stage.env_config
            if key in (config.env_config or {})
        ]
    return found


def _is_changed(config: Config, name: str) -> bool:
    """Switching off what is not on by default is no change."""
    value = getattr(config, name)
    default = default_of(type(config), name)
    stays_off = value is False and not default
    return value != default and not stays_off

"""The trainer's settings, under RLlib's names. `docs/settings.md` prints them."""

import dataclasses
import math
import os
import pkgutil
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_metrics_plugin.common.validate import (
    ExpectedError,
    flag,
    instance,
    number,
    one_of,
    optional,
    sequence,
    whole,
)

from .settings import ConfigError, keys_of, parse, schedule, setting, settings_of

Schedule = tuple[tuple[float, float], ...]

_POSITIVE = number(above=True)
_SHARE = number(0, 1)
_DICT = instance(Mapping, "a dict")
_SIZES = sequence(whole(1), "a list of layer sizes")
_FILTERS = 'a list of [channels, kernel size, stride], each with "same" after it to pad it'


def _filter(value: Any) -> tuple[Any, ...]:
    padding = list(value[3:]) if isinstance(value, list | tuple) else None
    if padding not in ([], ["same"], ["valid"]):
        raise ExpectedError(_FILTERS)
    sizes: tuple[int, ...] = sequence(whole(1), _FILTERS, 3)(value[:3])
    return (*sizes, "same") if padding == ["same"] else sizes


def _custom_model(value: Any) -> Any:
    expected = "an nn.Module class, or its import path as module:Class"
    if isinstance(value, str) and ":" in value:
        try:
            value = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ExpectedError(f"{expected} ({error})") from None
    return instance(Callable, expected)(value)


@dataclass(frozen=True)
class ModelConfig:
    fcnet_hiddens: tuple[int, ...] | None = setting(
        None,
        _SIZES,
        "sizes of the dense layers; `None` is [64, 64], [128] with grids, [512] with frames",
    )
    fcnet_activation: str | None = setting(
        None,
        one_of("tanh", "relu", "elu", "silu", "linear"),
        "`None` [picks by the inputs](trainer.md#models)",
    )
    conv_filters: tuple[tuple[Any, ...], ...] | None = setting(
        None,
        sequence(_filter, _FILTERS),
        '[channels, kernel size, stride] per layer, and `"same"` to pad it; `None` picks by size',
    )
    vf_share_layers: bool | None = setting(
        None, flag, "one torso for policy and value; `None` shares it with convolutions"
    )
    use_lstm: bool = setting(False, flag, "an LSTM after the dense layers")
    lstm_cell_size: int = setting(64, whole(1), "its size")
    custom_model: Any = setting(
        None, _custom_model, "your own `nn.Module` class, or its import path as `module:Class`"
    )
    custom_model_config: Mapping[str, Any] | None = setting(None, _DICT, "its keyword arguments")


def _model(value: Any) -> ModelConfig:
    model = ModelConfig(**parse(ModelConfig, _DICT(value), within=("model",)))
    custom_keys = {"custom_model", "custom_model_config"}
    for key in value:
        changed = getattr(model, key) != getattr(ModelConfig, key)
        if changed and model.custom_model is not None and key not in custom_keys:
            message = f"model.{key} shapes the built-in model, which model.custom_model replaces."
            raise ConfigError(message, ("model", key))
    if model.custom_model_config and model.custom_model is None:
        message = "model.custom_model_config needs model.custom_model."
        raise ConfigError(message, ("model", "custom_model_config"))
    return model


@dataclass(frozen=True)
class EvaluationConfig:
    explore: bool = setting(True, flag, "`False` takes the most likely action in each step")
    env_config: Mapping[str, Any] | None = setting(
        None, _DICT, "takes the place of the same keys in the run's `env_config`"
    )


def _evaluation(value: Any) -> EvaluationConfig:
    given = _DICT({} if value is None else value)
    return EvaluationConfig(**parse(EvaluationConfig, given, within=("evaluation_config",)))


def _gpus(value: Any) -> float:
    with suppress(ExpectedError):
        if (gpus := float(number()(value))) <= 1 or gpus.is_integer():
            return gpus
    raise ExpectedError("a number from 0 to 1, or a whole number")


def _policy_ids(value: Any) -> tuple[str, ...]:
    """RLlib's dict of policies will do, as long as it says nothing about them."""
    is_plain = not isinstance(value, Mapping) or not any(value.values())
    is_collection = isinstance(value, list | tuple | Set | Mapping)
    if is_collection and is_plain and value and all(isinstance(each, str) for each in value):
        return tuple(sorted(set(value)))
    raise ExpectedError("a list of one or more policy ids")


def _wrappers(value: Any) -> Any:
    """Return each wrapper with its keyword arguments."""

    def pair(entry: Any) -> tuple[Any, Mapping[str, Any]]:
        ((wrapper, arguments),) = (
            entry.items() if isinstance(entry, Mapping) and len(entry) == 1 else [(entry, None)]
        )
        return instance(str | Callable, "")(wrapper), _DICT(arguments or {})

    return sequence(pair, "a list of import paths, each alone or as {path: {argument: value}}")(
        value
    )


@dataclass(frozen=True)
class Config:
    """IMPALA's settings. `defaults.py` has the defaults that depend on others, or on the spaces."""

    env: Any = setting(
        None,
        instance(str | Callable, "a gymnasium id, a registered name or a callable"),
        "a gymnasium id, a `tune.register_env` name, or a callable that takes `env_config`",
    )
    env_config: Mapping[str, Any] | None = setting(
        None, _DICT, "for the callable; for an id, the keyword arguments of `gymnasium.make`"
    )
    env_wrappers: tuple[Any, ...] | None = setting(
        None,
        _wrappers,
        "wrappers for each environment, as import paths or callables, innermost first",
    )
    model: ModelConfig = setting(ModelConfig(), _model, "see [Model](#model)")
    framework: str = setting("torch", one_of("torch"), "checked only: there is no other")
    precision: str = setting(
        "auto",
        one_of("auto", "float32", "bfloat16"),
        'of the hidden layers: `"float32"`, `"bfloat16"`, or [the faster](gpus.md#precision)',
    )
    seed: int | None = setting(None, whole(0), "seeds the weights, environments and actions")

    policies: tuple[str, ...] | None = setting(
        None, _policy_ids, "their ids; `None` is those that `policy_mapping_fn` gives"
    )
    policy_mapping_fn: Any = setting(
        None,
        instance(Callable | Mapping, "a function or a dict from agent to policy"),
        "a function or a dict from each agent to its policy",
    )
    policies_to_train: tuple[str, ...] | None = setting(None, _policy_ids, "`None` is all")

    num_workers: int = setting(
        1,
        whole(0),
        "sampler actors; 0 samples in the trainer's process",
        keys="num_workers num_env_runners",
    )
    num_envs_per_worker: int = setting(
        32,
        whole(1),
        "environments per sampler",
        keys="num_envs_per_worker num_envs_per_env_runner",
    )
    num_cpus_per_worker: int = setting(
        1,
        whole(1),
        "CPUs of each sampler actor, and so its threads for PyTorch and the Atari emulator",
        keys="num_cpus_per_env_runner num_cpus_per_worker",
    )
    num_gpus_per_worker: float = setting(
        0,
        _SHARE,
        "each sampler's share of one GPU, on which it acts for all its environments at once",
        keys="num_gpus_per_env_runner num_gpus_per_worker",
    )
    num_cpus_for_main_process: int = setting(
        1, whole(1), "the trial's own CPUs, and a lone tower's threads"
    )
    num_gpus: float = setting(
        0, _gpus, "up to 1, the learner's share of one GPU; from 2, the number of towers"
    )
    fake_gpus: bool = setting(False, flag, "the towers run on CPUs, one each", keys="_fake_gpus")
    num_multi_gpu_tower_stacks: int | None = setting(
        None,
        whole(1),
        "batches that a tower holds; `None` is one more than `minibatch_buffer_size`",
        keys="num_multi_gpu_tower_stacks num_data_loader_buffers",
    )
    num_aggregation_workers: int = setting(
        0, whole(0), "actors that join fragments into batches, one CPU each"
    )
    sampler_failures_tolerance: int = setting(
        3,
        whole(0),
        "times in a row that a failed sampler is replaced",
        keys="num_consecutive_worker_failures_tolerance",
    )
    rollout_fragment_length: int = setting(64, whole(1), "steps per environment in a fragment")
    max_sample_requests_in_flight_per_worker: int = setting(
        2, whole(1), "fragments that a sampler is asked for ahead"
    )
    broadcast_interval: int = setting(1, whole(1), "updates between new weights for the samplers")

    train_batch_size: int = setting(
        512,
        whole(1),
        "steps per batch over all towers, rounded up to a multiple of the fragment length",
    )
    learner_queue_size: int = setting(2, whole(0), "waiting batches at which sampling pauses")
    learner_queue_timeout: float = setting(
        300,
        _POSITIVE,
        "seconds without a fragment, or a tower's answer, after which `train()` raises",
    )
    num_epochs: int = setting(1, whole(1), "passes over each batch", keys="num_epochs num_sgd_iter")
    minibatch_size: int | None = setting(
        None,
        whole(1),
        "about this many shuffled steps per update; `None` is the whole batch",
        keys="minibatch_size sgd_minibatch_size",
    )
    minibatch_buffer_size: int = setting(
        1, whole(1), "batches that are kept and trained on in turn, one epoch at a time"
    )
    replay_proportion: float = setting(0, number(), "old fragments replayed per new one")
    replay_buffer_num_slots: int = setting(0, whole(0), "recent fragments kept for replay")

    gamma: float = setting(0.99, _SHARE, "discount")
    lambda_: float = setting(
        1.0, _SHARE, "trace decay, of V-trace or GAE; APPO's default is 0.95", keys="lambda lambda_"
    )
    vtrace: bool = setting(True, flag, "`False` uses GAE")
    vtrace_clip_rho_threshold: float = setting(
        1.0, _POSITIVE, "cap on the importance ratio in value targets"
    )
    vtrace_clip_pg_rho_threshold: float = setting(
        1.0, _POSITIVE, "cap on the importance ratio in advantages"
    )
    standardize_advantages: bool = setting(
        True, flag, "give each batch's advantages a mean of 0 and a standard deviation of 1"
    )
    vf_loss_coeff: float = setting(0.5, number(), "weight of the value loss")
    entropy_coeff: float | None = setting(
        None, number(), "weight of the entropy bonus; `None` is 0.01, or 0 with continuous actions"
    )
    entropy_coeff_schedule: Schedule | None = setting(
        None, schedule, "replaces it: [[step, value], ...], linear in between"
    )
    observation_filter: str = setting(
        "auto",
        one_of("auto", "NoFilter", "MeanStdFilter", "PixelFilter"),
        '[what is standardized](environments.md#observations); or `"NoFilter"`, `"MeanStdFilter"`,'
        ' `"PixelFilter"`',
    )
    scale_rewards: bool = setting(
        True, flag, "divide rewards by the running deviation of the discounted return"
    )
    clip_rewards: bool | None = setting(
        None, flag, "learn from the sign of each reward; `None` does so on Atari"
    )
    initial_log_std: float = setting(
        -0.5,
        number(-20, 20),
        "the built-in model's first log standard deviation of continuous actions",
    )

    opt_type: str = setting("adam", one_of("adam", "rmsprop"), 'or `"rmsprop"`')
    lr: float | None = setting(
        None, number(), "learning rate; `None` [adapts it](trainer.md#the-learning-rate)"
    )
    lr_schedule: Schedule | None = setting(
        None, schedule, "replaces it: [[step, value], ...], linear in between"
    )
    decay: float = setting(0.99, _SHARE, "RMSprop's decay of its mean square")
    momentum: float = setting(0.0, _SHARE, "RMSprop's momentum")
    epsilon: float = setting(
        2e-4, _POSITIVE, "RMSprop's epsilon: IMPALA's 0.1, for a loss that is a mean over 512 steps"
    )
    grad_clip: float | None = setting(40.0, optional(_POSITIVE), "`None` does not clip")
    grad_clip_by: str = setting(
        "global_norm",
        one_of("global_norm", "norm", "value"),
        'or `"norm"`, of each tensor, or `"value"`',
    )
    after_train_step: Callable[[dict[str, Any]], object] | None = setting(
        None,
        instance(Callable, "a callable"),
        'called after each update with `{policy: {"learner_stats": ...}}`',
    )

    min_sample_timesteps_per_iteration: int | None = setting(
        None,
        whole(0),
        "the least steps per `train()`; `None` is 10,000 or three minutes, whichever comes first,"
        " or 0 if a time is given",
    )
    min_time_s_per_iteration: float | None = setting(
        None,
        number(),
        "the least seconds per `train()`",
        keys="min_time_s_per_iteration min_iter_time_s",
    )
    evaluation_interval: int | None = setting(None, whole(0), "iterations between evaluations")
    evaluation_duration: int = setting(10, whole(1), "episodes per evaluation")
    evaluation_sample_timeout_s: float = setting(
        120, _POSITIVE, "seconds after which an evaluation cuts its episodes short"
    )

    evaluation_config: EvaluationConfig = setting(
        EvaluationConfig(), _evaluation, "see [Evaluation](#evaluation)"
    )
    record_video: bool = setting(
        False, flag, "film one episode for TensorBoard at step zero and at each evaluation"
    )
    keep_best_checkpoint: bool = setting(
        False, flag, "under Tune, keep [the best checkpoint](policies.md#the-best-checkpoint) too"
    )
    from_checkpoint: Any = setting(
        None,
        instance(str | os.PathLike, "a path or a URI"),
        "a checkpoint, trial or experiment [to go on from](policies.md#train-on)",
    )

    # The names of the settings that the user gave. No default takes the place of one of those.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    is_earlier_run: bool = False  # It goes on from a checkpoint of release 0.1.0.

    def __post_init__(self) -> None:
        rules = (
            (self.env is None, "env", "env is missing. Give a gymnasium id, such as 'CartPole-v1'"),
            (
                self.train_batch_size < self.rollout_fragment_length,
                "train_batch_size",
                f"train_batch_size ({self.train_batch_size}) must be at least"
                f" rollout_fragment_length ({self.rollout_fragment_length})",
            ),
            (
                self.replay_proportion and not self.replay_buffer_num_slots,
                "replay_proportion",
                "replay_proportion needs replay_buffer_num_slots of 1 or more",
            ),
            (
                self.tower_stacks < self.minibatch_buffer_size,
                "num_multi_gpu_tower_stacks",
                f"num_multi_gpu_tower_stacks ({self.tower_stacks}) must be at least"
                f" minibatch_buffer_size ({self.minibatch_buffer_size})",
            ),
        )
        if errors := [
            ConfigError(f"{text}.", (key,)) for is_broken, key, text in rules if is_broken
        ]:
            raise ConfigError.of_all(errors)

    @property
    def num_towers(self) -> int:
        return max(1, int(self.num_gpus))

    @property
    def tower_stacks(self) -> int:
        return self.num_multi_gpu_tower_stacks or self.minibatch_buffer_size + 1

    @property
    def columns_per_batch(self) -> int:
        return math.ceil(self.train_batch_size / self.rollout_fragment_length)

    @property
    def has_minibatches(self) -> bool:
        return (self.minibatch_size or math.inf) < self.train_batch_size

    @property
    def steps_per_iteration(self) -> int:
        if self.min_sample_timesteps_per_iteration is not None:
            return self.min_sample_timesteps_per_iteration
        return 10_000 if self.min_time_s_per_iteration is None else 0


@dataclass(frozen=True)
class APPOConfig(Config):
    """APPO's settings."""

    clip_param: float = setting(0.2, _POSITIVE, "the surrogate's ratio is clipped to 1 ± this")
    target_network_update_freq: int | None = setting(
        None, whole(1), "updates between refreshes of the target network; `None` is once per batch"
    )
    use_kl_loss: bool = setting(False, flag, "penalize the KL from the target network")
    kl_coeff: float = setting(1.0, _POSITIVE, "that penalty's first weight")
    kl_target: float = setting(0.01, _POSITIVE, "the KL towards which the weight adapts")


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
    ("lr", "no lr_schedule", lambda c: not c.lr_schedule),
    ("entropy_coeff", "no entropy_coeff_schedule", lambda c: not c.entropy_coeff_schedule),
    (
        "use_kl_loss",
        "target_network_update_freq above 1",
        lambda c: (
            (getattr(c, "target_network_update_freq", 0) or c.num_epochs + c.has_minibatches) > 1
        ),
    ),
    ("kl_coeff kl_target", "use_kl_loss", lambda c: getattr(c, "use_kl_loss", False)),
    ("evaluation_duration", "evaluation_interval", lambda c: c.evaluation_interval),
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


def settings_without_effect(config: Config) -> list[str]:
    changed = {
        field.name: keys_of(field)[0]
        for field in settings_of(config)
        if field.name in config.given and getattr(config, field.name) != field.default
    }
    found = [
        f"{changed[name]} has no effect: it needs {condition}."
        for names, condition, holds in _NEEDS
        for name in names.split()
        if name in changed and not holds(config)
    ]
    if config.model.lstm_cell_size != ModelConfig.lstm_cell_size and not config.model.use_lstm:
        found.append("model.lstm_cell_size has no effect: it needs model.use_lstm.")
    return found


def scheduled(points: Schedule | None, constant: float, step: int) -> float:
    """Return a schedule's value at `step`, or `constant` if there is no schedule."""
    if points is None:
        return constant
    steps, values = zip(*points, strict=True)
    return float(np.interp(step, steps, values))

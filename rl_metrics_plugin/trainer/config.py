"""The trainer's settings. Each has one name. `rllib_table.py` has RLlib's other spellings."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
)

from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.common.validation import (
    TEXT,
    Count,
    CountOrZero,
    Flag,
    Positive,
    PositiveOrZero,
    Share,
    Validated,
    number,
    one_of,
    problems_in,
)
from rl_metrics_plugin.trainer.curriculum import CurriculumStage
from rl_metrics_plugin.trainer.setting_types import (
    CALLABLE,
    ENV_OR_NONE,
    FILTERS,
    GPUS,
    KEYS,
    LOCATION,
    MAPPING,
    MODULE_CLASS,
    OPPONENT,
    POLICIES,
    POLICY_IDS,
    SCHEDULE,
    SIZES,
    STAGES,
    WEIGHTS,
    WRAPPERS,
    Arguments,
    Schedule,
    dict_if_none,
)

M = TypeVar("M", bound=BaseModel)

_DISCRETE_ENTROPY_COEFF = 0.01
_OF_SAMPLERS = ("num_workers", "num_envs_per_worker", "num_cpus_per_worker", "num_gpus_per_worker")

# The settings of a model that are code, or its arguments. No checkpoint holds them.
CODE_KEYS = ("custom_model", "custom_model_config", "custom_encoder", "custom_encoder_config")
# A setting that is given anew takes the place of its earlier schedule too.
SCHEDULES = {"lr": "lr_schedule", "entropy_coeff": "entropy_coeff_schedule"}


class ConfigError(ValueError):
    """A setting cannot be used. `path` leads to its key in the dict."""

    def __init__(self, message: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(masked_text(message))
        self.path = path
        self.parts = [self]

    @classmethod
    def of_all(cls, errors: Sequence["ConfigError"]) -> "ConfigError":
        """Join errors into one, with a line for each. `parts` lists them."""
        parts = [part for error in errors for part in error.parts]
        joined = cls("\n".join(map(str, parts)), parts[0].path)
        joined.parts = parts
        return joined

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain `ValueError`, since Tune stores a trial's error in its folder."""
        return ValueError, self.args


class ModelConfig(Validated):
    fcnet_hiddens: Annotated[tuple[int, ...], SIZES] | None = Field(
        default=None,
        description=(
            "sizes of the dense layers; `None` is [64, 64], [128] with grids, [512] with frames"
        ),
    )
    fcnet_activation: Annotated[str, one_of("tanh", "relu", "elu", "silu", "linear")] | None = (
        Field(default=None, description="`None` [picks by the inputs](trainer.md#models)")
    )
    conv_filters: Annotated[tuple[tuple[Any, ...], ...], FILTERS] | None = Field(
        default=None,
        description=(
            '[channels, kernel size, stride] per layer, and `"same"` to pad it; `None` picks by'
            " size"
        ),
    )
    vf_share_layers: Flag | None = Field(
        default=None,
        description="one torso for policy and value; `None` shares it with convolutions",
    )
    use_lstm: Flag = Field(default=False, description="an LSTM after the dense layers")
    lstm_cell_size: Count = Field(default=64, description="its size")
    custom_model: Annotated[Any, MODULE_CLASS] | None = Field(
        default=None, description="your own `nn.Module` class, or its import path as `module:Class`"
    )
    custom_model_config: Arguments | None = Field(default=None, description="its keyword arguments")
    custom_encoder: Annotated[Any, MODULE_CLASS] | None = Field(
        default=None,
        description="[your own first layers](../guides/own-model.md#an-encoder), given likewise",
    )
    custom_encoder_config: Arguments | None = Field(
        default=None, description="its keyword arguments"
    )

    @property
    def has_own_code(self) -> bool:
        return self.custom_model is not None or self.custom_encoder is not None

    def changed_by(self, own: "ModelConfig") -> "ModelConfig":
        """Put one policy's settings on top. A custom model and the built-in one share none."""
        changes = {name: getattr(own, name) for name in own.model_fields_set}
        is_custom = self.custom_model is not None or own.custom_model is not None
        if is_custom and changes.keys() - {"custom_model_config"}:
            return own
        if "custom_encoder" in changes:
            changes.setdefault("custom_encoder_config", None)
        return self.model_copy(update=changes)


class EvaluationConfig(Validated):
    explore: Flag = Field(
        default=True, description="`False` takes the most likely action in each step"
    )
    env_config: Arguments | None = Field(
        default=None, description="takes the place of the same keys in the run's `env_config`"
    )


@dataclass(frozen=True)
class PolicyConfig:
    """The settings that one policy's learner reads. A dump stores them under these names."""

    algorithm: str
    precision: str
    num_epochs: int
    minibatch_size: int | None  # None if each update is on the whole batch.
    gamma: float
    lambda_: float
    vtrace: bool
    vtrace_clip_rho_threshold: float
    vtrace_clip_pg_rho_threshold: float
    standardize_advantages: bool
    vf_loss_coeff: float
    entropy_coeff: float
    entropy_coeff_schedule: Schedule | None
    scale_rewards: bool
    initial_log_std: float
    opt_type: str
    lr: float | None
    lr_schedule: Schedule | None
    decay: float
    momentum: float
    epsilon: float
    grad_clip: float | None
    grad_clip_by: str
    magnet_coeff: float = 0.0
    # Only APPO has these.
    clip_param: float = math.nan
    target_network_update_freq: int | None = None
    use_kl_loss: bool = False
    kl_coeff: float = math.nan
    kl_target: float = math.nan

    @property
    def has_minibatches(self) -> bool:
        return self.minibatch_size is not None


class Config(Validated):
    """IMPALA's settings. `defaults.py` has the defaults that depend on others, or on the spaces."""

    algorithm: ClassVar[str] = "IMPALA"

    env: Annotated[Any, ENV_OR_NONE] = Field(
        default=None,
        description=(
            "a gymnasium id, a `tune.register_env` name, or a callable that takes `env_config`"
        ),
    )
    env_config: Arguments | None = Field(
        default=None,
        description="for the callable; for an id, the keyword arguments of `gymnasium.make`",
    )
    env_wrappers: Annotated[tuple[Any, ...], WRAPPERS] | None = Field(
        default=None,
        description="wrappers for each environment, as import paths or callables, innermost first",
    )
    curriculum: Annotated[tuple[CurriculumStage, ...], STAGES] | None = Field(
        default=None,
        description="[stages](../guides/curriculum.md), each with `env_config` and `until`",
    )
    critic_only: Annotated[tuple[str, ...], KEYS] | None = Field(
        default=None,
        description=(
            'keys of the observation, or `"state"`, that [only the critic'
            " sees](../guides/own-model.md#what-only-the-critic-sees)"
        ),
    )
    max_sequence_length: Count = Field(
        default=64, description="the most entities in a `Sequence` of the observation"
    )
    model: ModelConfig = Field(default=ModelConfig(), description="see [Model](#model)")
    framework: Annotated[str, one_of("torch")] = Field(
        default="torch", description="checked only: there is no other"
    )
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = Field(
        default="auto",
        description=(
            'of the hidden layers: `"float32"`, `"bfloat16"`, or [the faster](trainer.md#precision)'
        ),
    )
    seed: CountOrZero | None = Field(
        default=None, description="seeds the weights, environments and actions"
    )
    policies: Annotated[Mapping[str, Mapping[str, Any]], POLICIES] | None = Field(
        default=None,
        description=(
            "their ids, or [each one's own"
            " settings](../guides/several-agents.md#settings-of-one-policy); `None` is those that"
            " `policy_mapping_fn` gives"
        ),
    )
    policy_mapping_fn: Annotated[Any, MAPPING] | None = Field(
        default=None,
        description="a function or a dict from each agent to its policy, or to a list to draw from",
    )
    map_each_episode: Flag = Field(
        default=False, description="ask that function anew for each episode"
    )
    policies_to_train: Annotated[tuple[str, ...], POLICY_IDS] | None = Field(
        default=None, description="`None` is all"
    )
    self_play: Flag = Field(
        default=False,
        description="[train against itself](../guides/self-play.md) and its earlier snapshots",
    )
    random_opening_moves: CountOrZero = Field(
        default=0,
        description="a game against itself begins with up to this many; board games get a default",
    )
    opponent: Annotated[Any, OPPONENT] | None = Field(
        default=None,
        description='plays the other agents: `"random"`, a function, or a frozen checkpoint',
    )
    num_workers: CountOrZero = Field(
        default=1,
        description=(
            "sampler actors, or 0 to sample in the trainer's process; the default one may be"
            " [split in two](trainer.md#samplers)"
        ),
    )
    num_envs_per_worker: Count = Field(default=32, description="environments per sampler")
    num_cpus_per_worker: Count = Field(
        default=1,
        description=(
            "CPUs of each sampler actor, and so its threads for PyTorch and the Atari emulator"
        ),
    )
    num_gpus_per_worker: Share = Field(
        default=0,
        description=(
            "each sampler's share of one GPU, on which it acts for all its environments at once"
        ),
    )
    num_cpus_for_main_process: Count = Field(
        default=1, description="the trial's own CPUs, and a lone tower's threads"
    )
    num_gpus: Annotated[float, GPUS] = Field(
        default=0,
        description="up to 1, the learner's share of one GPU; from 2, the number of towers",
    )
    fake_gpus: Flag = Field(
        default=False, description="the towers run on CPUs, one each", alias="_fake_gpus"
    )
    num_multi_gpu_tower_stacks: Count | None = Field(
        default=None,
        description="batches that a tower holds; `None` is one more than `minibatch_buffer_size`",
    )
    num_aggregation_workers: CountOrZero = Field(
        default=0, description="actors that join fragments into batches, one CPU each"
    )
    sampler_failures_tolerance: CountOrZero = Field(
        default=3,
        description="times in a row that a failed sampler is replaced",
        alias="num_consecutive_worker_failures_tolerance",
    )
    rollout_fragment_length: Count = Field(
        default=64, description="steps per environment in a fragment"
    )
    max_sample_requests_in_flight_per_worker: Count = Field(
        default=2, description="fragments that a sampler is asked for ahead"
    )
    broadcast_interval: Count = Field(
        default=1, description="updates between new weights for the samplers"
    )
    train_batch_size: Count = Field(
        default=512,
        description=(
            "steps per batch over all towers, rounded up to a multiple of the fragment length"
        ),
    )
    learner_queue_size: CountOrZero = Field(
        default=2, description="waiting batches at which sampling pauses"
    )
    learner_queue_timeout: Positive = Field(
        default=300,
        description="seconds without a fragment, or a tower's answer, after which `train()` raises",
    )
    num_epochs: Count = Field(default=1, description="passes over each batch")
    minibatch_size: Count | None = Field(
        default=None,
        description="the most shuffled steps per update; `None` is the whole batch",
    )
    minibatch_buffer_size: Count = Field(
        default=1, description="batches that are kept and trained on in turn, one epoch at a time"
    )
    replay_proportion: PositiveOrZero = Field(
        default=0, description="old fragments replayed per new one"
    )
    replay_buffer_num_slots: CountOrZero = Field(
        default=0, description="recent fragments kept for replay"
    )
    gamma: Share = Field(default=0.99, description="discount")
    lambda_: Share = Field(
        default=1.0,
        description="trace decay, of V-trace or GAE; APPO's default depends on the task, as above",
        alias="lambda",
    )
    vtrace: Flag = Field(default=True, description="`False` uses GAE")
    vtrace_clip_rho_threshold: Positive = Field(
        default=1.0, description="cap on the importance ratio in value targets"
    )
    vtrace_clip_pg_rho_threshold: Positive = Field(
        default=1.0, description="cap on the importance ratio in advantages"
    )
    standardize_advantages: Flag = Field(
        default=True,
        description="give each batch's advantages a mean of 0 and a standard deviation of 1",
    )
    vf_loss_coeff: PositiveOrZero = Field(default=0.5, description="weight of the value loss")
    entropy_coeff: PositiveOrZero | None = Field(
        default=None,
        description="weight of the entropy bonus; `None` is 0.01, or 0 with continuous actions",
    )
    entropy_coeff_schedule: Annotated[Schedule, SCHEDULE] | None = Field(
        default=None, description="replaces it: [[step, value], ...], linear in between"
    )
    magnet_coeff: PositiveOrZero = Field(
        default=0,
        description=(
            "weight of the KL from [a slow average of the"
            " policy](../guides/self-play.md#how-it-learns); `self_play` turns it on"
        ),
    )
    observation_filter: Annotated[
        str, one_of("auto", "NoFilter", "MeanStdFilter", "PixelFilter")
    ] = Field(
        default="auto",
        description=(
            '[what is standardized](trainer.md#observations); or `"NoFilter"`,'
            ' `"MeanStdFilter"`, `"PixelFilter"`'
        ),
    )
    scale_rewards: Flag = Field(
        default=True, description="divide rewards by the running deviation of the discounted return"
    )
    clip_rewards: Flag | None = Field(
        default=None, description="learn from the sign of each reward; `None` does so on Atari"
    )
    initial_log_std: Annotated[float, number(-20, 20)] = Field(
        default=-0.5,
        description="the built-in model's first log standard deviation of continuous actions",
    )
    opt_type: Annotated[str, one_of("adam", "rmsprop")] = Field(
        default="adam", description='or `"rmsprop"`'
    )
    lr: PositiveOrZero | None = Field(
        default=None, description="learning rate; `None` [adapts it](trainer.md#the-learning-rate)"
    )
    lr_schedule: Annotated[Schedule, SCHEDULE] | None = Field(
        default=None, description="replaces it: [[step, value], ...], linear in between"
    )
    decay: Share = Field(default=0.99, description="RMSprop's decay of its mean square")
    momentum: Share = Field(default=0.0, description="RMSprop's momentum")
    epsilon: Positive = Field(
        default=2e-4,
        description="RMSprop's epsilon: IMPALA's 0.1, for a loss that is a mean over 512 steps",
    )
    grad_clip: Positive | None = Field(default=40.0, description="`None` does not clip")
    grad_clip_by: Annotated[str, one_of("global_norm", "norm", "value")] = Field(
        default="global_norm", description='or `"norm"`, of each tensor, or `"value"`'
    )
    after_train_step: Annotated[Callable[[dict[str, Any]], object], CALLABLE] | None = Field(
        default=None, description='called after each update with `{policy: {"learner_stats": ...}}`'
    )
    min_sample_timesteps_per_iteration: CountOrZero | None = Field(
        default=None,
        description=(
            "the least steps per `train()`; `None` is 10,000 or three minutes, whichever"
            " comes first, or 0 if a time is given"
        ),
    )
    min_time_s_per_iteration: PositiveOrZero | None = Field(
        default=None, description="the least seconds per `train()`"
    )
    evaluation_interval: CountOrZero | None = Field(
        default=None, description="iterations between evaluations"
    )
    evaluation_duration: Count = Field(default=10, description="episodes per evaluation")
    evaluation_parallel_to_training: Flag | None = Field(
        default=None,
        description=(
            "play the weights from an iteration's start while it trains, in an actor; `None` does"
            " so on a GPU"
        ),
    )
    evaluation_sample_timeout_s: Positive = Field(
        default=120, description="seconds after which an evaluation cuts its episodes short"
    )
    evaluation_config: Annotated[EvaluationConfig, BeforeValidator(dict_if_none)] = Field(
        default=EvaluationConfig(), description="see [Evaluation](#evaluation)"
    )
    record_video: Flag = Field(
        default=False,
        description="film one episode for TensorBoard at step zero and at each evaluation",
    )
    keep_best_checkpoint: Flag = Field(
        default=False,
        description=(
            "under Tune, keep [the best"
            " checkpoint](../guides/trained-policy.md#the-best-checkpoint) too"
        ),
    )
    from_checkpoint: Annotated[Any, LOCATION] | None = Field(
        default=None,
        description=(
            "a checkpoint, trial or experiment [to go on"
            " from](../guides/trained-policy.md#train-on)"
        ),
    )
    initial_weights: Annotated[Any, WEIGHTS] | None = Field(
        default=None,
        description=(
            "another run, or a state dict, [to take the first weights"
            " from](../guides/own-model.md#start-from-other-weights)"
        ),
    )
    initial_policy: Annotated[str, TEXT] | None = Field(
        default=None, description="the policy of that run; `None` is its only one, or the same id"
    )

    @property
    def num_towers(self) -> int:
        return max(1, int(self.num_gpus))

    @property
    def has_real_gpus(self) -> bool:
        return self.num_gpus > 0 and not self.fake_gpus

    @property
    def evaluates_in_parallel(self) -> bool:
        wanted = self.evaluation_parallel_to_training
        is_wanted = self.has_real_gpus if wanted is None else wanted
        return bool(is_wanted and self.evaluation_interval and self.num_workers)

    @property
    def may_split_sampler(self) -> bool:
        """Whether the user has left the samplers open, and the learner awaits each batch."""
        is_left_open = self.model_fields_set.isdisjoint(_OF_SAMPLERS)
        return is_left_open and self.num_towers == 1 and self.learner_queue_size == 0

    @property
    def tower_stacks(self) -> int:
        return self.num_multi_gpu_tower_stacks or self.minibatch_buffer_size + 1

    @property
    def sequences_per_batch(self) -> int:
        return math.ceil(self.train_batch_size / self.rollout_fragment_length)

    @property
    def has_minibatches(self) -> bool:
        return (self.minibatch_size or math.inf) < self.train_batch_size

    @property
    def steps_per_iteration(self) -> int:
        if self.min_sample_timesteps_per_iteration is not None:
            return self.min_sample_timesteps_per_iteration
        return 10_000 if self.min_time_s_per_iteration is None else 0

    def of_policy(self, policy: str) -> "Config":
        """Return these settings with those on top that `policies` gives to one policy."""
        given = (self.policies or {}).get(policy)
        if not given:
            return self
        own = parse(type(self), given)
        changes = {name: getattr(own, name) for name in own.model_fields_set}
        changes["model"] = self.model.changed_by(own.model)
        for name in changes.keys() & SCHEDULES.keys():
            changes.setdefault(SCHEDULES[name], None)
        if "initial_weights" in changes:
            changes.setdefault("initial_policy", None)
        return self.model_copy(update=changes)

    def for_learner(self, *, is_continuous: bool) -> PolicyConfig:
        """Return what a learner reads, with the defaults that its action space decides."""
        names = [each.name for each in dataclasses.fields(PolicyConfig)]
        values = {name: getattr(self, name) for name in names if hasattr(self, name)}
        if self.entropy_coeff is None:  # A bonus would let a Gaussian's deviation grow without end.
            values["entropy_coeff"] = 0.0 if is_continuous else _DISCRETE_ENTROPY_COEFF
        if not self.has_minibatches:
            values["minibatch_size"] = None
        return PolicyConfig(**values)


class APPOConfig(Config):
    """APPO's settings."""

    algorithm: ClassVar[str] = "APPO"

    clip_param: Positive = Field(
        default=0.2, description="the surrogate's ratio is clipped to 1 ± this"
    )
    target_network_update_freq: Count | None = Field(
        default=None,
        description="updates between refreshes of the target network; `None` is once per batch",
    )
    use_kl_loss: Flag = Field(default=False, description="penalize the KL from the target network")
    kl_coeff: Positive = Field(default=1.0, description="that penalty's first weight")
    kl_target: Positive = Field(default=0.01, description="the KL towards which the weight adapts")


def key_of(kind: type[BaseModel], name: str) -> str:
    """Return the name under which users give a field. Python cannot spell some of those."""
    return kind.model_fields[name].alias or name


def default_of(kind: type[BaseModel], name: str) -> Any:
    return kind.model_fields[name].default


def parse_valid(
    kind: type[M], given: Mapping[Any, Any], written_as: Mapping[str, str] | None = None
) -> tuple[M, list[ConfigError]]:
    """Return the settings that are valid, and an error for each of the others."""
    try:
        return kind.model_validate(given), []
    except ValidationError as error:
        problems = problems_in(error, kind, written_as)
    refused = {problem.path[0] for problem in problems}
    valid = {key: value for key, value in given.items() if str(key) not in refused}
    return kind.model_validate(valid), [ConfigError(each.text, each.path) for each in problems]


def parse(kind: type[M], given: Mapping[Any, Any]) -> M:
    settings, errors = parse_valid(kind, given)
    if errors:
        raise ConfigError.of_all(errors)
    return settings


def scheduled(points: Schedule | None, constant: float, step: int) -> float:
    """Return a schedule's value at `step`, or `constant` if there is no schedule."""
    if points is None:
        return constant
    steps, values = zip(*points, strict=True)
    return float(np.interp(step, steps, values))

"""Converts the values of an RLlib config that mean something else here, or that only RLlib has.

Where both have a setting, a config that is known to be RLlib's gets RLlib's meaning. Any other
keeps ours, with a caution where its value would make more sense in RLlib.
"""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from rl_metrics_plugin.trainer.config import ConfigError

FROM_RLLIB = "from_rllib"
_RLLIBS_BATCH_SIZE = 500

# The defaults of RLlib's circular buffer.
BUFFER_BATCHES = 8
BUFFER_USES = 2
TARGET_PERIOD = "target_network_update_freq"
LOOKS_LIKE_STEPS = 200  # No target network is meant to stay the same for this many updates.
_OLD_STACK_ONLY = (
    "num_gpus _fake_gpus num_multi_gpu_tower_stacks minibatch_buffer_size replay_proportion"
    " replay_buffer_num_slots learner_queue_size learner_queue_timeout opt_type decay momentum"
    " epsilon observation_filter"
)
_SET_IN_VAIN = {"num_gpus": 0, "observation_filter": "NoFilter", "opt_type": "adam"}
_NEW_STACK_ONLY = (
    "num_learners num_gpus_per_learner train_batch_size_per_learner target_network_update_freq"
    " num_aggregator_actors_per_learner circular_buffer_num_batches"
    " circular_buffer_iterations_per_batch"
)
# The settings that only these functions read.
CONVERTED = (
    f"{_NEW_STACK_ONLY} target_update_frequency multiagent model_config model.dim model.framestack"
    " model.max_seq_len model.post_fcnet_hiddens use_circular_buffer"
)

_FILTERS = "model.conv_filters"
_HIDDENS = "model.fcnet_hiddens"
_ATARI_SIDE = 84
# RLlib's default convolutions, by the side of a frame.
_RLLIBS_FILTERS = {
    84: [[16, 8, 4], [32, 4, 2], [256, 11, 1]],
    64: [[16, 4, 2], [32, 4, 2], [64, 4, 2], [128, 4, 2]],
    42: [[16, 4, 2], [32, 4, 2], [256, 11, 1]],
}
_IF_FROM_RLLIB = f"If this config was written for RLlib, add {FROM_RLLIB}: true."


class TranslatedConfig:
    """Holds the settings under flat keys such as `model.dim`, and a record of what has changed."""

    def __init__(self, given: Mapping[Any, Any], *, is_appo: bool = True) -> None:
        self.values = dict(given)
        self.is_appo = is_appo
        self.said_from_rllib = self.values.pop(FROM_RLLIB, None)
        # Only a config that says so is known to be of one API stack.
        self.is_new_stack = self.values.get("enable_rl_module_and_learner")
        # `to_dict()` of a config object, or a `params.json`, lists every setting of RLlib's.
        self.is_complete = {"sample_collector", "tf_session_args"} <= self.values.keys()
        self.has_model_config = False  # Whether the model is described as on the new API stack.
        self.updates_per_buffer: int | None = None  # Set if the config has a circular buffer.
        self.origins: dict[str, str] = {}  # For each translated key, the one that the user wrote.
        self.spellings: dict[str, str] = {}  # The same, where the value is still theirs.
        self.translated: list[str] = []
        self.ignored: list[str] = []
        self.cautions: list[str] = []
        self.problems: list[ConfigError] = []

    @property
    def is_from_rllib(self) -> bool:
        """Whether the config says that it is RLlib's, or has a setting that only RLlib has."""
        if self.said_from_rllib is not None:
            return bool(self.said_from_rllib)
        return bool(self.translated or self.ignored)

    @property
    def is_atari(self) -> bool:
        """Whether the environment is an Atari game that this trainer preprocesses."""
        env = self.values.get("env")
        is_game = isinstance(env, str) and ("ALE/" in env or "NoFrameskip" in env)
        return is_game and not self.values.get("env_wrappers")

    @property
    def epochs_key(self) -> str:
        return "num_sgd_iter" if "num_sgd_iter" in self.values else "num_epochs"

    @property
    def batch_size(self) -> Any:
        return self.count("train_batch_size", _RLLIBS_BATCH_SIZE) or _RLLIBS_BATCH_SIZE

    @property
    def steps_per_update(self) -> Any:
        return min(self.count("minibatch_size", 0) or self.batch_size, self.batch_size)

    @property
    def updates_per_batch(self) -> Any:
        """Count them as RLlib would, with its defaults for what the config leaves out."""
        return self.count(self.epochs_key, 1) * (self.batch_size // self.steps_per_update)

    def count(self, key: str, default: float) -> Any:
        """Return a setting for use in a formula. A value that is no number is refused elsewhere."""
        value = self.values.get(key)
        return value if isinstance(value, Real) else default

    def take_number(self, key: str) -> Any:
        """Remove a numeric setting that only RLlib has, and return it, or None if it is unset."""
        value = self.values.pop(key, None)
        if value is None or (isinstance(value, Real) and 0 <= float(value) < 1e15):
            return value
        self.refuse(key, f"{key} must be a number of 0 or more, not {value!r}.")
        return None

    def put(self, key: str, value: Any, *, origin: str) -> None:
        self.values[key] = value
        self.origins[key] = origin = self.origins.get(origin, origin)
        shown = f": {value!r}" if len(repr(value)) < 60 else ""
        is_same_key = origin == key and shown
        self.translated.append(
            f"{key} becomes {value!r}" if is_same_key else f"{origin} becomes {key}{shown}"
        )

    def ignore(self, *keys: str) -> None:
        for key in keys:
            if key in self.values:
                del self.values[key]
                self.ignored.append(self.origins.get(key, key))

    def refuse(self, key: str, message: str) -> None:
        self.values.pop(key, None)
        self.problems.append(ConfigError(message, self.path_of(key)))

    def add_record_of(self, other: "TranslatedConfig") -> None:
        """Add what has changed in another config, as in another trial of one sweep."""
        self.is_complete |= other.is_complete
        for name in ("translated", "ignored", "cautions"):
            setattr(self, name, list(dict.fromkeys(getattr(self, name) + getattr(other, name))))

    def path_of(self, key: str) -> tuple[str, ...]:
        return tuple(self.origins.get(key, key).split("."))


RLLIBS_HIDDENS = [256, 256]


def one_stack(translation: TranslatedConfig) -> None:
    """Leave out of a complete config the settings that its API stack does not read."""
    if translation.is_complete:
        is_new = translation.is_new_stack
        for key, unset in _SET_IN_VAIN.items() if is_new else ():
            if translation.values.get(key) not in (None, unset):
                translation.cautions.append(f"{key} is left out, as on RLlib's new API stack.")
        translation.ignore(*(_OLD_STACK_ONLY if is_new else _NEW_STACK_ONLY).split())


def automatic_values(translation: TranslatedConfig) -> None:
    for key in ("rollout_fragment_length", "minibatch_size", "evaluation_duration"):
        value = translation.values.get(key)
        if isinstance(value, str) and value == "auto":
            translation.ignore(key)
    for key in ("num_cpus_per_env_runner", "num_cpus_per_worker"):
        if 0 <= translation.count(key, 1) < 1:  # A sampler here always takes a whole CPU.
            translation.put(key, 1, origin=key)


def synonyms(translation: TranslatedConfig) -> None:
    for key, theirs, ours in (
        ("observation_filter", "ConcurrentMeanStdFilter", "MeanStdFilter"),
        ("model.fcnet_activation", "swish", "silu"),
    ):
        if translation.values.get(key) == theirs:
            translation.put(key, ours, origin=key)


def schedules(translation: TranslatedConfig) -> None:
    for key in ("lr", "entropy_coeff"):
        is_schedule = isinstance(translation.values.get(key), list | tuple)
        if is_schedule and translation.values.get(f"{key}_schedule") is None:
            translation.put(f"{key}_schedule", translation.values.pop(key), origin=key)


def learners(translation: TranslatedConfig) -> None:
    """RLlib's learners are our towers."""
    stated = [key for key in ("num_learners", "num_gpus_per_learner") if key in translation.values]
    count = max(translation.take_number("num_learners") or 0, 1)
    gpus = translation.take_number("num_gpus_per_learner") or 0
    if count > 1 or gpus:
        translation.put("num_gpus", count if count > 1 else gpus, origin=stated[0])
        if not gpus:
            translation.put("_fake_gpus", True, origin=stated[0])
        elif count > 1 and gpus != 1:
            translation.cautions.append("Each of several learners takes one whole GPU here.")
    else:
        translation.translated += [f"{key} asks for one learner on the CPU" for key in stated[:1]]
    for theirs, ours in (
        ("train_batch_size_per_learner", "train_batch_size"),
        ("num_aggregator_actors_per_learner", "num_aggregation_workers"),
    ):
        each = translation.take_number(theirs)
        if each is not None:
            translation.put(ours, each * count, origin=theirs)
    if stated and count > 1 and (each := translation.count("minibatch_size", 0)):
        translation.put("minibatch_size", each * count, origin="minibatch_size")


def epochs(translation: TranslatedConfig) -> None:
    values = translation.values
    if "num_sgd_iter" in values and values.get("num_epochs") not in (None, values["num_sgd_iter"]):
        del values["num_epochs"]
        translation.cautions.append("num_epochs is not read. As in RLlib, num_sgd_iter wins.")


def circular_buffer(translation: TranslatedConfig) -> None:
    """Convert APPO's circular buffer. The period of its target network counts in that buffer."""
    reuses = "circular_buffer_iterations_per_batch"
    is_used = translation.values.get("use_circular_buffer", True)
    translation.ignore("use_circular_buffer")
    batches = translation.take_number("circular_buffer_num_batches")
    uses = translation.take_number(reuses)
    per_batch = translation.updates_per_batch
    if batches or uses:
        translation.updates_per_buffer = (
            (batches or BUFFER_BATCHES) * (uses or BUFFER_USES) * per_batch
        )
    if not is_used:
        translation.put(
            translation.epochs_key,
            translation.count(translation.epochs_key, 1),
            origin="use_circular_buffer",
        )
    if uses and is_used:
        translation.put(
            translation.epochs_key,
            uses * translation.count(translation.epochs_key, 1),
            origin=reuses,
        )
    if batches and is_used:
        translation.put("minibatch_buffer_size", batches, origin="circular_buffer_num_batches")


def target_period(translation: TranslatedConfig) -> None:
    """Convert the period of APPO's target network, wherever it is plainly in RLlib's unit."""
    period = translation.count(TARGET_PERIOD, 0)
    if older := translation.take_number("target_update_frequency"):
        per_buffer = translation.updates_per_batch * translation.count("minibatch_buffer_size", 1)
        updates = max(round(older * per_buffer), 1)
        translation.put(TARGET_PERIOD, updates, origin="target_update_frequency")
    elif 0 < period < LOOKS_LIKE_STEPS and (translation.updates_per_buffer or period % 1):
        put_period_in_updates(translation)


def put_period_in_updates(translation: TranslatedConfig) -> None:
    """RLlib counts the period in passes over its circular buffer."""
    per_buffer = (
        translation.updates_per_buffer
        or BUFFER_BATCHES * BUFFER_USES * translation.updates_per_batch
    )
    updates = max(round(translation.values[TARGET_PERIOD] * per_buffer), 1)
    translation.put(TARGET_PERIOD, updates, origin=TARGET_PERIOD)


def policies(translation: TranslatedConfig) -> None:
    """Reduce RLlib's policy specs to their ids, if they say nothing else."""
    if "DEFAULT_" in str(translation.values.get("policy_mapping_fn")) and translation.is_complete:
        translation.ignore("policy_mapping_fn")
    specs = translation.values.get("policies")
    if isinstance(specs, Mapping) and not specs:
        translation.ignore("policies")
    elif isinstance(specs, Mapping) and any(specs.values()) and all(map(_is_plain, specs.values())):
        translation.values["policies"] = list(specs)
        translation.translated += (
            ["policies are reduced to their ids"] if not translation.is_complete else []
        )


def _is_plain(spec: Any) -> bool:
    """A spec is a `PolicySpec`, or (class, observation space, action space, config)."""
    if isinstance(spec, Mapping):  # These are our own settings of a policy.
        return not spec
    if isinstance(spec, list | tuple) and len(spec) == 4:
        return not (spec[0] or spec[3])
    return not spec or not (getattr(spec, "policy_class", True) or spec.config)


def atari(translation: TranslatedConfig) -> None:
    """RLlib preprocesses Atari frames by the model's settings, and we by `env_config`."""
    env_config = translation.values.get("env_config") or {}
    if not (translation.is_atari and isinstance(env_config, Mapping)):
        translation.ignore("model.dim", "model.framestack")
        return
    if side := translation.take_number("model.dim"):
        env_config = {"img_height": side, "img_width": side, **env_config}
        translation.translated.append(f"model.dim becomes frames of {side} by {side} pixels")
    if not translation.values.pop("model.framestack", True):
        env_config = {"stack_num": 1, **env_config}
        translation.translated.append("model.framestack becomes a stack of 1 frame")
    if env_config:
        translation.values["env_config"] = env_config


def layers(translation: TranslatedConfig) -> None:
    values = translation.values
    key = "model.conv_filters"
    has_convolutions = translation.is_atari or values.get(key)
    if (
        has_convolutions and translation.is_complete
    ):  # RLlib's convolutional models do not read these.
        translation.ignore("model.fcnet_hiddens", "model.fcnet_activation")
    after = values.pop("model.post_fcnet_hiddens", None)
    if after and isinstance(after, list | tuple):
        before = [] if has_convolutions else values.get("model.fcnet_hiddens") or RLLIBS_HIDDENS
        if isinstance(before, list | tuple):
            translation.put(
                "model.fcnet_hiddens", [*before, *after], origin="model.post_fcnet_hiddens"
            )
    if values.get("model.use_lstm") and "model.max_seq_len" in values:
        translation.cautions.append(
            "model.max_seq_len is not read. Gradients flow back over rollout_fragment_length steps."
        )
    translation.ignore("model.max_seq_len")

    filters = values.get(key)
    if not (
        isinstance(filters, list | tuple) and all(isinstance(f, list | tuple) for f in filters)
    ):
        return
    if any(isinstance(size, list | tuple) for layer in filters for size in layer):
        values[key] = [list(map(_side, layer)) for layer in filters]  # Only RLlib writes pairs.
        pad_filters(translation)
        values.setdefault("model.fcnet_hiddens", [])  # RLlib has no dense layer after them.


def pad_filters(translation: TranslatedConfig) -> None:
    """RLlib's new API stack pads each layer that does not say. The old one spares the last."""
    key = "model.conv_filters"
    filters = translation.values[key]
    pads_last = translation.has_model_config and translation.said_from_rllib is not False
    paddings = ["same"] * (len(filters) - 1) + ["same" if pads_last else "valid"]
    translation.values[key] = [
        [*layer, padding][:4] for layer, padding in zip(filters, paddings, strict=False)
    ]
    translation.translated.append(f"{key} are padded" + ("" if pads_last else ", but for the last"))


def _side(size: Any) -> Any:
    is_square = isinstance(size, list | tuple) and len(size) == 2 and size[0] == size[1]
    return size[0] if is_square else size


CONVERSIONS = (
    automatic_values,
    synonyms,
    schedules,
    learners,
    epochs,
    policies,
    atari,
    circular_buffer,
    target_period,
    layers,
)


def frame_skip(translation: TranslatedConfig) -> None:
    """RLlib skips 4 frames itself, and so its configs turn the emulator's skipping off."""
    if _plays_every_frame(translation):
        translation.values["env_config"] = {**translation.values["env_config"], "frameskip": 4}
        translation.translated.append(
            "frameskip: 1 becomes 4, the frames that RLlib plays in a step"
        )


def _plays_every_frame(translation: TranslatedConfig) -> bool:
    env_config = translation.values.get("env_config")
    return (
        translation.is_atari
        and isinstance(env_config, Mapping)
        and env_config.get("frameskip") == 1
    )


def period_in_rllibs_unit(translation: TranslatedConfig) -> None:
    period = translation.count(TARGET_PERIOD, 0)
    if TARGET_PERIOD in translation.origins or not 0 < period < math.inf:
        return
    if (
        translation.is_new_stack is False
    ):  # The old API stack refreshes the target after each batch.
        translation.ignore(TARGET_PERIOD)
    elif period >= LOOKS_LIKE_STEPS:  # Some releases counted it in steps.
        updates = max(round(period / translation.steps_per_update), 1)
        translation.put(TARGET_PERIOD, updates, origin=TARGET_PERIOD)
    else:
        put_period_in_updates(translation)
        if translation.epochs_key not in translation.values:  # The period counts in RLlib's passes.
            translation.put(translation.epochs_key, BUFFER_USES, origin=TARGET_PERIOD)


def trace_decay(translation: TranslatedConfig) -> None:
    """RLlib reads lambda only for GAE. Its V-trace has no trace decay."""
    for key in ("lambda", "lambda_"):
        if translation.values.get("vtrace", True) and translation.count(key, 1) != 1:
            translation.put(key, 1.0, origin=key)


def whole_batches(translation: TranslatedConfig) -> None:
    """Unless it is given a minibatch size, RLlib makes one update in each pass over a batch."""
    if (
        translation.epochs_key in translation.values
        and "sgd_minibatch_size" not in translation.values
    ):
        translation.values.setdefault("minibatch_size", None)


def summed_loss(translation: TranslatedConfig) -> None:
    """IMPALA's loss is a sum on the old API stack, so its gradients are a batch size larger."""
    is_rmsprop = translation.values.get("opt_type") == "rmsprop"  # Only that stack has it.
    if translation.is_appo or not (is_rmsprop or translation.is_new_stack is False):
        return
    for key in ("grad_clip", "epsilon") if is_rmsprop else ("grad_clip",):
        if value := translation.count(key, 0):
            translation.put(key, value / translation.batch_size, origin=key)


def default_network(translation: TranslatedConfig) -> None:
    """A complete config holds RLlib's defaults, although it leaves out those of the network."""
    values = translation.values
    if not translation.is_complete or values.get("model.custom_model"):
        return
    if translation.is_atari and not values.get(_FILTERS):
        side = (values.get("env_config") or {}).get("img_height", _ATARI_SIDE)
        values[_FILTERS] = _RLLIBS_FILTERS.get(side)
    if not values.get(_FILTERS):
        values.setdefault(_HIDDENS, RLLIBS_HIDDENS)
        values.setdefault("model.fcnet_activation", "tanh")
    values.setdefault("model.vf_share_layers", not translation.is_appo)
    if values.get("model.use_lstm"):
        values.setdefault("model.lstm_cell_size", 256)


def convolutions(translation: TranslatedConfig) -> None:
    """RLlib pads its convolutions, and puts no `fcnet_hiddens` after them."""
    filters = translation.values.get(_FILTERS)
    if not filters or not _is_list_of_layers(filters):
        return
    if any(len(layer) == 3 for layer in filters):
        pad_filters(translation)
    if _HIDDENS not in translation.origins or translation.origins[_HIDDENS].endswith(
        ".fcnet_hiddens"
    ):
        if translation.values.get(_HIDDENS):
            translation.ignore(_HIDDENS, "model.fcnet_activation")
        translation.values[_HIDDENS] = []


def _is_list_of_layers(filters: Any) -> bool:
    return isinstance(filters, list | tuple) and all(isinstance(f, list | tuple) for f in filters)


def tower_stacks(translation: TranslatedConfig) -> None:
    key = "num_multi_gpu_tower_stacks"
    if translation.count(key, math.inf) < translation.count("minibatch_buffer_size", 1):
        translation.ignore(key)  # RLlib raises it too, to hold the buffer.


def _add_cautions(translation: TranslatedConfig) -> None:
    if translation.said_from_rllib is not None:
        return
    if _plays_every_frame(translation):
        translation.cautions.append(
            "env_config has frameskip: 1, so each step plays 1 frame. RLlib would have played 4,"
            f" since it skips frames itself. {_IF_FROM_RLLIB}"
        )
    if LOOKS_LIKE_STEPS <= (period := translation.count(TARGET_PERIOD, 0)) < math.inf:
        translation.cautions.append(
            f"{TARGET_PERIOD} is {period:g}, which looks like a number of steps. Here it counts"
            f" updates. {_IF_FROM_RLLIB}"
        )


_MEANINGS = (
    frame_skip,
    period_in_rllibs_unit,
    trace_decay,
    whole_batches,
    summed_loss,
    default_network,
    convolutions,
    tower_stacks,
)


def convert_meanings(translation: TranslatedConfig) -> None:
    if translation.is_from_rllib:
        for conversion in _MEANINGS:
            conversion(translation)
    else:
        _add_cautions(translation)

"""Converts the settings and the values that only RLlib has. `meanings.py` has the shared ones."""

from collections.abc import Mapping
from typing import Any

from .draft import Draft

RLLIBS_HIDDENS = [256, 256]
BUFFER_BATCHES, BUFFER_USES = 8, 2  # The defaults of RLlib's circular buffer.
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


def one_stack(draft: Draft) -> None:
    """Leave out of a complete config the settings that its API stack does not read."""
    if draft.is_complete:
        is_new = draft.is_new_stack
        for key, unset in _SET_IN_VAIN.items() if is_new else ():
            if draft.values.get(key) not in (None, unset):
                draft.cautions.append(f"{key} is left out, as on RLlib's new API stack.")
        draft.ignore(*(_OLD_STACK_ONLY if is_new else _NEW_STACK_ONLY).split())


def automatic_values(draft: Draft) -> None:
    for key in ("rollout_fragment_length", "minibatch_size", "evaluation_duration"):
        if isinstance(value := draft.values.get(key), str) and value == "auto":
            draft.ignore(key)
    for key in ("num_cpus_per_env_runner", "num_cpus_per_worker"):
        if 0 <= draft.count(key, 1) < 1:  # A sampler here always takes a whole CPU.
            draft.put(key, 1, origin=key)


def synonyms(draft: Draft) -> None:
    for key, theirs, ours in (
        ("observation_filter", "ConcurrentMeanStdFilter", "MeanStdFilter"),
        ("model.fcnet_activation", "swish", "silu"),
    ):
        if draft.values.get(key) == theirs:
            draft.put(key, ours, origin=key)


def schedules(draft: Draft) -> None:
    for key in ("lr", "entropy_coeff"):
        is_schedule = isinstance(draft.values.get(key), list | tuple)
        if is_schedule and draft.values.get(f"{key}_schedule") is None:
            draft.put(f"{key}_schedule", draft.values.pop(key), origin=key)


def learners(draft: Draft) -> None:
    """RLlib's learners are our towers."""
    stated = [key for key in ("num_learners", "num_gpus_per_learner") if key in draft.values]
    count = max(draft.take_number("num_learners") or 0, 1)
    gpus = draft.take_number("num_gpus_per_learner") or 0
    if count > 1 or gpus:
        draft.put("num_gpus", count if count > 1 else gpus, origin=stated[0])
        if not gpus:
            draft.put("_fake_gpus", True, origin=stated[0])
        elif count > 1 and gpus != 1:
            draft.cautions.append("Each of several learners takes one whole GPU here.")
    else:
        draft.translated += [f"{key} asks for one learner on the CPU" for key in stated[:1]]
    for theirs, ours in (
        ("train_batch_size_per_learner", "train_batch_size"),
        ("num_aggregator_actors_per_learner", "num_aggregation_workers"),
    ):
        if (each := draft.take_number(theirs)) is not None:
            draft.put(ours, each * count, origin=theirs)
    if stated and count > 1 and (each := draft.count("minibatch_size", 0)):
        draft.put("minibatch_size", each * count, origin="minibatch_size")


def epochs(draft: Draft) -> None:
    values = draft.values
    if values.get("num_sgd_iter", 0) != values.get("num_epochs", 0) and "num_sgd_iter" in values:
        draft.ignore("num_epochs")  # In RLlib, too, the older name wins.


def circular_buffer(draft: Draft) -> None:
    """Convert APPO's circular buffer. The period of its target network counts in that buffer."""
    reuses = "circular_buffer_iterations_per_batch"
    is_used = draft.values.get("use_circular_buffer", True)
    draft.ignore("use_circular_buffer")
    batches, uses = draft.take_number("circular_buffer_num_batches"), draft.take_number(reuses)
    per_batch = draft.updates_per_batch
    if batches or uses:
        draft.updates_per_buffer = (batches or BUFFER_BATCHES) * (uses or BUFFER_USES) * per_batch
    if not is_used:
        draft.put(draft.epochs_key, draft.count(draft.epochs_key, 1), origin="use_circular_buffer")
    if uses and is_used:
        draft.put(draft.epochs_key, uses * draft.count(draft.epochs_key, 1), origin=reuses)
    if batches and is_used:
        draft.put("minibatch_buffer_size", batches, origin="circular_buffer_num_batches")


def target_period(draft: Draft) -> None:
    """Convert the period of APPO's target network, wherever it is plainly in RLlib's unit."""
    period = draft.count(TARGET_PERIOD, 0)
    if older := draft.take_number("target_update_frequency"):
        per_buffer = draft.updates_per_batch * draft.count("minibatch_buffer_size", 1)
        updates = max(round(older * per_buffer), 1)
        draft.put(TARGET_PERIOD, updates, origin="target_update_frequency")
    elif 0 < period < LOOKS_LIKE_STEPS and (draft.updates_per_buffer or period % 1):
        put_period_in_updates(draft)


def put_period_in_updates(draft: Draft) -> None:
    """RLlib counts the period in passes over its circular buffer."""
    per_buffer = draft.updates_per_buffer or BUFFER_BATCHES * BUFFER_USES * draft.updates_per_batch
    updates = max(round(draft.values[TARGET_PERIOD] * per_buffer), 1)
    draft.put(TARGET_PERIOD, updates, origin=TARGET_PERIOD)


def policies(draft: Draft) -> None:
    """Reduce RLlib's policy specs to their ids, if they say nothing else."""
    if "DEFAULT_" in str(draft.values.get("policy_mapping_fn")) and draft.is_complete:
        draft.ignore("policy_mapping_fn")
    specs = draft.values.get("policies")
    if isinstance(specs, Mapping) and not specs:
        draft.ignore("policies")
    elif isinstance(specs, Mapping) and any(specs.values()) and all(map(_is_plain, specs.values())):
        draft.values["policies"] = list(specs)
        draft.translated += ["policies are reduced to their ids"] * (not draft.is_complete)


def _is_plain(spec: Any) -> bool:
    """A spec is a `PolicySpec`, or (class, observation space, action space, config)."""
    if isinstance(spec, list | tuple) and len(spec) == 4:
        return not (spec[0] or spec[3])
    return not spec or not (getattr(spec, "policy_class", True) or spec.config)


def atari(draft: Draft) -> None:
    """RLlib preprocesses Atari frames by the model's settings, and we by `env_config`."""
    env_config = draft.values.get("env_config") or {}
    if not (draft.is_atari and isinstance(env_config, Mapping)):
        draft.ignore("model.dim", "model.framestack")
        return
    if side := draft.take_number("model.dim"):
        env_config = {"img_height": side, "img_width": side, **env_config}
        draft.translated.append(f"model.dim becomes frames of {side} by {side} pixels")
    if not draft.values.pop("model.framestack", True):
        env_config = {"stack_num": 1, **env_config}
        draft.translated.append("model.framestack becomes a stack of 1 frame")
    if env_config:
        draft.values["env_config"] = env_config


def layers(draft: Draft) -> None:
    values, key = draft.values, "model.conv_filters"
    has_convolutions = draft.is_atari or values.get(key)
    if has_convolutions and draft.is_complete:  # RLlib's convolutional models do not read these.
        draft.ignore("model.fcnet_hiddens", "model.fcnet_activation")
    if (after := values.pop("model.post_fcnet_hiddens", None)) and isinstance(after, list | tuple):
        before = [] if has_convolutions else values.get("model.fcnet_hiddens") or RLLIBS_HIDDENS
        if isinstance(before, list | tuple):
            draft.put("model.fcnet_hiddens", [*before, *after], origin="model.post_fcnet_hiddens")
    if values.get("model.use_lstm") and "model.max_seq_len" in values:
        draft.cautions.append(
            "model.max_seq_len is not read. Gradients flow back over rollout_fragment_length steps."
        )
    draft.ignore("model.max_seq_len")

    filters = values.get(key)
    if not (
        isinstance(filters, list | tuple) and all(isinstance(f, list | tuple) for f in filters)
    ):
        return
    if any(isinstance(size, list | tuple) for layer in filters for size in layer):
        values[key] = [list(map(_side, layer)) for layer in filters]  # Only RLlib writes pairs.
        pad_filters(draft)
        values.setdefault("model.fcnet_hiddens", [])  # RLlib has no dense layer after them.


def pad_filters(draft: Draft) -> None:
    """RLlib's new API stack pads each layer that does not say. The old one spares the last."""
    key = "model.conv_filters"
    filters = draft.values[key]
    pads_last = draft.has_model_config and draft.said_from_rllib is not False
    paddings = ["same"] * (len(filters) - 1) + ["same" if pads_last else "valid"]
    draft.values[key] = [
        [*layer, padding][:4] for layer, padding in zip(filters, paddings, strict=False)
    ]
    draft.translated.append(f"{key} are padded" + ("" if pads_last else ", but for the last"))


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

"""Converts the settings that RLlib and this trainer both have, but read differently.

A config that is known to be RLlib's gets RLlib's meaning. Any other keeps ours, with a caution
where its value would make more sense in RLlib.
"""

import math
from collections.abc import Mapping
from typing import Any

from .conversions import (
    BUFFER_USES,
    LOOKS_LIKE_STEPS,
    RLLIBS_HIDDENS,
    TARGET_PERIOD,
    pad_filters,
    put_period_in_updates,
)
from .draft import FROM_RLLIB, Draft

_FILTERS, _HIDDENS = "model.conv_filters", "model.fcnet_hiddens"
_ATARI_SIDE = 84
# RLlib's default convolutions, by the side of a frame.
_RLLIBS_FILTERS = {
    84: [[16, 8, 4], [32, 4, 2], [256, 11, 1]],
    64: [[16, 4, 2], [32, 4, 2], [64, 4, 2], [128, 4, 2]],
    42: [[16, 4, 2], [32, 4, 2], [256, 11, 1]],
}
_IF_FROM_RLLIB = f"If this config was written for RLlib, add {FROM_RLLIB}: true."


def frame_skip(draft: Draft) -> None:
    """RLlib skips 4 frames itself, and so its configs turn the emulator's skipping off."""
    if _plays_every_frame(draft):
        draft.values["env_config"] = {**draft.values["env_config"], "frameskip": 4}
        draft.translated.append("frameskip: 1 becomes 4, the frames that RLlib plays in a step")


def _plays_every_frame(draft: Draft) -> bool:
    env_config = draft.values.get("env_config")
    return draft.is_atari and isinstance(env_config, Mapping) and env_config.get("frameskip") == 1


def target_period(draft: Draft) -> None:
    period = draft.count(TARGET_PERIOD, 0)
    if TARGET_PERIOD in draft.origins or not 0 < period < math.inf:
        return
    if draft.is_new_stack is False:  # The old API stack refreshes the target after each batch.
        draft.ignore(TARGET_PERIOD)
    elif period >= LOOKS_LIKE_STEPS:  # Some releases counted it in steps.
        updates = max(round(period / draft.steps_per_update), 1)
        draft.put(TARGET_PERIOD, updates, origin=TARGET_PERIOD)
    else:
        put_period_in_updates(draft)
        if draft.epochs_key not in draft.values:  # The period counts in RLlib's passes.
            draft.put(draft.epochs_key, BUFFER_USES, origin=TARGET_PERIOD)


def trace_decay(draft: Draft) -> None:
    """RLlib reads lambda only for GAE. Its V-trace has no trace decay."""
    for key in ("lambda", "lambda_"):
        if draft.values.get("vtrace", True) and draft.count(key, 1) != 1:
            draft.put(key, 1.0, origin=key)


def whole_batches(draft: Draft) -> None:
    """Unless it is given a minibatch size, RLlib makes one update in each pass over a batch."""
    if draft.epochs_key in draft.values and "sgd_minibatch_size" not in draft.values:
        draft.values.setdefault("minibatch_size", None)


def summed_loss(draft: Draft) -> None:
    """IMPALA's loss is a sum on the old API stack, so its gradients are a batch size larger."""
    is_rmsprop = draft.values.get("opt_type") == "rmsprop"  # Only that stack has it.
    if draft.is_appo or not (is_rmsprop or draft.is_new_stack is False):
        return
    for key in ("grad_clip", "epsilon") if is_rmsprop else ("grad_clip",):
        if value := draft.count(key, 0):
            draft.put(key, value / draft.batch_size, origin=key)


def default_network(draft: Draft) -> None:
    """A complete config holds RLlib's defaults, although it leaves out those of the network."""
    values = draft.values
    if not draft.is_complete or values.get("model.custom_model"):
        return
    if draft.is_atari and not values.get(_FILTERS):
        side = (values.get("env_config") or {}).get("img_height", _ATARI_SIDE)
        values[_FILTERS] = _RLLIBS_FILTERS.get(side)
    if not values.get(_FILTERS):
        values.setdefault(_HIDDENS, RLLIBS_HIDDENS)
        values.setdefault("model.fcnet_activation", "tanh")
    values.setdefault("model.vf_share_layers", not draft.is_appo)
    if values.get("model.use_lstm"):
        values.setdefault("model.lstm_cell_size", 256)


def convolutions(draft: Draft) -> None:
    """RLlib pads its convolutions, and puts no `fcnet_hiddens` after them."""
    filters = draft.values.get(_FILTERS)
    if not filters or not _is_list_of_layers(filters):
        return
    if any(len(layer) == 3 for layer in filters):
        pad_filters(draft)
    if _HIDDENS not in draft.origins or draft.origins[_HIDDENS].endswith(".fcnet_hiddens"):
        if draft.values.get(_HIDDENS):
            draft.ignore(_HIDDENS, "model.fcnet_activation")
        draft.values[_HIDDENS] = []


def _is_list_of_layers(filters: Any) -> bool:
    return isinstance(filters, list | tuple) and all(isinstance(f, list | tuple) for f in filters)


def tower_stacks(draft: Draft) -> None:
    key = "num_multi_gpu_tower_stacks"
    if draft.count(key, math.inf) < draft.count("minibatch_buffer_size", 1):
        draft.ignore(key)  # RLlib raises it too, to hold the buffer.


def _add_cautions(draft: Draft) -> None:
    if draft.said_from_rllib is not None:
        return
    if _plays_every_frame(draft):
        draft.cautions.append(
            "env_config has frameskip: 1, so each step plays 1 frame. RLlib would have played 4,"
            f" since it skips frames itself. {_IF_FROM_RLLIB}"
        )
    if LOOKS_LIKE_STEPS <= (period := draft.count(TARGET_PERIOD, 0)) < math.inf:
        draft.cautions.append(
            f"{TARGET_PERIOD} is {period:g}, which looks like a number of steps. Here it counts"
            f" updates. {_IF_FROM_RLLIB}"
        )


_CONVERSIONS = (
    frame_skip,
    target_period,
    trace_decay,
    whole_batches,
    summed_loss,
    default_network,
    convolutions,
    tower_stacks,
)


def convert(draft: Draft) -> None:
    if draft.is_from_rllib:
        for conversion in _CONVERSIONS:
            conversion(draft)
    else:
        _add_cautions(draft)

"""Checks single values that an environment returns: observations, rewards, flags and masks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_metrics_plugin.common.action_masks import mask_parts, num_choices
from rl_metrics_plugin.common.nested import Array, scalar, to_array
from rl_metrics_plugin.environments.players import View

Problem = tuple[str, str]  # The name of an invariant, and what was seen.

_ROUNDING = 1e-5  # Of a value that was clipped to its bound in another precision.
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ILLEGAL_FLAGS = ("illegal", "illegal_action", "illegal_move", "invalid_action", "invalid_move")


def problems_of_view(view: View, space: Any, *, is_masked: bool) -> Iterator[Problem]:
    """`is_masked` says that the action before was drawn from those that a mask allowed."""
    yield from _against_space(view.observation, space, "observation")
    reward = scalar(view.reward)
    if reward is None:
        yield "wrong_return_values", f"the reward is {view.reward!r:.60}"
    elif not math.isfinite(reward):
        yield "not_finite", f"the reward is {reward}"
    for name in ("terminated", "truncated"):
        if scalar(getattr(view, name)) not in (0, 1):
            yield "wrong_return_values", f"{name} is {getattr(view, name)!r:.60}"
    if is_masked and isinstance(view.info, Mapping):
        for flag in _ILLEGAL_FLAGS:
            if scalar(view.info.get(flag)):
                yield "illegal_mask", f"info[{flag!r}] is set after an action that the mask allowed"


def _against_space(value: Any, space: Any, name: str) -> Iterator[Problem]:
    if isinstance(space, _ARRAY_SPACES):
        yield from _against_array_space(value, space, name)
    elif isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping):
            yield "wrong_structure", f"{name} is a {type(value).__name__}, and its space a Dict"
            return
        for key in value.keys() - space.keys():
            yield "wrong_structure", f"{name} has the key {key!r}, which its space lacks"
        for key, part in space.items():
            if key in value:
                yield from _against_space(value[key], part, f"{name}[{key!r}]")
            else:
                yield "wrong_structure", f"{name} lacks the key {key!r} of its space"
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, Sequence | np.ndarray) or len(value) != len(space):
            yield "wrong_structure", f"{name} is no tuple of {len(space)} parts, as its space is"
            return
        for index, part in enumerate(space):
            yield from _against_space(value[index], part, f"{name}[{index}]")
    elif isinstance(space, spaces.Space) and value not in space:
        yield "outside_space", f"{name} is not in its space {space!s:.80}"


def _against_array_space(value: Any, space: Any, name: str) -> Iterator[Problem]:
    array = _as_array(value)
    if array is None:
        yield "wrong_structure", f"{name} is {value!r:.60}, and no array of numbers"
        return
    if array.shape != space.shape:
        yield "wrong_structure", f"{name} has the shape {array.shape}, and its space {space.shape}"
        return

    low, high = _bounds(space)
    if array.dtype != space.dtype:
        yield from _against_dtype(array, space, name, has_dtype=hasattr(value, "dtype"))
    if ((array >= low) & (array <= high) & np.isfinite(array)).all():
        return
    if not np.isfinite(array).all():
        yield "not_finite", _entry(name, array, ~np.isfinite(array))
        return
    margin = _ROUNDING * np.abs(array) if array.dtype.kind == "f" else 0
    is_outside = (array + margin < low) | (array - margin > high)
    if is_outside.any():
        bounds = (np.broadcast_to(bound, array.shape)[is_outside][0] for bound in (low, high))
        seen = _entry(name, array, is_outside)
        yield "outside_space", "{}, and its space allows {:.6g} to {:.6g}".format(seen, *bounds)


def _as_array(value: Any) -> Array | None:
    try:
        return to_array(value if hasattr(value, "dtype") else np.asarray(value))
    except ValueError:  # It is ragged.
        return None


def _bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + choices - 1


def _against_dtype(array: Array, space: Any, name: str, *, has_dtype: bool) -> Iterator[Problem]:
    with np.errstate(all="ignore"):
        stored = array.astype(space.dtype)
    is_lost = np.isfinite(array) & ~np.isclose(stored, array, rtol=1e-3, atol=1e-7)
    if space.dtype.kind != "f":
        is_lost = np.isfinite(array) & (stored != array)
    if is_lost.any():
        stays = f"which its space's dtype {space.dtype} turns into {stored[is_lost][0]}"
        yield "wrong_dtype", f"{_entry(name, array, is_lost)}, {stays}"
    elif has_dtype and isinstance(space, spaces.Box) and not np.can_cast(array.dtype, stored.dtype):
        yield "wider_dtype", f"{name} has the dtype {array.dtype}, and its space {space.dtype}"


def _entry(name: str, array: Array, is_bad: Array) -> str:
    index = np.argwhere(is_bad)[0].tolist()
    return f"{name}{index or ''} is {array[is_bad][0]:.6g}"


def problems_of_masks(masks: Sequence[Any], space: Any) -> Iterator[Problem]:
    """Check the masks of an agent that is about to act."""
    flat = [np.concatenate([np.ravel(part) for part in mask_parts(each, space)]) for each in masks]
    choices = num_choices(space)
    for flags in flat:
        if len(flags) != choices:
            yield "illegal_mask", f"the action mask has {len(flags)} flags for {choices} choices"
        elif not np.isin(flags, (0, 1)).all():
            yield "illegal_mask", f"the action mask {flags!s:.80} holds more than 0 and 1"
        elif not all(part.any() for part in _by_component(flags, space)):
            yield "illegal_mask", "the action mask allows no action, though the episode goes on"
        elif not np.array_equal(flags, flat[0]):
            yield "illegal_mask", f"one mask is {flat[0]!s:.80}, and another is {flags!s:.80}"


def _by_component(flags: Array, space: Any) -> list[Array]:
    is_multi_discrete = isinstance(space, spaces.MultiDiscrete)
    return np.split(flags, np.cumsum(space.nvec)[:-1]) if is_multi_discrete else [flags]

"""Finds an environment's action mask, and draws random actions that obey it.

Here a mask is flat: one flag for each choice of each discrete part of the action, true if legal.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from .nested import Array

MASK = "action_mask"


def find_mask(observation: Any, info: Any, rows: tuple[int, ...] = ()) -> Array | None:
    """Return the mask in an observation or else in its `info`, if any. A batch has `rows`."""
    for holder in (observation, info):
        if isinstance(holder, Mapping) and (mask := holder.get(MASK)) is not None:
            return flat_mask(mask, rows)
    return None


def flat_mask(mask: Any, rows: tuple[int, ...] = ()) -> Array:
    """Join the parts of a mask, or of a batch of them with the shape `rows`."""
    parts = [mask] if isinstance(mask, np.ndarray) else tree.flatten(mask)
    return np.concatenate([np.reshape(part, (*rows, -1)) for part in parts], -1).astype(bool)


def num_choices(space: Any) -> int:
    """Return the length of a mask for an action space."""
    if hasattr(space, "spaces"):
        return sum(num_choices(space[key]) for key in _keys(space))
    if type(space).__name__ == "MultiBinary":
        return 2 * int(np.prod(space.shape))
    return int(np.sum(getattr(space, "nvec", getattr(space, "n", 0))))


def sample_legal(space: Any, mask: Array | None) -> Any:
    """Draw uniformly from the legal actions. Where none is legal, all count as legal."""
    if mask is None or len(mask) != num_choices(space) or not len(mask):
        return space.sample()
    if hasattr(space, "spaces"):
        keys = _keys(space)
        masks = np.split(mask, np.cumsum([num_choices(space[key]) for key in keys])[:-1])
        drawn = {key: sample_legal(space[key], own) for key, own in zip(keys, masks, strict=True)}
        return drawn if isinstance(space.spaces, Mapping) else tuple(drawn.values())
    sizes = np.broadcast_to(getattr(space, "nvec", 2) if space.shape else space.n, space.shape)
    parts = np.split(mask, np.cumsum(sizes.ravel())[:-1])
    choices = [space.np_random.choice(np.flatnonzero(part | ~part.any())) for part in parts]
    return (np.reshape(choices, space.shape) + getattr(space, "start", 0)).astype(space.dtype)[()]


def _keys(space: Any) -> list[Any]:
    return sorted(space.spaces) if isinstance(space.spaces, Mapping) else list(range(len(space)))

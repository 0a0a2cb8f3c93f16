"""Finds an environment's action mask, and draws random actions that obey it.

A flat mask has one flag for each choice of each discrete part of the action, true if it is legal.
The parts of a Dict action come in the order in which its space lists them.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import tree

from rl_metrics_plugin.common.nested import Array

MASK = "action_mask"


def find_mask(observation: Any, info: Any) -> Any:
    """Return the mask in an observation or else in its `info`, as it was given, or None."""
    for holder in (observation, info):
        if isinstance(holder, Mapping) and (mask := holder.get(MASK)) is not None:
            return mask
    return None


def flat_mask(mask: Any, space: Any, rows: tuple[int, ...] = ()) -> Array | None:
    """Join the parts of a mask for the action `space`, or of a batch with the shape `rows`."""
    if mask is None:
        return None
    if isinstance(mask, np.ndarray):
        return mask.reshape(*rows, -1).astype(bool)
    parts = [np.reshape(part, (*rows, -1)) for part in mask_parts(mask, space)]
    return np.concatenate(parts, -1).astype(bool)


def stack_masks(given: Iterable[Any], space: Any) -> Array | None:
    """Stack the masks of several agents. One that has none may take any action."""
    masks = [flat_mask(mask, space) for mask in given]
    example = next((mask for mask in masks if mask is not None), None)
    if example is None:
        return None
    return np.array([np.ones_like(example) if mask is None else mask for mask in masks])


def mask_parts(mask: Any, space: Any) -> list[Any]:
    """List the arrays of a mask that may be nested as the action is, in the space's order."""
    if hasattr(mask, "shape"):
        return [mask]
    inner = getattr(space, "spaces", ())
    if isinstance(mask, Mapping) and isinstance(inner, Mapping) and mask.keys() <= inner.keys():
        return [part for key in inner if key in mask for part in mask_parts(mask[key], inner[key])]
    if isinstance(mask, tuple | list) and isinstance(inner, tuple) and len(mask) == len(inner):
        return [part for pair in zip(mask, inner, strict=True) for part in mask_parts(*pair)]
    return list(tree.flatten(mask))


def num_choices(space: Any) -> int:
    """Return the length of a mask for an action space."""
    if hasattr(space, "spaces"):
        return sum(num_choices(space[key]) for key in _keys(space))
    if type(space).__name__ == "MultiBinary":
        return 2 * int(np.prod(space.shape))
    return int(np.sum(getattr(space, "nvec", getattr(space, "n", 0))))


def sample_legal(space: Any, mask: Array | None) -> Any:
    """Draw uniformly from the legal actions. Where none is legal, all count as legal."""
    if (
        mask is not None
        and space.shape == ()
        and len(mask) == getattr(space, "n", 0)
        and mask.any()
    ):
        legal = mask.nonzero()[0]  # The usual case, which a game meets on every move.
        return legal[space.np_random.integers(len(legal))] + space.start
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
    return list(space.spaces) if isinstance(space.spaces, Mapping) else list(range(len(space)))


class RandomActions:
    """Draws from copies of action spaces, since the originals may be shared with training."""

    def __init__(self, space_of: Callable[[Any], Any], seed: int) -> None:
        self._space_of = space_of
        self._seed = seed
        self._spaces: dict[Hashable, Any] = {}

    def draw(self, agent: Hashable = None, mask: Any = None) -> Any:
        """Draw an action of `agent`. `mask` is its action mask as the environment has given it."""
        if agent not in self._spaces:
            self._spaces[agent] = copy.deepcopy(self._space_of(agent))
            self._spaces[agent].seed(self._seed + len(self._spaces))
        space = self._spaces[agent]
        return sample_legal(space, flat_mask(mask, space))

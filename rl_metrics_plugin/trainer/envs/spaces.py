"""Flattens observations into lists of leaves, and converts spaces to plain data for checkpoints.

A leaf is a part of a space that is not itself a Dict or a Tuple.
"""

from collections.abc import Sequence
from functools import reduce
from operator import getitem, itemgetter
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from rl_metrics_plugin.common.nested import Array

Space = spaces.Space[Any]

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Observations:
    """Converts between a space's nested observations and the trainer's form, one array per leaf."""

    def __init__(self, space: Space) -> None:
        self._structure = nested_parts(readable(space))
        self.paths, self.leaves = map(
            list, zip(*tree.flatten_with_path(self._structure), strict=True)
        )
        self.dtypes = [_dtype(leaf) for leaf in self.leaves]

    def select(self, observation: Any) -> list[Any]:
        """Return each leaf as it is."""
        return [reduce(getitem, path, observation) for path in self.paths]

    def flatten(self, observation: Any) -> list[Array]:
        """Return a copy of each leaf, since an environment may overwrite its observation later."""
        pairs = zip(self.paths, self.dtypes, strict=True)
        return [np.array(reduce(getitem, path, observation), dtype) for path, dtype in pairs]

    def stack(self, observations: Sequence[Any]) -> list[Array]:
        """Return the leaves of several observations, each with one row for each observation."""
        return [
            np.array(
                [reduce(getitem, path, one) for one in observations] if path else observations,
                dtype,
            )
            for path, dtype in zip(self.paths, self.dtypes, strict=True)
        ]

    def blank(self) -> list[Array]:
        """Return the valid observation nearest to all zeros, to stand in for an absent agent's."""
        return [
            np.zeros(leaf.shape or (), dtype).clip(leaf.low, leaf.high).astype(dtype)
            if isinstance(leaf, spaces.Box)
            else np.full(leaf.shape or (), getattr(leaf, "start", 0), dtype)
            for leaf, dtype in zip(self.leaves, self.dtypes, strict=True)
        ]

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        return tree.unflatten_as(self._structure, leaves)


def action_at(actions: Any, index: int) -> Any:
    """Return one action of a batch, which for a Tuple or Dict space is nested arrays."""
    is_plain = isinstance(actions, np.ndarray)
    return actions[index] if is_plain else tree.map_structure(itemgetter(index), actions)


def nested_parts(space: Space) -> Any:
    """Return `space` as nested dicts and tuples of its leaves."""
    if isinstance(space, spaces.Dict):
        return {key: nested_parts(part) for key, part in space.items()}
    return tuple(map(nested_parts, space)) if isinstance(space, spaces.Tuple) else space


def readable(space: Space) -> Space:
    """Return `space` without the parts that no network can read. Raise if nothing is left."""

    def prune(part: Space) -> Space:
        if isinstance(part, spaces.Dict):
            return spaces.Dict({key: prune(inner) for key, inner in part.items() if is_kept(inner)})
        if isinstance(part, spaces.Tuple):  # An empty part keeps the places of the others.
            return spaces.Tuple(
                prune(inner) if is_kept(inner) else spaces.Tuple(()) for inner in part
            )
        return part

    def is_kept(part: Space) -> bool:
        return any(isinstance(leaf, _LEAVES) for leaf in tree.flatten(nested_parts(part)))

    if not is_kept(space):
        raise ValueError(
            "An observation space must be Box, Discrete, MultiDiscrete, MultiBinary,"
            f" or a Tuple or Dict with one of those, not {space}."
        )
    return prune(space) if unreadable_parts(space) else space


def unreadable_parts(space: Space) -> dict[str, Space]:
    """Return the leaves that no network can read, such as text, by their names."""
    leaves = tree.flatten_with_path(nested_parts(space))
    return {
        f"{'/'.join(map(str, path))} ({type(leaf).__name__})": leaf
        for path, leaf in leaves
        if not isinstance(leaf, _LEAVES)
    }


def is_text(leaf: Space) -> bool:
    """Whether a leaf holds only text, as MiniGrid's mission does."""
    if isinstance(leaf, spaces.Sequence):
        return all(map(is_text, tree.flatten(nested_parts(leaf.feature_space))))
    return leaf.dtype is not None and leaf.dtype.kind in "US"


def _dtype(leaf: Space) -> type[np.generic]:
    """Return the dtype in which the trainer stores this leaf's observations."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return np.int64
    return np.uint8 if len(leaf.shape or ()) >= 3 and leaf.dtype in (np.uint8, bool) else np.float32


def is_image(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3


def describe(space: Space) -> dict[str, Any]:
    """Return `space` as lists, strings and numbers, so that loading it runs no pickled code."""
    if isinstance(space, spaces.Dict):
        return {"Dict": {key: describe(part) for key, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [describe(part) for part in space]}
    if isinstance(space, spaces.Box):
        low, high = (_bound(bound) for bound in (space.low, space.high))
        return {"Box": {"low": low, "high": high, "shape": space.shape, "dtype": str(space.dtype)}}
    if isinstance(space, spaces.Discrete):
        return {"Discrete": {"n": int(space.n), "start": int(space.start)}}
    if isinstance(space, spaces.MultiDiscrete):
        arguments = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"MultiDiscrete": {**arguments, "dtype": str(space.dtype)}}
    assert isinstance(space, spaces.MultiBinary)
    return {"MultiBinary": {"n": np.array(space.n).tolist()}}


def _bound(bound: Array) -> Any:
    """Return a Box bound as one number if all its entries are equal, and otherwise as lists."""
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def rebuild(description: dict[str, Any]) -> Space:
    """Return the space that `describe` turned into `description`."""
    ((kind, parts),) = description.items()
    if kind == "Dict":
        return spaces.Dict([(key, rebuild(part)) for key, part in parts.items()])  # Not sorted.
    if kind == "Tuple":
        return spaces.Tuple(map(rebuild, parts))
    if kind == "Box":
        shape = parts["shape"]
        dtype = np.dtype(parts["dtype"]).type
        low, high = (np.full(shape, parts[key], dtype) for key in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    leaf: Space = {leaf.__name__: leaf for leaf in _LEAVES}[kind](**parts)
    return leaf

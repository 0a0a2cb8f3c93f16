"""Flattens observations into lists of leaves, and converts spaces to plain data for checkpoints.

A leaf is a part of a space that is not itself a Dict or a Tuple.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem, itemgetter
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.envs.sequences import PaddedSequence

Space = spaces.Space[Any]

STATE = "state"  # In `critic_only`, unless the observation has such a key, it is `env.state()`.

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class ReadingRules:
    """The settings that say how an environment's observations become leaves."""

    critic_only: tuple[str, ...] = ()
    max_sequence_length: int = 64  # With 0, sequences are left out.

    @classmethod
    def of_trained(cls, readers: Iterable["Observations"]) -> "ReadingRules":
        """Return the rules by which these policies have learned to see."""
        readers = list(readers)
        hidden = {path[0] for each in readers for path in each.paths[each.num_policy_leaves :]}
        leaves = (leaf for each in readers for leaf in each.leaves)
        limits = (leaf.limit for leaf in leaves if isinstance(leaf, PaddedSequence))
        return cls(tuple(hidden), max(limits, default=0))

    def reader_for(self, space: Space, state_space: Space | None = None) -> "Observations":
        """`state_space` is that of PettingZoo's `state()`, if the critic is to see it."""
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {}
        hidden = {key: parts.pop(key) for key in self.critic_only if key in parts}
        if hidden:
            space = spaces.Dict(list(parts.items()))
        has_state = state_space is not None and STATE not in hidden
        if state_space is not None:
            hidden.setdefault(STATE, state_space)
        limit = self.max_sequence_length
        critic_space = readable(spaces.Dict(hidden), limit) if hidden else None
        return Observations(readable(space, limit), critic_space, has_state=has_state)


class Observations:
    """Converts between nested observations and the trainer's form, one array per leaf.

    The leaves of `space`, which the policy sees, come before those of `critic_space`.
    """

    def __init__(
        self, space: Space, critic_space: Space | None = None, *, has_state: bool = False
    ) -> None:
        self.space = space
        self.critic_space = critic_space
        self.has_state = has_state  # The critic's part `STATE` is given beside the observation.
        self._structure = nested_parts(space)
        parts = tree.flatten_with_path(self._structure)
        self.num_policy_leaves = len(parts)
        if critic_space is not None:
            parts += tree.flatten_with_path(nested_parts(critic_space))
            self._structure = {"actor": self._structure, "critic": nested_parts(critic_space)}
        self.paths = [path for path, _ in parts]
        self.leaves = [leaf for _, leaf in parts]
        self.dtypes = [_dtype(leaf) for leaf in self.leaves]
        self._pads = [
            leaf.pad if isinstance(leaf, PaddedSequence) else None for leaf in self.leaves
        ]

    def of_policy(self) -> "Observations":
        """Return a reader of only what the policy sees."""
        return self if self.critic_space is None else Observations(self.space)

    def select(self, observation: Any, state: Any = None) -> list[Any]:
        """Return each leaf as it is."""
        beside = {STATE: state}
        return [
            reduce(getitem, path, beside if self._is_of_state(index) else observation)
            for index, path in enumerate(self.paths)
        ]

    def _is_of_state(self, index: int) -> bool:
        return self.has_state and index >= self.num_policy_leaves and self.paths[index][0] == STATE

    def flatten(self, observation: Any, state: Any = None) -> list[Array]:
        """Return a copy of each leaf, since an environment may overwrite its observation later."""
        parts = zip(self.select(observation, state), self.dtypes, self._pads, strict=True)
        return [pad(leaf) if pad else np.array(leaf, dtype) for leaf, dtype, pad in parts]

    def flatten_batch(self, observations: Any) -> list[Array]:
        """Do what `flatten` does for a batch, as a vector environment gives it."""
        return self._as_arrays(self.select(observations))

    def stack(self, observations: Sequence[Any], states: Sequence[Any] = ()) -> list[Array]:
        """Return the leaves of several observations, each with one row for each observation."""
        if self.paths == [()]:
            return self._as_arrays([observations])
        selected = itertools.starmap(self.select, itertools.zip_longest(observations, states))
        return self._as_arrays(list(zip(*selected, strict=True)))

    def _as_arrays(self, batches: Sequence[Any]) -> list[Array]:
        return [
            np.array(list(map(pad, rows)) if pad else rows, dtype)
            for rows, dtype, pad in zip(batches, self.dtypes, self._pads, strict=True)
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
        """Nest the leaves. With a `critic_space`, the two parts are `actor` and `critic`."""
        if isinstance(self._structure, spaces.Space):  # `tree` is slow to see that.
            return leaves[0]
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


def readable(space: Space, max_sequence_length: int) -> Space:
    """Return `space` with its sequences padded, and without the parts that no network can read."""

    def convert(part: Space) -> Space:
        if isinstance(part, spaces.Dict):
            return spaces.Dict(
                {key: convert(inner) for key, inner in part.items() if is_kept(inner)}
            )
        if isinstance(part, spaces.Tuple):  # An empty part keeps the places of the others.
            return spaces.Tuple(
                convert(inner) if is_kept(inner) else spaces.Tuple(()) for inner in part
            )
        if isinstance(part, spaces.Sequence):
            return PaddedSequence(part, max_sequence_length)
        return part

    def is_kept(part: Space) -> bool:
        leaves = tree.flatten(nested_parts(part))
        if not max_sequence_length:
            return any(isinstance(leaf, _LEAVES) for leaf in leaves)
        return any(map(_is_readable, leaves))

    if not is_kept(space):
        raise ValueError(
            "An observation space must be Box, Discrete, MultiDiscrete, MultiBinary, a Sequence of"
            f" those, or a Tuple or Dict with one of those, not {space}."
        )
    is_ready = all(isinstance(leaf, _LEAVES) for leaf in tree.flatten(nested_parts(space)))
    return space if is_ready else convert(space)


def _is_readable(leaf: Space) -> bool:
    parts = nested_parts(leaf.feature_space) if isinstance(leaf, spaces.Sequence) else leaf
    return all(isinstance(part, _LEAVES) for part in tree.flatten(parts))


def unreadable_parts(space: Space) -> dict[str, Space]:
    """Return the leaves that no network can read, such as text, by their names."""
    leaves = tree.flatten_with_path(nested_parts(space))
    return {
        f"{'/'.join(map(str, path))} ({type(leaf).__name__})": leaf
        for path, leaf in leaves
        if not _is_readable(leaf)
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
    if isinstance(space, PaddedSequence):
        entity = describe(space.sequence.feature_space)
        return {"Sequence": {"entity": entity, "stack": space.sequence.stack, "limit": space.limit}}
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
    if kind == "Sequence":
        sequence = spaces.Sequence(rebuild(parts["entity"]), stack=parts["stack"])
        return PaddedSequence(sequence, parts["limit"])
    if kind == "Box":
        shape = parts["shape"]
        dtype = np.dtype(parts["dtype"]).type
        low, high = (np.full(shape, parts[key], dtype) for key in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    leaf: Space = {leaf.__name__: leaf for leaf in _LEAVES}[kind](**parts)
    return leaf

"""Defines the fragment, which samplers send to the learner: T steps of B columns.

A column is one agent in one environment.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from rl_metrics_plugin.common.nested import Array

from ..envs.spaces import Observations
from .frame_stacks import FrameStacks, deduplicated, is_stack_of_frames

A = TypeVar("A", Array, Tensor)


@dataclass(frozen=True)
class Fragment(Generic[A]):
    """Holds one policy's rollout. Axis 1 of each array is the column, the unit of batching."""

    observations: list[A]  # [T + 1, B, ...] per leaf. The last row is bootstrapped from.
    first: A  # [T + 1, B]: the observation begins an episode.
    state: A  # [1, B, state_size]: the LSTM state before the first observation.
    outputs: A  # [T, B, num_outputs] of the behaviour policy.
    actions: A  # [T, B, ...] as sampled, before they are fitted to the environment's bounds.
    rewards: A  # [T, B]
    discounted_returns: A  # [T, B] from the episode's start to here; [0, B] unless needed.
    terminated: A  # [T, B]
    ended: A  # [T, B]: terminated or truncated.
    version: A  # [1, B]: the behaviour policy's update count.
    fresh: A  # [1, B]: not replayed.
    source: A  # [3, B]: sampler number, environment index, and the column's earlier valid steps.

    @property
    def valid(self) -> A:
        """Return a [T, B] mask, false where a step only reset its env or its agent was absent."""
        return ~self.first[1:]

    @property
    def num_columns(self) -> int:
        return int(self.first.shape[1])

    def columns(self, start: int, stop: int | None = None) -> "Fragment[A]":
        """Return a view of the columns from `start` to `stop`."""
        return _map(lambda array: array[:, start:stop], self)

    def with_frames_once(self: "Fragment[Array]") -> "Fragment[Array]":
        """Put `FrameStacks` in the place of stacks of frames, until the fragment is loaded."""
        leaves: list[Any] = [
            deduplicated(leaf) if is_stack_of_frames(leaf.shape[2:], leaf.dtype) else leaf
            for leaf in self.observations
        ]
        return replace(self, observations=leaves)

    def joined_in_time(self, later: "Fragment[Array]") -> "Fragment[Array]":
        """Append the rows of `later`. Each array of both must have one row for each step."""
        return _map(lambda *arrays: np.concatenate(arrays), self, later)

    def map(self, function: Callable[[A], Any]) -> "Fragment[Any]":
        """Return a fragment with `function` applied to every array."""
        return _map(function, self)


def concatenate(fragments: Sequence[Fragment[Array]]) -> Fragment[Array]:
    """Join fragments along the column axis."""
    if len(fragments) == 1:
        return fragments[0]
    return _map(_side_by_side, *fragments)


def _side_by_side(*parts: Any) -> Any:
    is_packed = isinstance(parts[0], FrameStacks)
    return FrameStacks.joined(parts) if is_packed else np.concatenate(parts, axis=1)


def no_columns(observations: Observations) -> Fragment[Array]:
    """Return a one-step fragment with no columns, for a learner replica whose shard is empty."""
    leaves = [np.empty((2, 0, *(leaf.shape or ())), np.float32) for leaf in observations.leaves]
    flags, numbers = np.empty((1, 0), bool), np.empty((1, 0), np.float32)
    return Fragment(
        observations=leaves,
        first=np.empty((2, 0), bool),
        **dict.fromkeys(("terminated", "ended", "fresh"), flags),
        **dict.fromkeys(("state", "outputs", "actions", "rewards", "discounted_returns"), numbers),
        version=numbers,
        source=np.empty((3, 0), np.int64),
    )


def _map(function: Callable[..., Any], *fragments: Fragment[Any]) -> Fragment[Any]:
    """Build a fragment by calling `function` on the corresponding arrays of `fragments`."""
    leaves = zip(*(fragment.observations for fragment in fragments), strict=True)
    rest = (function(*(getattr(f, field.name) for f in fragments)) for field in _ARRAYS)
    return Fragment([function(*arrays) for arrays in leaves], *rest)


_ARRAYS = fields(Fragment)[1:]

"""What samplers send to the learner: T steps of B environments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from rl_metrics_plugin.common.nested import Array

from ..envs.spaces import Observations

A = TypeVar("A", Array, Tensor)


@dataclass(frozen=True)
class Fragment(Generic[A]):
    """Axis 1 of each array is an agent in an environment. Such a column is the unit of batching."""

    observations: list[A]  # [T + 1, B, ...] per leaf. The last row is bootstrapped from.
    first: A  # [T + 1, B]: the observation begins an episode.
    state: A  # [1, B, state_size]: the LSTM's, before the first observation.
    outputs: A  # [T, B, num_outputs] of the behaviour policy.
    actions: A  # [T, B, ...] as drawn, before they are fitted to the environment's bounds.
    rewards: A  # [T, B]
    discounted_returns: A  # [T, B] from the episode's start to here; [0, B] unless needed.
    terminated: A  # [T, B]
    ended: A  # [T, B]: terminated or truncated.
    version: A  # [1, B]: the updates that the behaviour policy had had.
    fresh: A  # [1, B]: not replayed.
    source: A  # [3, B]: the sampler, the environment within it, and that one's steps before.

    @property
    def valid(self) -> A:
        """[T, B]: false where a step only reset its environment, or its agent was absent."""
        return ~self.first[1:]

    @property
    def num_columns(self) -> int:
        return int(self.first.shape[1])

    def columns(self, start: int, stop: int | None = None) -> "Fragment[A]":
        return _map(lambda array: array[:, start:stop], self)

    def map(self, function: Callable[[A], Any]) -> "Fragment[Any]":
        return _map(function, self)


def concatenate(fragments: Sequence[Fragment[Array]]) -> Fragment[Array]:
    if len(fragments) == 1:
        return fragments[0]
    return _map(lambda *arrays: np.concatenate(arrays, axis=1), *fragments)


def no_columns(observations: Observations) -> Fragment[Array]:
    """The shard of a tower that gets none of a batch: one step of no environment."""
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
    leaves = zip(*(fragment.observations for fragment in fragments), strict=True)
    rest = (function(*(getattr(f, field.name) for f in fragments)) for field in _ARRAYS)
    return Fragment([function(*each) for each in leaves], *rest)


_ARRAYS = fields(Fragment)[1:]

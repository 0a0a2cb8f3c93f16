"""What samplers step: B environments, with the agents of each policy side by side."""

from collections.abc import Mapping
from typing import Any, Protocol

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode

from .gym import EnvSource, GymEnvs
from .pettingzoo import PettingZooEnvs
from .spaces import Space


class PolicySlots(Protocol):
    """One policy's columns: each is one agent in one environment.

    A step is valid unless the observation after it is `first`. So the final observation of an
    episode is in the stream like any other, ready to be bootstrapped from.
    """

    observation_space: Space
    action_space: Space
    environments: Array  # [columns]: the index of each one's environment.
    observations: list[Array]
    first: Array  # The observation begins an episode, or its agent is absent.
    ended: Array  # It is an episode's final one.


class BatchedEnv(Protocol):
    count: int  # Of environments.
    steps: int  # Theirs since `reset`, less those that only reset one.

    @property
    def slots(self) -> Mapping[str, PolicySlots]:
        """By policy."""

    def reset(self, seed: int) -> None: ...

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, tuple[Array, Array]]:
        """Returns each policy's rewards, and which of its columns terminated."""

    def take_finished(self) -> list[tuple[int, Episode]]:
        """The episodes that ended since the last call, each with its environment's index."""

    def close(self) -> None: ...


def open_envs(source: EnvSource, num_envs: int, worker: int = 0) -> BatchedEnv:
    built = source.build(num_envs, worker)
    return PettingZooEnvs(built, source.policy_of) if isinstance(built, list) else GymEnvs(built)

"""Defines the batched environment that samplers step, with each policy's agents side by side."""

from collections.abc import Mapping
from typing import Any, Protocol

import gymnasium

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode

from .gym import GymEnvs
from .pettingzoo import PettingZooEnvs
from .source import Built, EnvSource
from .spaces import Space
from .staggered import StaggeredEnvs
from .steppers import ListStepper, VectorStepper


class PolicySlots(Protocol):
    """Holds the current observations of one policy's columns.

    A column is one agent in one environment. A step is valid unless the observation after it is
    marked `first`. An episode's final observation is therefore in the stream like any other, ready
    to be bootstrapped from.
    """

    observation_space: Space
    action_space: Space
    environments: Array  # [columns]: the index of each column's environment.
    observations: list[Array]
    first: Array  # The observation begins an episode, or its agent is absent.
    ended: Array  # The observation is the final one of its episode.
    masks: Array | None  # [columns, choices]: the legal actions, if the environment says.
    final_observations: dict[int, list[Array]] | None  # See `GymEnvs`.


class BatchedEnv(Protocol):
    """Steps several environments together, with actions and rewards grouped by policy."""

    count: int  # The number of environments.
    steps: int  # Environment steps since `reset`, without those that only reset an environment.

    @property
    def slots(self) -> Mapping[str, PolicySlots]:
        """Map each policy id to that policy's columns."""

    def reset(self, seed: int) -> None: ...

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, tuple[Array, Array]]:
        """Step all environments, and return each policy's (rewards, terminated) per column."""

    def take_finished(self) -> list[tuple[int, Episode]]:
        """Return (environment index, episode) for each episode ended since the last call."""

    def running_episode(self, index: int) -> Episode:
        """Describe the episode under way in one environment, as far as it has got."""

    def close(self) -> None: ...


def open_envs(
    source: EnvSource, num_envs: int, worker: int = 0, fragment_length: int | None = None
) -> BatchedEnv:
    """Build the environments of `source` as a `BatchedEnv`. Samplers give `fragment_length`."""
    return as_batched(source.build(num_envs, worker), source, fragment_length)


def as_batched(built: Built, source: EnvSource, fragment_length: int | None = None) -> BatchedEnv:
    if not isinstance(built, list):
        return GymEnvs(VectorStepper(built))
    if not isinstance(built[0], gymnasium.Env):
        return PettingZooEnvs(built, source.policy_of)
    stepper = ListStepper(built)
    return StaggeredEnvs(stepper, fragment_length) if fragment_length else GymEnvs(stepper)

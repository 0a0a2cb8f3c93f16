"""Puts environments of any kind behind one interface that steps them as a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode, finished_episode
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.trainer.envs.games import Games
from rl_metrics_plugin.trainer.envs.pettingzoo import PettingZooEnvs
from rl_metrics_plugin.trainer.envs.source import Built, EnvSource
from rl_metrics_plugin.trainer.envs.spaces import Observations, Space
from rl_metrics_plugin.trainer.envs.steppers import ListStepper, Outcome, Stepper, VectorStepper
from rl_metrics_plugin.trainer.envs.tables import is_turn_based, possible_agents_of
from rl_metrics_plugin.trainer.envs.turns import Turn

_ATARI_FRAME = "episode_frame_number"  # It counts the frames of one game, over all of its lives.


class GymEnvs:
    """Implements `BatchedEnv`, and the `PolicySlots` of its one policy.

    The step after an episode's end ignores its action and only resets the environment. If the
    environment resets at once, there is no such step, and `final_observations` has what it skipped.
    """

    active: Array | None = None

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self.reader = stepper.reader
        self.count = stepper.count
        self.observation_space = stepper.observation_space
        self.action_space = stepper.action_space
        self.environments = np.arange(self.count)
        self.final_observations: dict[int, list[Array]] | None = (
            {} if stepper.resets_at_once else None
        )

    @property
    def slots(self) -> dict[str, "GymEnvs"]:
        return {DEFAULT_POLICY: self}

    def reset(self, seed: int) -> None:
        self.observations = self._stepper.reset(seed)
        self.masks = self._stepper.masks()
        self.first = np.ones(self.count, bool)
        self.ended = np.zeros(self.count, bool)
        self._returns = np.zeros(self.count)
        self._lengths = np.zeros(self.count, np.int64)
        self.steps = 0
        self._finished: list[tuple[int, Episode]] = []
        self._lost_lives: dict[int, Mapping[str, Any]] = {}  # Their last infos, by environment.

    def step(self, actions: Mapping[str, Any]) -> dict[str, tuple[Array, Array]]:
        stepper = self._stepper
        previous = self.observations
        resetting = np.zeros(self.count, bool) if stepper.resets_at_once else self.ended
        outcome, is_real = self._step(actions[DEFAULT_POLICY], resetting)
        self.observations, rewards, terminated, truncated = outcome
        self.masks = stepper.masks()
        self.ended = np.logical_or(terminated, truncated) & is_real
        self.first = self.ended if stepper.resets_at_once else ~is_real
        self._count_steps(rewards, is_real)

        # Nothing depends on a terminal observation, so it may be invalid input for a model: NaN, or
        # a board with no legal move. The previous observation takes its place.
        if stepper.resets_at_once:
            self.final_observations = {
                index: [leaf[index] for leaf in previous]
                if terminated[index]
                else stepper.final_observation(index)
                for index in self.ended.nonzero()[0].tolist()
            }
        elif terminated.any():
            for leaf, previous_leaf in zip(self.observations, previous, strict=True):
                leaf[terminated] = previous_leaf[terminated]
        return {DEFAULT_POLICY: (rewards, terminated)}

    def _step(self, actions: Any, resetting: Array) -> tuple[Outcome, Array]:
        """Return the stepper's outcome, and which environments have really taken a step."""
        return self._stepper.step(actions, resetting), ~resetting

    def _count_steps(self, rewards: Array, is_real: Array) -> None:
        """Add a step to the running episodes, and finish those that it has ended."""
        for index, info in self._lost_lives.items():
            # With `episodic_life`, each life is an episode to the learner, but the game goes on.
            if self._stepper.info(index).get(_ATARI_FRAME, 0) < info[_ATARI_FRAME]:
                self._finish(index, info)
            elif not is_real[index]:
                self._returns[index] += rewards[index]
        self._lost_lives = {}
        self._returns += np.where(is_real, rewards, 0)
        self._lengths += is_real
        self.steps += int(np.count_nonzero(is_real))
        for index in self.ended.nonzero()[0].tolist():
            if self._stepper.resets_at_once and self._stepper.has_only_lost_a_life(index):
                continue
            info = self._stepper.info(index)
            if _ATARI_FRAME in info and info.get("lives") and "episode" not in info:
                self._lost_lives[index] = info
            else:
                self._finish(index, info)

    def _finish(self, index: int, info: Mapping[str, Any]) -> None:
        episode = finished_episode(float(self._returns[index]), int(self._lengths[index]), info)
        self._finished.append((index, episode))
        self._returns[index] = self._lengths[index] = 0

    def turns(self) -> Sequence[Turn | None]:
        is_resetting = self.ended & (not self._stepper.resets_at_once)
        return [
            None
            if is_resetting[index]
            else Turn(index, None, DEFAULT_POLICY, *self._stepper.as_given(index), is_first)
            for index, is_first in enumerate(self.first.tolist())
        ]

    def running_episode(self, index: int) -> Episode:
        recorded = self._stepper.recorded_return(index)
        total = float(self._returns[index]) if recorded is None else recorded
        return Episode(total, int(self._lengths[index]))

    def take_finished(self) -> list[tuple[int, Episode]]:
        finished = self._finished
        self._finished = []
        return finished

    def close(self) -> None:
        self._stepper.close()


class StaggeredEnvs(GymEnvs):
    """Delays each environment's next episode by its own share of an episode's length.

    It does so if all have ended an episode of over `fragment_length` steps at once. No episode is
    cut short. To the learner, a step of waiting is like a reset: it is in no loss and no count.
    """

    _stepper: ListStepper

    def __init__(self, stepper: ListStepper, fragment_length: int) -> None:
        super().__init__(stepper)
        self._fragment_length = fragment_length

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._delays = np.zeros(self.count, np.int64)

    def _count_steps(self, rewards: Array, is_real: Array) -> None:
        if self.ended.all() and (length := self._lengths.min() + 1) > self._fragment_length:
            self._delays = self.environments * length // self.count
        super()._count_steps(rewards, is_real)

    def _step(self, actions: Any, resetting: Array) -> tuple[Outcome, Array]:
        waiting = (self._delays > 0) & ~resetting
        self._delays -= waiting
        outcome = self._stepper.step(actions, resetting, set(waiting.nonzero()[0].tolist()))
        return outcome, ~(resetting | waiting)


class PolicySlots(Protocol):
    """Holds the current observations of one policy's sequences.

    A sequence is one agent in one environment. A step is valid unless the observation after it is
    marked `first`. An episode's final observation is therefore in the stream like any other, ready
    to be bootstrapped from.
    """

    observation_space: Space
    action_space: Space
    reader: Observations
    environments: Array  # [sequences]: the index of each sequence's environment.
    active: Array | None  # The sequences that have a row below, unless all do.
    observations: list[Array]
    first: Array  # The observation begins an episode, or its agent is absent.
    ended: Array  # The observation is the final one of its episode.
    masks: Array | None  # [sequences, choices]: the legal actions, if the environment says.
    final_observations: dict[int, list[Array]] | None  # See `GymEnvs`.

    def turns(self) -> Sequence[Turn | None]:
        """Return each row as the environment has given it, or None if its action is ignored."""


class BatchedEnv(Protocol):
    """Steps several environments together, with actions and rewards grouped by policy."""

    count: int  # The number of environments.
    steps: int  # Environment steps since `reset`, without those that only reset an environment.

    @property
    def slots(self) -> Mapping[str, PolicySlots]:
        """Map each policy id to that policy's sequences."""

    def reset(self, seed: int) -> None: ...

    def step(self, actions: Mapping[str, Any]) -> Mapping[str, tuple[Array, Array]]:
        """Step all environments, and return each policy's (rewards, terminated) per sequence."""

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
    try:
        return _batched(built, source, fragment_length)
    except BaseException:
        for env in built if isinstance(built, list) else [built]:
            env.close()
        raise


def _batched(built: Built, source: EnvSource, fragment_length: int | None) -> BatchedEnv:
    if not isinstance(built, list):
        return GymEnvs(VectorStepper(built, source.reading))
    if not isinstance(built[0], gymnasium.Env):
        has_lists = any(source.policies_of(agent)[1:] for agent in possible_agents_of(built[0]))
        do_players_change = (
            has_lists or source.draw_policy or source.opponent or source.is_self_play
        )
        if do_players_change or is_turn_based(built[0]):
            return Games(built, source)
        return PettingZooEnvs(built, source)
    stepper = ListStepper(built, source.reading)
    return StaggeredEnvs(stepper, fragment_length) if fragment_length else GymEnvs(stepper)

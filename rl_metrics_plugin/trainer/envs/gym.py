"""Presents Gymnasium environments as a `BatchedEnv`, and keeps track of their episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episode_info import finished_episode
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from .steppers import Outcome, Stepper

_ATARI_FRAME = "episode_frame_number"  # It counts the frames of one game, over all of its lives.


class GymEnvs:
    """Implements `BatchedEnv`, and the `PolicySlots` of its one policy.

    The step after an episode's end ignores its action and only resets the environment. If the
    environment resets at once, there is no such step, and `final_observations` has what it skipped.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self.count = stepper, stepper.count
        self.observation_space, self.action_space = stepper.observation_space, stepper.action_space
        self.environments = np.arange(self.count)
        self.final_observations: dict[int, list[Array]] | None = (
            {} if stepper.resets_at_once else None
        )

    @property
    def slots(self) -> dict[str, "GymEnvs"]:
        return {DEFAULT_POLICY: self}

    def reset(self, seed: int) -> None:
        self.observations, self.masks = self._stepper.reset(seed), self._stepper.masks()
        self.first, self.ended = np.ones(self.count, bool), np.zeros(self.count, bool)
        self._returns, self._lengths = np.zeros(self.count), np.zeros(self.count, np.int64)
        self.steps = 0
        self._finished: list[tuple[int, Episode]] = []
        self._lost_lives: dict[int, Mapping[str, Any]] = {}  # Their last infos, by environment.

    def step(self, actions: Mapping[str, Any]) -> dict[str, tuple[Array, Array]]:
        stepper, previous = self._stepper, self.observations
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

    def running_episode(self, index: int) -> Episode:
        recorded = self._stepper.recorded_return(index)
        total = float(self._returns[index]) if recorded is None else recorded
        return Episode(total, int(self._lengths[index]))

    def take_finished(self) -> list[tuple[int, Episode]]:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        self._stepper.close()

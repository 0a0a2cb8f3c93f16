"""Counts the episodes of vector environments, and gets step zero an environment of its own."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rl_metrics_plugin.environments.layers import copy_of_env
from rl_metrics_plugin.metrics.episodes import Episode, finished_episode
from rl_metrics_plugin.run.integration import EpisodeCollector

Infos = Sequence[Mapping[str, Any]]


class RunningEpisodes:
    """Adds up the rewards and steps of each environment's episode."""

    def __init__(self, num_envs: int) -> None:
        self._returns = np.zeros(num_envs)
        self._steps = 0
        self._starts = np.zeros(num_envs, int)  # The value of `_steps` as each episode began.

    def go_on(self, rewards: Any) -> None:
        """Take a step in which no episode has ended.

        `rewards` may be None if each episode's last `info` will hold its return, which
        `finished_episode` prefers to our sum.
        """
        self._steps += 1
        if rewards is not None:
            self._returns += rewards

    def step(
        self, rewards: Any, ended: Any, infos: Infos, is_real: Any = True
    ) -> list[tuple[int, Episode]]:
        """Return the episodes that have ended, each with the number of its environment."""
        self.go_on(rewards * is_real)
        self._starts += np.logical_not(is_real)
        finished = []
        for index in np.flatnonzero(ended).tolist():
            total = float(self._returns[index])
            length = self._steps - int(self._starts[index])
            finished.append((index, finished_episode(total, length, infos[index])))
            self._returns[index] = 0
            self._starts[index] = self._steps
        return finished


class FairEpisodes:
    """Gives a collector one episode of each environment in turn.

    The episodes that end first are the shortest, so taking them as they come would bias the mean.
    """

    def __init__(self, collector: EpisodeCollector, num_envs: int) -> None:
        self._collector = collector
        self._running = RunningEpisodes(num_envs)
        self._waiting: list[deque[Episode]] = [deque() for _ in range(num_envs)]
        self._turn = 0

    def step(self, rewards: Any, ended: Any, infos: Infos, is_real: Any = True) -> None:
        for index, episode in self._running.step(rewards, ended, infos, is_real):
            self._waiting[index].append(episode)
        while waiting := self._waiting[self._turn]:
            self._turn = (self._turn + 1) % len(self._waiting)
            self._collector.add(waiting.popleft())


def own_env(env: Any, leave_out: Iterable[Any] = ()) -> Any:
    """Return a new environment from an id or a function, or else a copy of the one given.

    The copy has None in place of each object in `leave_out`.
    """
    if isinstance(env, str):
        return gym.make(env)
    if callable(env):
        return env()
    try:
        return copy_of_env(env, leave_out)
    except Exception as error:
        hint = "Give attach an env= that is a function which makes a new one"
        raise TypeError(f"the environment cannot be copied ({error}). {hint}") from None

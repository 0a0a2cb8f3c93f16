"""Gives the monitor a loop's optimizers to watch, and rolls out its step zero."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree

from rl_metrics_plugin.common.action_masks import RandomActions, find_mask
from rl_metrics_plugin.integrations.pytorch.optimizers import Loop, WatchedLoop
from rl_metrics_plugin.metrics.episodes import Episode, finished_episode
from rl_metrics_plugin.run.integration import EpisodeCollector, Integration
from rl_metrics_plugin.trainer.envs.steppers import autoreset_mode
from rl_metrics_plugin.updates.forward_state import Buffers
from rl_metrics_plugin.updates.watcher import LearnerReport, LearnerSetup

Infos = Sequence[Mapping[str, Any]]


class LoopIntegration(Integration):
    """The owner of the loop keeps `steps` and `is_untrained` up to date."""

    trainer: Loop
    is_untrained = False

    def __init__(self, loop: Loop, env: Any = None, act: Callable[[Any], Any] | None = None):
        super().__init__(loop)
        self.steps = 0
        self._env = env
        self._act = act
        self.watched: WatchedLoop | None = None

    def steps_sampled(self) -> int:
        return self.steps

    def watch(self, setup: LearnerSetup) -> None:
        self.watched = WatchedLoop(self.trainer, setup)
        self.watched.watcher.step = self.steps

    def refresh(self) -> None:
        assert self.watched
        self.watched.refresh()

    def reports(self) -> list[tuple[int, LearnerReport]]:
        assert self.watched
        return self.watched.reports()

    def close(self) -> None:
        assert self.watched
        self.watched.close()

    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        """Run the user's own policy, since `act` cannot be copied, and undo what that changes."""
        buffers = Buffers([self.trainer.model])
        states = [(each, each.state) for each in _generators_near(self._act, self._env)]
        try:
            with closing(own_env(self._env)) as env, torch.no_grad():
                self._play(env, collector, seed, random_actions)
        finally:
            with torch.no_grad():
                buffers.restore()
            for generator, state in states:
                generator.state = state

    def _play(self, env: Any, collector: EpisodeCollector, seed: int, random_actions: bool) -> None:
        is_vector = isinstance(env, gym.vector.VectorEnv)
        episodes = FairEpisodes(collector, env.num_envs if is_vector else 1)
        spends_step_on_reset = is_vector and autoreset_mode(env) == "nextstep"
        random = RandomActions(lambda _: env.action_space, seed)
        observation, info = env.reset(seed=seed)
        is_resetting: Any = False
        while True:
            collector.before_step()
            if random_actions:
                action = random.draw(mask=None if is_vector else find_mask(observation, info))
            else:
                assert self._act is not None
                action = tree.map_structure(_as_numpy, self._act(observation))
            observation, reward, terminated, truncated, info = env.step(action)
            ended = np.atleast_1d(np.logical_or(terminated, truncated))
            infos = _infos_by_env(info, len(ended)) if is_vector else [info]
            episodes.step(reward, ended, infos, is_real=np.logical_not(is_resetting))
            is_resetting = ended if spends_step_on_reset else False
            if not is_vector and ended[0]:
                observation, info = env.reset()


def _generators_near(act: Any, env: Any) -> list[np.random.BitGenerator]:
    """Find the NumPy generators that `act` may draw from: by a name, or through an action space."""
    holders = [env, *getattr(getattr(act, "__self__", None), "__dict__", {}).values()]
    if inspect.isfunction(act) or inspect.ismethod(act):
        with suppress(ValueError):  # A variable that it closes over is not assigned yet.
            named = inspect.getclosurevars(act)
            holders += [*named.nonlocals.values(), *named.globals.values()]
    envs = [each for each in holders if isinstance(each, gym.Env | gym.vector.VectorEnv)]
    holders += [getattr(e, n, None) for e in envs for n in ("action_space", "single_action_space")]
    holders += [each.np_random for each in holders if isinstance(each, gym.Space)]
    return [each.bit_generator for each in holders if isinstance(each, np.random.Generator)]


def own_env(env: Any, leave_out: Iterable[Any] = ()) -> Any:
    """Return a new environment from an id or a function, or else a copy of the one given.

    The copy has None in place of each object in `leave_out`.
    """
    if isinstance(env, str):
        return gym.make(env)
    if callable(env):
        return env()
    try:
        return copy.deepcopy(env, dict.fromkeys(map(id, leave_out)))
    except Exception as error:
        hint = "Give attach an env= that is a function which makes a new one"
        raise TypeError(f"the environment cannot be copied ({error}). {hint}") from None


def _as_numpy(action: Any) -> Any:
    return action.cpu().numpy()[()] if isinstance(action, torch.Tensor) else action


def _infos_by_env(info: dict[str, Any], num_envs: int) -> list[dict[str, Any]]:
    """Split a vector environment's `info`, in which `_name` says which entries of `name` hold."""

    def of_env(part: dict[str, Any], index: int) -> dict[str, Any]:
        return {
            name: of_env(values, index) if isinstance(values, dict) else values[index]
            for name, values in part.items()
            if f"_{name}" in part and part[f"_{name}"][index]
        }

    infos = (of_env(info, index) for index in range(num_envs))
    return [each.get("final_info") or each for each in infos]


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

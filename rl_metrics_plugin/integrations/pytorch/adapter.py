"""Gives the monitor a loop's optimizers to watch, and rolls out its step zero."""

import copy
import inspect
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree

from rl_metrics_plugin.common.action_masks import find_mask
from rl_metrics_plugin.core.adapter import EpisodeCollector, RandomActions, TrainerAdapter
from rl_metrics_plugin.diagnostics.forward_state import Buffers
from rl_metrics_plugin.diagnostics.messages import LearnerSetup
from rl_metrics_plugin.trainer.envs.steppers import autoreset_mode

from ..vector_episodes import FairEpisodes
from .optimizers import Loop, WatchedLoop


class LoopAdapter(TrainerAdapter):
    """The owner of the loop keeps `steps` and `is_untrained` up to date."""

    trainer: Loop
    is_untrained = False

    def __init__(self, loop: Loop, env: Any = None, act: Callable[[Any], Any] | None = None):
        super().__init__(loop)
        self.steps, self._env, self._act = 0, env, act
        self.watched: WatchedLoop | None = None

    def steps_sampled(self) -> int:
        return self.steps

    def watch(self, setup: LearnerSetup) -> WatchedLoop:
        self.watched = WatchedLoop(self.trainer, setup)
        self.watched.hooks.step = self.steps
        return self.watched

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

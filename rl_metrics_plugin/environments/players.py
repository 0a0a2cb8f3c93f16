"""Steps each kind of environment behind one interface, as agents that take turns or act at once."""

import sys
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rl_metrics_plugin.common.action_masks import MASK, find_mask
from rl_metrics_plugin.environments.layers import autoreset_mode

Agent = Hashable
ONLY_AGENT = None


class WrongReturnError(TypeError):
    """`reset` or `step` has not returned what its interface asks for."""


class View(NamedTuple):
    """What one agent has got from a reset or a step, exactly as it was returned."""

    observation: Any
    info: Any
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False


Views = dict[Agent, View]


def _unpacked(returned: Any, method: str, size: int) -> tuple[Any, ...]:
    if not isinstance(returned, tuple | list):
        raise WrongReturnError(f"{method} has returned a {type(returned).__name__}, and no tuple")
    if len(returned) != size:
        raise WrongReturnError(f"{method} has returned {len(returned)} values, and not {size}")
    return tuple(returned)


class Player:
    """Plays a single gymnasium environment. The subclasses play the other kinds."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.acting: list[Agent] = []  # Whose actions the next step takes. None at an end.

    def observation_space(self, agent: Agent) -> Any:
        return self.env.observation_space

    def action_space(self, agent: Agent) -> Any:
        return self.env.action_space

    def masks(self, view: View) -> list[Any]:
        """Return the action mask from each place that has one."""
        masks = [find_mask(view.observation, None), find_mask(None, view.info)]
        with suppress(AttributeError):
            masks.append(self.env.get_wrapper_attr("action_masks")())
        return [mask for mask in masks if mask is not None]

    def reset(self, seed: int | None) -> Views:
        observation, info = _unpacked(self.env.reset(seed=seed), "reset", 2)
        self.acting = [ONLY_AGENT]
        return {ONLY_AGENT: View(observation, info)}

    def step(self, actions: Mapping[Agent, Any]) -> Views:
        observation, *outcome, info = _unpacked(self.env.step(actions[ONLY_AGENT]), "step", 5)
        view = View(observation, info, *outcome)
        if np.any(view.terminated) or np.any(view.truncated):
            self.acting = []
        return {ONLY_AGENT: view}


class VectorPlayer(Player):
    """Plays each copy as an agent. An episode lasts until that of the first copy ends."""

    def observation_space(self, agent: Agent) -> Any:
        return self.env.single_observation_space

    def action_space(self, agent: Agent) -> Any:
        return self.env.single_action_space

    def masks(self, view: View) -> list[Any]:
        mask = find_mask(view.observation, view.info)
        return [] if mask is None else [mask]

    def reset(self, seed: int | None) -> Views:
        self.acting = list(range(self.env.num_envs))
        return self._views(*_unpacked(self.env.reset(seed=seed), "reset", 2))

    def step(self, actions: Mapping[Agent, Any]) -> Views:
        space = self.env.single_action_space
        batch = concatenate(space, list(actions.values()), create_empty_array(space, len(actions)))
        observations, *outcomes, infos = _unpacked(self.env.step(batch), "step", 5)
        views = self._views(observations, infos, *outcomes)
        has_ended = [view.terminated or view.truncated for view in views.values()]
        resets_itself = autoreset_mode(self.env) != "disabled"
        if has_ended[0] or (any(has_ended) and not resets_itself):
            self.acting = []
        return views

    def _views(self, observations: Any, infos: Any, *outcomes: Any) -> Views:
        masks = infos.get(MASK) if isinstance(infos, Mapping) else None
        return {
            index: View(
                observation,
                {} if masks is None else {MASK: masks[index]},
                *(column[index] for column in outcomes),
            )
            for index, observation in enumerate(iterate(self.env.observation_space, observations))
        }


class ParallelPlayer(Player):
    """Plays a parallel environment of PettingZoo."""

    def observation_space(self, agent: Agent) -> Any:
        return self.env.observation_space(agent)

    def action_space(self, agent: Agent) -> Any:
        return self.env.action_space(agent)

    def reset(self, seed: int | None) -> Views:
        observations, infos = _unpacked(self.env.reset(seed=seed), "reset", 2)
        views = {agent: View(each, infos.get(agent)) for agent, each in observations.items()}
        return self._with_next_agents(views, is_over=False)

    def step(self, actions: Mapping[Agent, Any]) -> Views:
        returned = _unpacked(self.env.step(actions), "step", 5)
        observations, rewards, terminations, truncations, infos = returned
        views = {
            agent: View(
                observation,
                infos.get(agent),
                rewards.get(agent, 0.0),
                terminations.get(agent, terminations.get("__all__", False)),
                truncations.get(agent, truncations.get("__all__", False)),
            )
            for agent, observation in observations.items()
        }
        is_over = bool(terminations.get("__all__") or truncations.get("__all__"))
        return self._with_next_agents(views, is_over=is_over)

    def _with_next_agents(self, views: Views, *, is_over: bool) -> Views:
        self.acting = list(self.env.agents)
        for agent in self.acting:
            if agent not in views:
                raise WrongReturnError(f"the agent {agent!r} is to act, and has no observation")
            if views[agent].terminated or views[agent].truncated:
                raise WrongReturnError(f"the agent {agent!r} has ended, and is still in env.agents")
        return {agent: views[agent] for agent in views if agent in self.env.possible_agents}


class MultiAgentPlayer(ParallelPlayer):
    """Plays a `MultiAgentEnv` of RLlib, in which each agent acts that has got an observation."""

    def observation_space(self, agent: Agent) -> Any:
        return self.env.unwrapped.get_observation_space(agent)

    def action_space(self, agent: Agent) -> Any:
        return self.env.unwrapped.get_action_space(agent)

    def _with_next_agents(self, views: Views, *, is_over: bool) -> Views:
        going_on = [name for name, view in views.items() if not (view.terminated or view.truncated)]
        self.acting = [] if is_over else going_on
        return views


class TurnPlayer(ParallelPlayer):
    """Plays a turn-based (AEC) environment of PettingZoo."""

    def reset(self, seed: int | None) -> Views:
        self.env.reset(seed=seed)
        return self._until_next_turn()

    def step(self, actions: Mapping[Agent, Any]) -> Views:
        self.env.step(actions[self.env.agent_selection])
        return self._until_next_turn()

    def _until_next_turn(self) -> Views:
        views = {}
        self.acting = []
        for agent in self.env.agent_iter(len(self.env.agents) + 1):
            observation, reward, terminated, truncated, info = self.env.last()
            views[agent] = View(observation, info, reward, terminated, truncated)
            if not (terminated or truncated):
                self.acting = [agent]
                break
            self.env.step(None)
        return views


def player_for(env: Any) -> Player | None:
    """Return None if `env` is of no known kind. A library that is not loaded has not made it."""
    kinds = (
        ("pettingzoo", "ParallelEnv", ParallelPlayer),
        ("pettingzoo", "AECEnv", TurnPlayer),
        ("ray.rllib.env.multi_agent_env", "MultiAgentEnv", MultiAgentPlayer),
    )
    if isinstance(env, VectorEnv):
        return VectorPlayer(env)
    for module, name, player in kinds:
        kind = getattr(sys.modules.get(module), name, ())
        if isinstance(env, kind) or (isinstance(env, gym.Env) and isinstance(env.unwrapped, kind)):
            return player(env)
    return Player(env) if isinstance(env, gym.Env) else None

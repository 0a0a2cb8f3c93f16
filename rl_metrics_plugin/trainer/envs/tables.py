"""Reads PettingZoo's turn-based and parallel environments in one way.

A table is one environment. After each move it says who has to act next, and who has left.
"""

import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_metrics_plugin.trainer.config import ConfigError
from rl_metrics_plugin.trainer.envs.spaces import STATE, Observations, ReadingRules, Space


class Notice(NamedTuple):
    """What one agent learns when it has to act, or when it leaves."""

    agent: Hashable
    reward: float  # All that it has earned since its last action.
    observation: Any
    info: Any
    has_left: bool
    is_terminal: bool  # It has left, and there is nothing to bootstrap from.


class TurnBasedTable:
    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> list[Notice]:
        self.env.reset(seed=seed)
        return self._notices()

    def play(self, actions: Mapping[Hashable, Any]) -> list[Notice]:
        (action,) = actions.values()
        self.env.step(action)
        return self._notices()

    def _notices(self) -> list[Notice]:
        """Step the agents that have ended, until it is the turn of one that has not."""
        env = self.env
        notices: list[Notice] = []
        while env.agents:
            agent = env.agent_selection
            if any(agent == earlier.agent for earlier in notices):
                raise ValueError(f"The agent {agent!r} has ended, so step(None) must remove it.")
            observation, reward, terminated, truncated, info = env.last()
            has_left = bool(terminated or truncated)
            is_terminal = bool(terminated) or (has_left and observation is None)
            notices.append(Notice(agent, float(reward), observation, info, has_left, is_terminal))
            if not has_left:
                break
            env.step(None)
        return notices


class ParallelTable:
    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> list[Notice]:
        observations, infos = self.env.reset(seed=seed)
        return [
            Notice(agent, 0.0, observations[agent], infos.get(agent), False, False)
            for agent in self.env.agents
        ]

    def play(self, actions: Mapping[Hashable, Any]) -> list[Notice]:
        observations, rewards, terminations, truncations, infos = self.env.step(dict(actions))
        staying = dict.fromkeys(self.env.agents)
        notices = []
        for agent in {**actions, **staying}:
            has_left = agent not in staying
            if not has_left and (terminations.get(agent) or truncations.get(agent)):
                raise ValueError(f"The agent {agent!r} has ended, so it must leave env.agents.")
            is_terminal = has_left and bool(terminations.get(agent) or agent not in observations)
            reward = float(rewards.get(agent, 0))
            observation = observations.get(agent)
            notices.append(
                Notice(agent, reward, observation, infos.get(agent), has_left, is_terminal)
            )
        return notices


def is_turn_based(env: Any) -> bool:
    return isinstance(env, getattr(sys.modules.get("pettingzoo"), "AECEnv", ()))


def is_parallel(env: Any) -> bool:
    return isinstance(env, getattr(sys.modules.get("pettingzoo"), "ParallelEnv", ()))


def possible_agents_of(env: Any) -> list[Hashable]:
    if not getattr(env, "possible_agents", None):
        raise ConfigError(
            "env has no possible_agents. List there every agent that can appear, since each"
            " needs its place in a batch from the start.",
            ("env",),
        )
    return list(env.possible_agents)


def spaces_of(env: Any, agent: Hashable) -> tuple[Space, Space]:
    return env.observation_space(agent), env.action_space(agent)


def shared_spaces(env: Any, agents: list[Hashable], policy: str) -> tuple[Space, Space]:
    """Return the observation space and the action space of the agents of one policy."""
    shared = spaces_of(env, agents[0])
    for agent in agents:
        if spaces_of(env, agent) != shared:
            raise ConfigError(
                f"The agents {agents[0]!r} and {agent!r} differ in their spaces, and so cannot"
                f" share the policy {policy!r}. Set policies and policy_mapping_fn.",
                ("policy_mapping_fn",),
            )
    return shared


def reader_for(env: Any, space: Space, rules: ReadingRules) -> Observations:
    """Return the reader of an agent's observations, with `env.state()` if the critic sees that."""
    is_key = isinstance(space, spaces.Dict) and STATE in space.spaces
    wants_state = STATE in rules.critic_only and not is_key
    return rules.reader_for(space, _state_space(env) if wants_state else None)


def _state_space(env: Any) -> Space | None:
    declared: Space | None = getattr(env, "state_space", None)
    if declared is not None:
        return declared
    env.reset(seed=0)
    try:
        state = np.asarray(env.state())
    except NotImplementedError:
        return None
    return spaces.Box(-np.inf, np.inf, state.shape)

"""Adapts PettingZoo's parallel environments to `BatchedEnv`, where each agent has one policy."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.action_masks import find_mask, flat_mask
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode, mean_info, numbers_in
from rl_metrics_plugin.trainer.envs import tables
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.spaces import ReadingRules, action_at
from rl_metrics_plugin.trainer.envs.turns import Turn


class AgentSlots:
    """Implements `PolicySlots` for the agents that share one policy.

    Every possible agent has a sequence (a fixed position in the arrays) in each environment. The
    sequence is marked `first` while its agent is absent.
    """

    active: Array | None = None

    def __init__(
        self, envs: Sequence[Any], agents: list[Hashable], policy: str, rules: ReadingRules
    ) -> None:
        self._envs = envs
        self._policy = policy
        self.observation_space, self.action_space = tables.shared_spaces(envs[0], agents, policy)
        self.places = [(index, agent) for index in range(len(envs)) for agent in agents]
        self.environments = np.array([index for index, _ in self.places])
        self.reader = tables.reader_for(envs[0], self.observation_space, rules)
        self.final_observations: dict[int, list[Array]] | None = None

    def clear(self) -> None:
        """Mark every agent as absent, with a blank observation."""
        count = len(self.places)
        self.observations = [np.stack([leaf] * count) for leaf in self.reader.blank()]
        self._given: list[tuple[Any, Any]] = [(None, None)] * count
        self.first = np.ones(count, bool)
        self.ended = np.zeros(count, bool)
        self.masks: Array | None = None

    def show(self, sequence: int, observation: Any, info: Any) -> None:
        """Write one agent's observation, and its action mask, into its sequence."""
        mask = flat_mask(find_mask(observation, info), self.action_space)
        if mask is not None and self.masks is None:
            self.masks = np.ones((len(self.places), len(mask)), bool)
        if self.masks is not None:
            self.masks[sequence] = True if mask is None else mask
        self._given[sequence] = observation, info
        state = self._envs[self.places[sequence][0]].state() if self.reader.has_state else None
        leaves = self.reader.flatten(observation, state)
        for rows, leaf in zip(self.observations, leaves, strict=True):
            rows[sequence] = leaf

    def turns(self) -> Sequence[Turn | None]:
        return [
            Turn(index, agent, self._policy, *given, self._envs[index], bool(is_first))
            if agent in self._envs[index].agents
            else None
            for (index, agent), given, is_first in zip(
                self.places, self._given, self.first, strict=True
            )
        ]


class PettingZooEnvs:
    """Steps a list of parallel environments as one `BatchedEnv`.

    As in Gymnasium's vector environments, the step after an episode's end only resets.
    """

    def __init__(self, envs: Sequence[Any], source: EnvSource) -> None:
        self._envs = envs
        self.count = len(envs)
        agents = tables.possible_agents_of(envs[0])
        self.policies = {agent: source.policies_of(agent)[0] for agent in agents}
        self.slots = {
            policy: AgentSlots(
                envs, [a for a in agents if self.policies[a] == policy], policy, source.reading
            )
            for policy in dict.fromkeys(self.policies.values())
        }
        self._sequences: list[dict[Any, int]] = [{} for _ in envs]  # Per env: agent -> sequence.
        for slots in self.slots.values():
            for sequence, (index, agent) in enumerate(slots.places):
                self._sequences[index][agent] = sequence

    def reset(self, seed: int) -> None:
        self.steps = 0
        self._finished: list[tuple[int, Episode]] = []
        self._returns: list[dict[Any, float]] = [{} for _ in self._envs]
        self._lengths = [0] * self.count
        self._last_infos: list[list[dict[str, float]]] = [[] for _ in self._envs]
        for slots in self.slots.values():
            slots.clear()
        for index, env in enumerate(self._envs):
            self._show_newcomers(index, *env.reset(seed=seed + index))

    def step(self, actions: Mapping[str, Any]) -> dict[str, tuple[Array, Array]]:
        outcomes = {}
        for policy, slots in self.slots.items():
            count = len(slots.places)
            slots.first = np.ones(count, bool)
            slots.ended = np.zeros(count, bool)
            outcomes[policy] = np.zeros(count, np.float32), np.zeros(count, bool)
        for index, env in enumerate(self._envs):
            if env.agents:
                self._step(index, actions, outcomes)
            else:
                self._show_newcomers(index, *env.reset())
        return outcomes

    def _step(
        self, index: int, actions: Mapping[str, Any], outcomes: Mapping[str, tuple[Array, Array]]
    ) -> None:
        """Step environment `index`, and write its rewards and terminations into `outcomes`."""
        env = self._envs[index]
        sequences = self._sequences[index]
        returns = self._returns[index]
        acting = {a: action_at(actions[self.policies[a]], sequences[a]) for a in env.agents}
        observations, rewards, terminations, truncations, infos = env.step(acting)
        self.steps += 1
        self._lengths[index] += 1
        staying = set(env.agents)
        for agent in acting:
            if agent in staying and (terminations.get(agent) or truncations.get(agent)):
                raise ValueError(f"The agent {agent!r} has ended, so it must leave env.agents.")
            policy = self.policies[agent]
            sequence = sequences[agent]
            slots = self.slots[policy]
            (policy_rewards, terminated) = outcomes[policy]
            slots.first[sequence] = False
            slots.ended[sequence] = agent not in staying
            policy_rewards[sequence] = rewards.get(agent, 0)
            returns[agent] = returns.get(agent, 0.0) + float(rewards.get(agent, 0))
            # With no final observation there is nothing to bootstrap from.
            is_terminal = terminations.get(agent) or agent not in observations
            terminated[sequence] = agent not in staying and is_terminal
            if not terminated[sequence]:
                slots.show(sequence, observations[agent], infos.get(agent))
            if agent not in staying:
                self._last_infos[index].append(numbers_in(infos.get(agent) or {}))
        self._show_newcomers(index, observations, infos, acting)
        if not staying:
            self._finished.append((index, self.running_episode(index)))
            self._returns[index] = {}
            self._lengths[index] = 0
            self._last_infos[index] = []

    def running_episode(self, index: int) -> Episode:
        returns = self._returns[index]
        by_agent = [(str(agent), self.policies[agent], total) for agent, total in returns.items()]
        by_policy = [entry[1:] for entry in by_agent]
        info = mean_info(self._last_infos[index])
        return Episode(sum(returns.values()), self._lengths[index], by_policy, info, by_agent)

    def _show_newcomers(
        self, index: int, observations: Mapping[Any, Any], infos: Mapping[Any, Any], known: Any = ()
    ) -> None:
        """Write the first observation of each agent in environment `index` that is not `known`."""
        for agent in self._envs[index].agents:
            if agent not in self.policies:
                raise ValueError(f"The agent {agent!r} is not among the env's possible_agents.")
            if agent not in known:
                slots = self.slots[self.policies[agent]]
                slots.show(self._sequences[index][agent], observations[agent], infos.get(agent))

    def take_finished(self) -> list[tuple[int, Episode]]:
        finished = self._finished
        self._finished = []
        return finished

    def close(self) -> None:
        for env in self._envs:
            env.close()

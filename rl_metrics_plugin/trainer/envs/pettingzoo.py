"""Adapts PettingZoo's parallel environments to `BatchedEnv`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.action_masks import find_mask, flat_mask
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode, mean_info, numbers_in
from rl_metrics_plugin.trainer.config import ConfigError
from rl_metrics_plugin.trainer.envs.spaces import Observations, action_at


class AgentSlots:
    """Implements `PolicySlots` for the agents that share one policy.

    Every possible agent has a sequence (a fixed position in the arrays) in each environment. The
    sequence is marked `first` while its agent is absent.
    """

    def __init__(self, envs: Sequence[Any], agents: Sequence[Hashable], policy: str) -> None:
        self.observation_space = envs[0].observation_space(agents[0])
        self.action_space = envs[0].action_space(agents[0])
        for agent in agents:
            agent_spaces = envs[0].observation_space(agent), envs[0].action_space(agent)
            if agent_spaces != (self.observation_space, self.action_space):
                raise ConfigError(
                    f"The agents {agents[0]!r} and {agent!r} differ in their spaces, and so cannot"
                    f" share the policy {policy!r}. Set policies and policy_mapping_fn.",
                    ("policy_mapping_fn",),
                )
        self.places = [(index, agent) for index in range(len(envs)) for agent in agents]
        self.environments = np.array([index for index, _ in self.places])
        self._observations = Observations(self.observation_space)
        self.final_observations: dict[int, list[Array]] | None = None

    def clear(self) -> None:
        """Mark every agent as absent, with a blank observation."""
        count = len(self.places)
        self.observations = [np.stack([leaf] * count) for leaf in self._observations.blank()]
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
        for rows, leaf in zip(
            self.observations, self._observations.flatten(observation), strict=True
        ):
            rows[sequence] = leaf


class PettingZooEnvs:
    """Steps a list of parallel environments as one `BatchedEnv`.

    As in Gymnasium's vector environments, the step after an episode's end only resets.
    """

    def __init__(self, envs: Sequence[Any], policy_of: Callable[[Any], str]) -> None:
        self._envs = envs
        self.count = len(envs)
        try:
            if not getattr(envs[0], "possible_agents", None):
                raise ConfigError(
                    "env has no possible_agents. List there every agent that can appear, since each"
                    " needs its place in a batch from the start.",
                    ("env",),
                )
            self.policies = {agent: policy_of(agent) for agent in envs[0].possible_agents}
            self.slots = {
                policy: AgentSlots(
                    envs, [a for a, p in self.policies.items() if p == policy], policy
                )
                for policy in dict.fromkeys(self.policies.values())
            }
        except BaseException:
            self.close()
            raise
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

"""Turn-based games whose every move and reward is known in advance."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Script(AECEnv):
    """`moves` lists who acts, and what each agent is then paid. All see the number of moves made.

    An agent in `leaves` terminates after the move of that number. In the end all others do too,
    or with `truncates` are truncated.
    """

    def __init__(self, config):
        self.moves = config["moves"]
        self.leaves = config.get("leaves", {})
        self.truncates = config.get("truncates", False)
        self.possible_agents = sorted({agent for agent, _ in self.moves})

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.t])

    def state(self):
        return np.float32([self.t, -self.t])

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = list(self.possible_agents)
        self.agent_selection = self.moves[0][0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos = {agent: {} for agent in self.agents}

    def pay(self, action):
        return self.moves[self.t][1]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        self.rewards = {each: self.pay(action).get(each, 0) for each in self.agents}
        self._accumulate_rewards()
        self.t += 1
        if self.t == len(self.moves):
            (self.truncations if self.truncates else self.terminations).update(
                dict.fromkeys(self.agents, True)
            )
            return None
        self.terminations |= {each: True for each, t in self.leaves.items() if t == self.t}
        self.agent_selection = self.moves[self.t][0]
        self._deads_step_first()
        return None


def script(*moves, **config):
    return {"env": Script, "env_config": {"moves": moves, **config}}


class Higher(Script):
    """Each of two players names 0, 1 or 2, and the higher wins. `info` forbids the 0."""

    def __init__(self, config):
        super().__init__({"moves": [("a", {}), ("b", {})]})

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset()
        self.infos = {agent: {"action_mask": np.int8([0, 1, 1])} for agent in self.agents}

    def pay(self, action):
        assert action in (1, 2)
        if self.t == 0:
            self.named = action
            return {}
        won = int(np.sign(self.named - action))
        return {"a": won, "b": -won}


class Unequal(Higher):
    """`a` earns 0 or 1, and `b` always 10."""

    def pay(self, action):
        paid = super().pay(action)
        return paid and {"a": abs(paid["a"]), "b": 10}


def low(observation):
    return 1


def high(observation, info, agent, env):
    assert (info["action_mask"][2], agent) == (1, env.agent_selection)
    return 2


def illegal(observation):
    return 0

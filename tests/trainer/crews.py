"""A PettingZoo environment whose every step is known in advance."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

SPACES = {
    "box": (spaces.Box(0, 99, (1,)), spaces.Box(-1, 1, (2,))),
    "discrete": (spaces.Discrete(99, start=1), spaces.Discrete(3)),
}


class Crew(ParallelEnv):
    """`crew` gives each agent's first step, its last, its pay per step, and its kind of spaces.

    Agents see the time, from 1. They leave by termination, but for those in `truncated`.
    """

    def __init__(self, config):
        self.crew, self.truncated = config["crew"], config.get("truncated", ())
        self.possible_agents = list(self.crew)

    def observation_space(self, agent):
        return SPACES[self.crew[agent][3]][0]

    def action_space(self, agent):
        return SPACES[self.crew[agent][3]][1]

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, []
        return self.advance([]), {}

    def advance(self, acted):
        self.agents = [a for a, (first, last, *_) in self.crew.items() if first <= self.t <= last]
        time = {"box": np.float32([self.t + 1]), "discrete": self.t + 1}
        return {agent: time[self.crew[agent][3]] for agent in {*acted, *self.agents}}

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        assert all(self.action_space(a).contains(action) for a, action in actions.items())
        self.t += 1
        observations = self.advance(actions)
        left = {agent: agent not in self.agents for agent in actions}
        terminated = {a: gone and a not in self.truncated for a, gone in left.items()}
        truncated = {a: gone and a in self.truncated for a, gone in left.items()}
        return observations, {a: self.crew[a][2] for a in actions}, terminated, truncated, {}


def crew(truncated=(), **agents):
    return {"env": Crew, "env_config": {"crew": agents, "truncated": truncated}}


# The second agent is there for one step in six.
COMINGS_AND_GOINGS = {
    **crew(a=(0, 4, 1, "box"), b=(2, 2, 10, "discrete")),
    "policies": ["a", "b"],
}

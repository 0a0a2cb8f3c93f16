"""Two agents with different spaces learn to cooperate: `python two_keys.py [FOLDER]`."""

import sys
import tempfile

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from rl_metrics_plugin import APPO, attach


class TwoKeys(ParallelEnv):
    """Both earn 1 in a step in which each turns its key to the position that it is shown."""

    def __init__(self):
        self.possible_agents = ["picker", "turner"]

    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == "picker" else spaces.Box(-1, 1, (1,))

    action_space = observation_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self.show(), {}

    def show(self):
        self.shown = {"picker": self.rng.integers(3), "turner": self.rng.uniform(-1, 1, 1)}
        return self.shown

    def step(self, actions):
        miss = {agent: np.abs(actions[agent] - self.shown[agent]).max() for agent in self.agents}
        self.steps += 1
        rewards = dict.fromkeys(self.agents, float(max(miss.values()) < 0.5))
        over = dict.fromkeys(self.agents, self.steps == 5)
        self.agents = [agent for agent in self.agents if not over[agent]]
        return self.show(), rewards, over, dict.fromkeys(over, False), {}


config = {
    "env": TwoKeys,
    "policies": ["picker", "turner"],  # Without a policy_mapping_fn, each agent plays its namesake.
    "num_workers": 0,
    "train_batch_size": 256,
    "rollout_fragment_length": 8,
    "gamma": 0,
    "seed": 0,
}
trainer = APPO(config=config)
with attach(trainer, logdir=sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="two_keys")):
    for _ in range(2):
        rl = trainer.train()["rl"]
for player, figures in {**rl["step_zero"], "trained": rl["sampling"]}.items():
    print(f"{player}: return {figures['return_mean']:.1f} of 10")

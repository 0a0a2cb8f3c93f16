"""Tiny environments whose right answers can be worked out on paper, and ways to train on them."""

from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rl_metrics_plugin import IMPALA

TINY = {
    "env": "CartPole-v1",
    "num_workers": 0,
    "num_envs_per_worker": 8,
    "rollout_fragment_length": 8,
    "train_batch_size": 64,
    "min_sample_timesteps_per_iteration": 256,
    "seed": 0,
}
# One update for each batch, with nothing scaled or adapted, so that values can be worked out.
SMALL = {
    **TINY,
    "num_sgd_iter": 1,
    "lambda_": 1.0,
    "standardize_advantages": False,
    "observation_filter": "NoFilter",
    "scale_rewards": False,
    "initial_log_std": 0,
    "lr": 0.003,
}
MINIBATCHES = {**TINY, "minibatch_size": 16, "num_epochs": 2}


@contextmanager
def trainer(kind=IMPALA, base=SMALL, **config):
    config = {**base, **config}
    built = kind(config={**config, "lr": None} if "lr_schedule" in config else config)
    try:
        yield built
    finally:
        built.stop()


def towers(count):
    return {"num_gpus": count, "_fake_gpus": True}


def learner_of(built, policy="default_policy"):
    return built._loop.towers.tower.learners[policy]


def weights(built):
    return learner_of(built).model.flat_weights().tobytes()


def stats(result):
    return result["rl"]["learner"]["default_policy"]


def value(built, observation):
    model = learner_of(built).model
    leaves = [torch.tensor(leaf[None, None]) for leaf in model.observations.flatten(observation)]
    state = torch.from_numpy(model.initial_state(1))
    return model(leaves, torch.ones(1, 1, dtype=torch.bool), state).values.item()


class Chain(gym.Env):
    """Pays `rewards` in turn whatever is done, and shows the time unless it is `blind`."""

    action_space = spaces.Discrete(2)

    def __init__(self, config):
        self.rewards, self.truncate = config["rewards"], config.get("truncate", False)
        self.blind = config.get("blind", False)
        self.observation_space = spaces.Discrete(1 if self.blind else len(self.rewards) + 1)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        over = self.t == len(self.rewards)
        ends = (False, over) if self.truncate else (over, False)
        return 0 if self.blind else self.t, self.rewards[self.t - 1], *ends, {}


class Match(gym.Env):
    """Shows one of two `observations`, and pays 1 for the entry of `actions` that goes with it.

    With `delay`, the first observation is followed by that many of the first kind.
    """

    def __init__(self, config):
        self.observation_space, self.observations = config.get("sees", (spaces.Discrete(2), [0, 1]))
        self.action_space, self.actions = config.get("does", (spaces.Discrete(2), [0, 1]))
        self.delay = config.get("delay", 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.wait = self.np_random.integers(2), self.delay
        return self.observations[self.answer], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.wait -= 1
        miss = np.abs(np.asarray(action, float) - self.actions[self.answer]).max()
        over = self.wait < 0
        return self.observations[0], over * max(0.0, 1 - miss), over, False, {}

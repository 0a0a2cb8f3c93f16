"""The task that the loops train on, with three kinds of action, and what the loops share."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

OBS_SIZE = 4
TIME_LIMIT = 25
COMPASS = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])


class Dome(gym.Env):
    """Keep a marble on top of a dome by pushing it. The episode ends when it rolls off."""

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (OBS_SIZE,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.6, 0.6, 2)
        self.velocity = self.np_random.uniform(-0.3, 0.3, 2)
        return self.observe(), {}

    def step(self, action):
        gust = self.np_random.normal(0, 0.2, 2)
        force = 0.3 * self.position + action + gust
        self.velocity = 0.95 * self.velocity + 0.1 * force
        self.position = self.position + 0.1 * self.velocity
        distance = float(np.linalg.norm(self.position))
        fallen = distance > 1
        reward = -1.0 if fallen else 1 - distance
        return self.observe(), reward, fallen, False, {}

    def observe(self):
        return np.concatenate([self.position, self.velocity]).astype(np.float32)


def dome():
    """Make the task with a continuous push."""
    return gym.wrappers.TimeLimit(Dome(), TIME_LIMIT)


def compass_dome():
    """Make the task with one choice: no push, or one of four directions."""
    space = spaces.Discrete(len(COMPASS))
    return gym.wrappers.TransformAction(dome(), lambda action: COMPASS[action], space)


def lever_dome():
    """Make the task with a choice for each axis: back, none or forward."""
    space = spaces.MultiDiscrete([3, 3])
    return gym.wrappers.TransformAction(dome(), lambda action: action - 1, space)


def tensor(values):
    """Copy values into a tensor of floats."""
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def network(inputs, outputs):
    """Make a network with one hidden layer."""
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


class Scores:
    """The returns of the episodes that have ended since the last report."""

    def __init__(self, envs):
        self.running = np.zeros(envs)
        self.finished = []

    def add(self, rewards, ended):
        ended = np.atleast_1d(ended)
        self.running += rewards
        self.finished += self.running[ended].tolist()
        self.running[ended] = 0

    def take(self):
        finished = self.finished
        self.finished = []
        return finished


class Replay:
    """A ring of transitions."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.columns = {}
        self.added = 0

    def __len__(self):
        return min(self.added, self.capacity)

    def add(self, **row):
        for name, value in row.items():
            if name not in self.columns:
                self.columns[name] = np.zeros((self.capacity, *np.shape(value)), np.float32)
            self.columns[name][self.added % self.capacity] = value
        self.added += 1

    def sample(self, generator, size):
        index = generator.integers(len(self), size=size)
        return {name: tensor(column[index]) for name, column in self.columns.items()}

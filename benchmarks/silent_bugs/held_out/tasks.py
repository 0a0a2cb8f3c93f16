"""The tasks that the held-out loops train on. Each has both terminations and a time limit."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit


class Ledge(gym.Env):
    """Walk against gusts to the right end of a ledge. The left end is a fall."""

    def __init__(self):
        self.observation_space = spaces.Box(-2, 2, (2,), np.float32)
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.5, 0.5)
        return self._next_observation(), {}

    def step(self, action):
        self.place += 0.2 * (int(action) - 1) + 0.1 * self.gust
        ended = bool(abs(self.place) > 1)
        reward = float(np.sign(self.place)) if ended else -0.02
        return self._next_observation(), reward, ended, False, {}

    def _next_observation(self):
        self.gust = self.np_random.uniform(-1, 1)
        return np.array([self.place, self.gust], np.float32)


class Docking(gym.Env):
    """Steer a point into the dock at the origin."""

    def __init__(self):
        self.observation_space = spaces.Box(-2, 2, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2)
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.place = np.clip(self.place + 0.2 * action, -2, 2)
        distance = float(np.linalg.norm(self.place))
        docked = distance < 0.25
        reward = 1.0 if docked else -0.1 * distance
        return self.place.astype(np.float32), reward, docked, False, {}


def limited(task):
    """Make a task with a limit of 20 steps, which puts its returns into `info`."""
    return RecordEpisodeStatistics(TimeLimit(task(), 20))

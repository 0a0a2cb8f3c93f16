"""Small environments. The argument `bug` switches one fault on."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from benchmarks.silent_bugs.case import Case

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])


class Rover(gym.Env):
    """Drive to a goal without leaving the field. Each step pays for the distance gained."""

    def __init__(self, bug=None):
        self.bug = bug
        bound = 1.0 if bug == "last_observation_out_of_bounds" else 2.0
        self.observation_space = spaces.Box(-bound, bound, (4,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.5, 0.5, 2)
        self.goal = self.np_random.uniform(-0.8, 0.8, 2)
        self.distance = np.linalg.norm(self.goal - self.position)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.position = self.position + 0.15 * np.clip(action, -1, 1)
        distance_before = self.distance
        distance = np.linalg.norm(self.goal - self.position)
        if self.bug != "progress_reward_always_zero":
            self.distance = distance
        reward = float(distance_before - self.distance)
        arrived = distance < 0.1
        left_field = np.abs(self.position).max() > 1
        if arrived:
            reward += 5
        if left_field:
            reward -= 5
        terminated = bool(arrived or left_field)
        out_of_time = self.time >= 40
        if self.bug == "time_limit_as_termination":
            return self.observe(), reward, terminated or out_of_time, False, {}
        return self.observe(), reward, terminated, out_of_time, {}

    def observe(self):
        return np.concatenate([self.position, self.goal]).astype(np.float32)


class Tank(gym.Env):
    """Hold a level against a random outflow. The agent sees it and its last three actions."""

    def __init__(self, bug=None):
        self.bug = bug
        self.observation_space = spaces.Box(-1, 2, (4,), np.float32)
        self.action_space = spaces.Discrete(3)
        self.history = [-1, -1, -1]

    def reset(self, *, seed=None, options=None):
        if self.bug == "seed_zero_ignored":
            seed = seed or None
        super().reset(seed=seed)
        if self.bug != "history_survives_reset":
            self.history = [-1, -1, -1]
        self.level = self.np_random.uniform(0.5, 1.5)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        generator = np.random if self.bug == "noise_from_global_generator" else self.np_random
        outflow = generator.normal(0.1, 0.02)
        self.level = np.clip(self.level + 0.1 * action - outflow, 0, 2)
        self.history = [*self.history[1:], int(action)]
        reward = -abs(float(self.level) - 1)
        return self.observe(), reward, False, self.time >= 50, {}

    def observe(self):
        return np.array([self.level, *self.history], np.float32)


class Foraging(ParallelEnv):
    """Two agents look for one piece of food. Food that is out of sight is shown at (-1, -1)."""

    def __init__(self, bug=None):
        self.metadata = {"name": "foraging"}
        self.possible_agents = ["first", "second"]
        low = 0 if bug == "marker_below_bounds" else -1
        names = self.possible_agents
        self.observation_spaces = {name: spaces.Box(low, 4, (4,), np.float32) for name in names}
        self.action_spaces = {name: spaces.Discrete(4) for name in names}
        self.generator = np.random.default_rng(0)

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.positions = {name: self.generator.integers(5, size=2) for name in self.agents}
        self.food = self.generator.integers(5, size=2)
        self.time = 0
        return self.observe(), {name: {} for name in self.agents}

    def step(self, actions):
        self.time += 1
        rewards = {}
        for name in self.agents:
            self.positions[name] = np.clip(self.positions[name] + MOVES[actions[name]], 0, 4)
            rewards[name] = float(np.array_equal(self.positions[name], self.food))
        eaten = any(rewards.values())
        out_of_time = self.time >= 25
        terminateds = dict.fromkeys(self.agents, eaten)
        truncateds = dict.fromkeys(self.agents, out_of_time)
        infos = {name: {} for name in self.agents}
        if eaten or out_of_time:
            self.agents = []
        return self.observe(), rewards, terminateds, truncateds, infos

    def observe(self):
        observations = {}
        for name, position in self.positions.items():
            in_sight = np.abs(self.food - position).max() <= 2
            food = self.food if in_sight else [-1, -1]
            observations[name] = np.array([*position, *food], np.float32)
        return observations


class Knapsack(gym.Env):
    """Pack items until none fits. The mask in `info` allows those that are left and fit."""

    def __init__(self):
        self.observation_space = spaces.Box(0, 2, (13,), np.float32)
        self.action_space = spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights = self.np_random.uniform(0.2, 0.8, 6)
        self.prices = self.np_random.uniform(0.1, 1, 6)
        self.room = 1.8
        return self.observe(), {"action_mask": self.mask()}

    def step(self, action):
        if not self.mask()[action]:
            return self.observe(), -1.0, True, False, {"action_mask": self.mask()}
        reward = float(self.prices[action])
        self.room -= self.weights[action]
        self.prices[action] = 0
        mask = self.mask()
        return self.observe(), reward, not mask.any(), False, {"action_mask": mask}

    def mask(self):
        left = self.prices > 0
        fits = self.weights <= self.room
        return (left & fits).astype(np.int8)

    def observe(self):
        return np.array([*self.weights, *self.prices, self.room], np.float32)


def faulty(env, bug, cause, source):
    """Make the case of an environment with one bug."""
    return Case(f"{env.__name__.lower()}_{bug}", cause, source, env=partial(env, bug))


def tanks():
    """Make a vector environment of right tanks."""
    return gym.vector.SyncVectorEnv([Tank] * 3)


CASES = [
    Case("rover", env=Rover),
    Case("tank_vector", env=tanks),
    Case("foraging", env=Foraging),
    Case("knapsack", env=Knapsack),
    faulty(
        Rover,
        "progress_reward_always_zero",
        "The stored distance is never updated, so the reward for progress is always zero.",
        "https://github.com/NickGeramanis/gym-navigation/issues/8",
    ),
    faulty(
        Rover,
        "last_observation_out_of_bounds",
        "The space ends where the episode fails, so the last observation lies outside it.",
        "https://github.com/openai/gym/issues/88",
    ),
    faulty(
        Rover,
        "time_limit_as_termination",
        "The time limit is reported as a termination.",
        "https://github.com/Farama-Foundation/HighwayEnv/issues/415",
    ),
    faulty(
        Tank,
        "seed_zero_ignored",
        "A seed of 0 is taken for no seed.",
        "https://github.com/automl/DACBench/issues/76",
    ),
    faulty(
        Tank,
        "history_survives_reset",
        "The first observation of an episode shows the last actions of the one before.",
        "https://github.com/automl/DACBench/issues/94",
    ),
    faulty(
        Tank,
        "noise_from_global_generator",
        "The noise comes from NumPy's global generator, which the seed does not reach.",
        "https://github.com/MaximilianB2/pc-gym/issues/44",
    ),
    faulty(
        Foraging,
        "marker_below_bounds",
        "Unseen food is marked with -1, but the observation space starts at 0.",
        "https://github.com/semitable/lb-foraging/issues/9",
    ),
]

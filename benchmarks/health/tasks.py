"""The small tasks of the health benchmark, and the wrappers that break an environment."""

import math
from collections.abc import Callable

import gymnasium as gym
import numpy as np


class Bandit(gym.Env):
    """One step. The best arm depends on the observation, and `noise` hides it in the reward."""

    def __init__(self, arms: int, noise: Callable[[float, np.random.Generator], float]) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (arms,), np.float32)
        self.action_space, self._noise = gym.spaces.Discrete(arms), noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seen = self.np_random.uniform(-1, 1, self.action_space.n).astype(np.float32)
        return self._seen, {}

    def step(self, action):
        reward = self._noise(float(action == self._seen.argmax()), self.np_random)
        return self._seen, float(reward), True, False, {}


class Catch(gym.Env):
    """A paddle on the last row of a board has to be under a falling ball."""

    observation_space = gym.spaces.Box(0, 1, (8 * 5,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def _board(self):
        board = np.zeros((8, 5), np.float32)
        board[self._row, self._ball] = board[-1, self._paddle] = 1
        return board.ravel()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._row, self._ball, self._paddle = 0, self.np_random.integers(5), 2
        return self._board(), {}

    def step(self, action):
        self._row, self._paddle = self._row + 1, min(max(self._paddle + int(action) - 1, 0), 4)
        is_over = self._row == 7
        return self._board(), float(is_over and self._ball == self._paddle), is_over, False, {}


OWN_TASKS: dict[str, Callable[[], gym.Env]] = {
    "CoinBandit": lambda: Bandit(2, lambda right, rng: rng.random() < 0.3 + 0.4 * right),
    "GaussianBandit": lambda: Bandit(5, lambda right, rng: rng.normal(right, 2)),
    "SkewedBandit": lambda: Bandit(3, lambda right, rng: rng.exponential(1 + right)),
    "HeavyTailBandit": lambda: Bandit(4, lambda right, rng: right + rng.standard_t(3)),
    "Catch": Catch,
    "MinAtarBreakout": lambda: Tampered(
        gym.make("benchmarks.minatar_ids:MinAtar/Breakout-v1"), "flattened"
    ),
}


class Tampered(gym.Wrapper):
    """Changes what an environment gives or gets. `fault` names the change."""

    def __init__(self, env: gym.Env, fault: str) -> None:
        super().__init__(gym.wrappers.FlattenObservation(env))
        self._fault, self._steps, self._rng = fault, 0, np.random.default_rng(0)
        shape = self.env.observation_space.shape
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape, np.float32)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
            self.action_space.seed(seed)
        self._first, info = self.env.reset(seed=seed, options=options)
        return self._observe(self._first), info

    def step(self, action):
        self._steps += 1
        if self._fault == "actions_ignored":
            action = self.action_space.sample()
        seen, reward, terminated, truncated, info = self.env.step(action)
        if self._fault == "endless" and (terminated or truncated):
            seen, terminated, truncated = self.env.reset()[0], False, False
        return self._observe(seen), self._pay(reward), terminated, truncated, info

    def _observe(self, seen):
        match self._fault:
            case "constant_observations":
                seen = np.ones_like(seen)
            case "stale_observations":
                seen = self._first
            case "huge_observations":
                seen = 1e5 * seen
            case "noise_for_observations":
                seen = self._rng.normal(size=seen.shape)
        return seen.astype(np.float32)

    def _pay(self, reward):
        match self._fault:
            case "no_reward":
                return 0.0
            case "reward_stops" if self._steps > 1000:
                return 0.0
            case "nan_reward" if self._steps == 1500:
                return math.nan
            case "huge_rewards":
                return 100 * reward
            case "jackpot":
                return reward + 5000 * (self._rng.random() < 2e-5)
        return reward


def make(task: str, fault: str | None, config: object = None) -> gym.Env:
    env = OWN_TASKS[task]() if task in OWN_TASKS else gym.make(task)
    return Tampered(env, fault) if fault else env

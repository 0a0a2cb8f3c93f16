"""Three environments: one with a mask, one vectorized by hand, and one with several agents."""

from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv

from benchmarks.silent_bugs.case import Case

STOPS = 6
KILNS = 4
FIRING_STEPS = 40
ROUNDS = 20


class Courier(gym.Env):
    """Visit each stop once, by a short route. The mask allows the stops that are still open."""

    def __init__(self, bug=None):
        self.bug = bug
        self.action_space = spaces.Discrete(STOPS + 1)  # The last action waits.
        self.observation_space = spaces.Dict(
            {
                "offsets": spaces.Box(-1, 1, (STOPS, 2), np.float32),
                "open": spaces.MultiBinary(STOPS),
            }
        )
        self.mask = np.ones(STOPS + 1, np.int8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        generator = np.random if self.bug == "layout_ignores_seed" else self.np_random
        self.stops = generator.uniform(0, 1, (STOPS, 2))
        self.position = np.full(2, 0.5)
        self.mask[:] = 1
        self.steps = 0
        return self.observe(), self.info()

    def step(self, action):
        self.steps += 1
        reward = -0.1
        if action < STOPS and self.mask[action]:
            reward = 1 - float(np.linalg.norm(self.stops[action] - self.position))
            self.position = self.stops[action].copy()
            self.mask[action] = 0
        terminated = not self.mask[:STOPS].any()
        truncated = not terminated and self.steps >= 3 * STOPS
        return self.observe(), reward, terminated, truncated, self.info()

    def observe(self):
        offsets = self.stops - self.position
        if self.bug != "offsets_in_float64":
            offsets = offsets.astype(np.float32)
        return {"offsets": offsets, "open": self.mask[:STOPS].copy()}

    def info(self):
        mask = self.mask if self.bug == "mask_array_reused" else self.mask.copy()
        return {"action_mask": mask}


class Kilns(VectorEnv):
    """Hold each kiln at its own temperature. A kiln that overheats ends its episode."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, bug=None):
        self.bug = bug
        self.num_envs = KILNS
        self.single_observation_space = spaces.Box(0, 2, (2,), np.float32)
        self.single_action_space = spaces.Discrete(3)
        self.observation_space = batch_space(self.single_observation_space, KILNS)
        self.action_space = batch_space(self.single_action_space, KILNS)
        self.heat = np.zeros(KILNS)
        self.wanted = np.zeros(KILNS)
        self.steps = np.zeros(KILNS, int)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.load(np.ones(KILNS, bool))
        self.ended = np.zeros(KILNS, bool)
        if self.bug != "clock_survives_reset":
            self.steps[:] = 0
        return self.observe(), {}

    def step(self, actions):
        draft = self.np_random.uniform(0, 0.02, KILNS)
        self.heat = 0.9 * self.heat + 0.075 * np.asarray(actions) + draft
        self.steps += 1
        terminateds = self.heat > 1
        truncateds = self.steps >= FIRING_STEPS
        rewards = np.where(terminateds, -1.0, 1 - np.abs(self.heat - self.wanted))
        self.load(self.ended)
        self.steps[self.ended] = 0
        rewards[self.ended] = 0
        terminateds[self.ended] = False
        truncateds[self.ended] = False
        self.ended = terminateds | truncateds
        return self.observe(), rewards, terminateds, truncateds, {}

    def load(self, kilns):
        self.heat[kilns] = self.np_random.uniform(0.1, 0.5, kilns.sum())
        self.wanted[kilns] = self.np_random.uniform(0.5, 0.9, kilns.sum())

    def observe(self):
        return np.stack([self.heat, self.wanted], -1).astype(np.float32)


class Auction(ParallelEnv):
    """Three bidders bid for one lot a round. Each sees its worth to them, and the recent prices."""

    metadata: ClassVar = {"name": "auction"}

    def __init__(self, bug=None, prices=[]):  # noqa: B006
        self.bug = bug
        self.prices = prices if bug == "prices_shared_by_default" else list(prices)
        self.possible_agents = ["north", "east", "west"]
        self.agents = []
        self.generator = np.random.default_rng()
        self.observation_spaces = {
            agent: spaces.Box(0, 1, (3,), np.float32) for agent in self.possible_agents
        }
        self.action_spaces = {agent: spaces.Discrete(5) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.prices.clear()
        self.round = 0
        self.offer_lot()
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        bids = {agent: int(actions[agent]) / 4 for agent in self.agents}
        price = max(bids.values())
        winners = [agent for agent in self.agents if bids[agent] == price]
        rewards = dict.fromkeys(self.agents, 0.0)
        for agent in winners:
            rewards[agent] = (self.worths[agent] - price) / len(winners)
        self.prices.append(price)
        self.round += 1
        self.offer_lot()
        observations = self.observe()
        over = self.round >= ROUNDS
        terminations = dict.fromkeys(self.agents, False)
        truncations = dict.fromkeys(self.agents, over)
        infos = {agent: {} for agent in self.agents}
        if over:
            self.agents = []
        return observations, rewards, terminations, truncations, infos

    def offer_lot(self):
        self.worths = {agent: self.generator.random() for agent in self.agents}

    def observe(self):
        recent = self.prices[-4:] or [0.0]
        market = [recent[-1], np.mean(recent)]
        return {agent: np.array([self.worths[agent], *market], np.float32) for agent in self.agents}


CASES = [
    Case("courier", env=Courier),
    Case("kilns", env=Kilns),
    Case("sealed_auction", env=Auction),
    Case(
        "courier_offsets_in_float64",
        "An observation is returned in float64, but its space says float32.",
        "https://github.com/MyoHub/myosuite/pull/205",
        env=partial(Courier, "offsets_in_float64"),
    ),
    Case(
        "courier_mask_array_reused",
        "Every step returns the same mask array, so the stored masks change afterward.",
        "https://github.com/facebookresearch/ReAgent/pull/555",
        env=partial(Courier, "mask_array_reused"),
    ),
    Case(
        "courier_layout_ignores_seed",
        "The layout is drawn from NumPy's global generator, so the seed of reset does nothing.",
        "https://github.com/Farama-Foundation/Metaworld/pull/468",
        env=partial(Courier, "layout_ignores_seed"),
    ),
    Case(
        "kilns_clock_survives_reset",
        "A call of reset leaves the step counters as they were, so the time limit comes early.",
        "https://github.com/Farama-Foundation/Gymnasium/issues/885",
        env=partial(Kilns, "clock_survives_reset"),
    ),
    Case(
        "sealed_auction_prices_shared_by_default",
        "The history is a mutable default argument, so all instances write to the same list.",
        "https://github.com/Kaggle/kaggle-environments/issues/156",
        env=partial(Auction, "prices_shared_by_default"),
    ),
]

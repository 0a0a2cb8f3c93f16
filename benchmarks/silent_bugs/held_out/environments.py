"""The held-out environments. The argument `bug` switches one fault on."""

from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from benchmarks.silent_bugs.case import Case


@dataclass
class Building:
    """The physical state of two rooms."""

    temperatures: np.ndarray = field(default_factory=lambda: np.zeros(2))


DEFAULT_BUILDING = Building()


class Heating(gym.Env):
    """Choose two set points, to keep the rooms comfortable in changing weather."""

    def __init__(self, bug=None):
        self.bug = bug
        self.building = DEFAULT_BUILDING if bug == "shared_building" else Building()
        self.action_space = spaces.Box(15, 25, (2,), np.float32)
        self.observation_space = spaces.Dict(
            {
                "rooms": spaces.Box(-20, 40, (2,), np.float64),
                "outside": spaces.Box(-20, 40, (1,), np.float64),
            }
        )
        self.hour = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.building.temperatures = self.np_random.uniform(16, 24, 2)
        self.outside = self.np_random.uniform(0, 15)
        if self.bug != "clock_not_reset":
            self.hour = 0
        return self._observation(), {}

    def step(self, action):
        set_points = np.clip(action, 15, 25)
        if self.bug == "default_set_points":
            set_points = np.full(2, 20.0)
        self.hour += 1
        self.outside = np.clip(self.outside + self.np_random.normal(0, 0.5), -10, 30)
        rooms = self.building.temperatures
        heat = 0.5 * np.maximum(set_points - rooms, 0)
        rooms += heat + 0.1 * (self.outside - rooms)
        cost = np.abs(rooms - 21).mean() + 0.1 * heat.sum()
        return self._observation(), -float(cost), False, self.hour >= 48, {}

    def _observation(self):
        rooms = self.building.temperatures
        if self.bug != "live_array":
            rooms = rooms.copy()
        return {"rooms": rooms, "outside": np.array([self.outside])}


class Tiles(gym.Env):
    """Slide and merge tiles on a small board. A move is legal if it changes the board."""

    def __init__(self, bug=None):
        self.bug = bug
        self.observation_space = spaces.Box(0, 12, (3, 3), np.int64)
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros((3, 3), np.int64)
        self._add_tile()
        self._add_tile()
        return self.board.copy(), {}

    def step(self, action):
        board, score = self._slide(int(action))
        if np.array_equal(board, self.board):
            # An illegal move loses the game.
            return board, -1.0, True, False, {}
        self.board = board
        self._add_tile()
        stuck = not any(self._changes_board(direction) for direction in range(4))
        return self.board.copy(), score, stuck, False, {}

    def action_masks(self):
        if self.bug == "loose_mask":
            return np.array([self._has_room(direction) for direction in range(4)])
        return np.array([self._changes_board(direction) for direction in range(4)])

    def _changes_board(self, direction):
        board, _ = self._slide(direction)
        return not np.array_equal(board, self.board)

    def _has_room(self, direction):
        # An empty cell counts, even if no tile can slide into it.
        return bool((self.board == 0).any()) or self._changes_board(direction)

    def _slide(self, direction):
        result = np.zeros_like(self.board)
        score = 0.0
        for index, row in enumerate(np.rot90(self.board, direction)):
            waiting = [tile for tile in row if tile]
            placed = []
            while waiting:
                tile = waiting.pop(0)
                if waiting and waiting[0] == tile:
                    waiting.pop(0)
                    tile += 1
                    score += 2.0**tile
                placed.append(tile)
            result[index, : len(placed)] = placed
        return np.rot90(result, -direction).copy(), float(score)

    def _add_tile(self):
        cell = self.np_random.choice(np.flatnonzero(self.board == 0))
        self.board.flat[cell] = 1


class Tag(ParallelEnv):
    """A cat chases a mouse from the opposite corner. The masks forbid walking into a wall."""

    SIZE = 4
    STEPS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))

    def __init__(self, bug=None):
        self.bug = bug
        self.metadata = {"name": "tag"}
        self.possible_agents = ["cat", "mouse"]
        self.observation_spaces = {}
        self.action_spaces = {}
        for agent in self.possible_agents:
            board = spaces.Box(0, 1, (2, self.SIZE, self.SIZE), np.int8)
            mask = spaces.MultiBinary(5)
            self.observation_spaces[agent] = spaces.Dict(
                {"observation": board, "action_mask": mask}
            )
            self.action_spaces[agent] = spaces.Discrete(5)

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        self.cells = {"cat": np.zeros(2, int), "mouse": np.full(2, self.SIZE - 1)}
        self.board = np.zeros((2, self.SIZE, self.SIZE), np.int8)
        self.turn = 0
        observations = self._observations()
        if self.bug == "first_masks":
            observations["cat"]["action_mask"] = np.array([1, 0, 1, 1, 0], np.int8)
            observations["mouse"]["action_mask"] = np.array([1, 1, 0, 0, 1], np.int8)
        return observations, {"cat": {}, "mouse": {}}

    def step(self, actions):
        for agent, action in actions.items():
            if self._mask(agent)[action]:
                self.cells[agent] += self.STEPS[action]
        self.turn += 1
        caught = np.array_equal(self.cells["cat"], self.cells["mouse"])
        late = self.turn >= 30
        rewards = {"cat": float(caught), "mouse": -float(caught)}
        terminations = {"cat": caught, "mouse": caught}
        truncations = {"cat": late, "mouse": late}
        if caught or late:
            self.agents = []
        return self._observations(), rewards, terminations, truncations, {"cat": {}, "mouse": {}}

    def _mask(self, agent):
        reached = self.cells[agent] + np.array(self.STEPS)
        inside = (reached >= 0) & (reached < self.SIZE)
        return inside.all(axis=1).astype(np.int8)

    def _observations(self):
        self.board[:] = 0
        for layer, (row, column) in enumerate(self.cells.values()):
            self.board[layer, row, column] = 1
        observations = {}
        for agent in self.possible_agents:
            board = self.board if self.bug == "live_board" else self.board.copy()
            observations[agent] = {"observation": board, "action_mask": self._mask(agent)}
        return observations


CASES = [
    Case("heating", env=Heating),
    Case("tiles", env=Tiles),
    Case("tag", env=Tag),
    Case(
        "heating_ignores_actions",
        "The simulator runs on its default set points, whatever the action is.",
        "https://github.com/ugr-sail/sinergym/issues/492",
        env=partial(Heating, "default_set_points"),
    ),
    Case(
        "heating_returns_live_array",
        "One part of the observation is the simulator's own array, which later steps change.",
        "https://github.com/google-deepmind/dm_control/issues/34",
        env=partial(Heating, "live_array"),
    ),
    Case(
        "heating_shares_building",
        "All instances use one default building, so a step in one changes the others.",
        "https://github.com/benelot/pybullet-gym/pull/61",
        env=partial(Heating, "shared_building"),
    ),
    Case(
        "heating_clock_not_reset",
        "The step counter survives a reset, so each episode after the first ends at once.",
        "https://github.com/MartinThoma/banana-gym/issues/4",
        env=partial(Heating, "clock_not_reset"),
    ),
    Case(
        "tiles_mask_allows_illegal_move",
        "The mask allows a slide that moves no tile, which the rules forbid.",
        "https://github.com/sotetsuk/pgx/pull/1049",
        env=partial(Tiles, "loose_mask"),
    ),
    Case(
        "tag_first_masks_wrong",
        "The masks at reset allow a move into a wall, and forbid a legal one.",
        "https://github.com/Farama-Foundation/PettingZoo/issues/1302",
        env=partial(Tag, "first_masks"),
    ),
    Case(
        "tag_returns_live_board",
        "The board is handed out without a copy, so the old and the new observation are equal.",
        "https://github.com/MultiAgentLearning/playground/pull/234",
        env=partial(Tag, "live_board"),
    ),
]

"""Kuhn poker, and the exact or scripted players by which the self-play benchmark judges."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

PASS, BET = 0, 1
_PAYOFFS = {(0, 0): 1, (1, 1): 2, (0, 1, 1): 2}  # Of a showdown, by the moves before it.
_FOLDS = {(1, 0): 1, (0, 1, 0): -1}  # The first player's payoff.
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]

Moves = tuple[int, ...]


def kuhn_payoff(cards: tuple[int, ...], moves: Moves) -> int | None:
    """Return the first player's payoff, or None if the hand goes on."""
    if moves in _PAYOFFS:
        return _PAYOFFS[moves] if cards[0] > cards[1] else -_PAYOFFS[moves]
    return _FOLDS.get(moves)


def kuhn_observation(card: int, moves: Moves) -> np.ndarray:
    observation = np.zeros(9, np.int8)
    observation[card] = 1
    for number, move in enumerate(moves):
        observation[3 + 2 * number + move] = 1
    return observation


class KuhnPoker(AECEnv):
    """Three cards, an ante of 1, and one bet of 1 (Kuhn 1950)."""

    metadata: ClassVar = {"name": "kuhn_poker"}
    possible_agents: ClassVar = ["first", "second"]

    def __init__(self) -> None:
        self._rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.MultiBinary(9)

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._cards = tuple(self._rng.permutation(3).tolist())
        self._moves: Moves = ()
        self.agents = list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> np.ndarray:
        return kuhn_observation(self._cards[self.possible_agents.index(agent)], self._moves)

    def step(self, action: int | None) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._moves += (int(action),)
        self.agent_selection = self.possible_agents[len(self._moves) % 2]
        payoff = kuhn_payoff(self._cards, self._moves)
        if payoff is not None:
            self.rewards = {"first": payoff, "second": -payoff}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def kuhn_exploitability(probabilities: Callable[[np.ndarray], Any]) -> float:
    """Return what a best response wins per hand, as the mean over both seats."""

    def best_value(seat: int, card: int, moves: Moves, reach: dict[int, float]) -> float:
        """`reach` has the probability of each card of the other player, and of these moves."""
        hands = {other: (other, card) if seat else (card, other) for other in reach}
        payoffs = {other: kuhn_payoff(cards, moves) for other, cards in hands.items()}
        if None not in payoffs.values():
            return (-1) ** seat * sum(reach[other] * payoffs[other] for other in reach)
        if len(moves) % 2 == seat:
            return max(best_value(seat, card, (*moves, move), reach) for move in (PASS, BET))
        total = 0.0
        for move in (PASS, BET):
            further = {
                other: share * probabilities(kuhn_observation(other, moves))[move]
                for other, share in reach.items()
            }
            total += best_value(seat, card, (*moves, move), further)
        return total

    values = (
        best_value(seat, card, (), {other: 1 / 6 for other in range(3) if other != card})
        for seat, card in itertools.product(range(2), range(3))
    )
    return sum(values) / 2


@functools.cache
def _minimax(mine: frozenset[int], theirs: frozenset[int]) -> int:
    """Return the value of a tic-tac-toe position for the player to move."""
    if any(theirs.issuperset(line) for line in _LINES):
        return -1
    free = set(range(9)) - mine - theirs
    return max((-_minimax(theirs, mine | {square}) for square in free), default=0)


def lost_lines(act: Callable[[dict[str, np.ndarray]], int], *, begins: bool) -> tuple[int, int]:
    """Play tic-tac-toe against every sequence of minimax moves. Return the losses and the games."""

    def after_our_move(ours: frozenset[int], theirs: frozenset[int]) -> list[int]:
        free = set(range(9)) - ours - theirs
        if not free or any(ours.issuperset(line) for line in _LINES):
            return [0]
        best = [s for s in free if -_minimax(ours, theirs | {s}) == _minimax(theirs, ours)]
        return [lost for square in best for lost in before_our_move(ours, theirs | {square})]

    def before_our_move(ours: frozenset[int], theirs: frozenset[int]) -> list[int]:
        has_lost = any(theirs.issuperset(line) for line in _LINES)
        if has_lost or len(ours | theirs) == 9:
            return [int(has_lost)]
        planes = np.array(
            [[square in side for side in (ours, theirs)] for square in range(9)], np.int8
        )
        observation = {
            "observation": planes.reshape(3, 3, 2),
            "action_mask": 1 - planes.sum(1, np.int8),
        }
        return after_our_move(ours | {int(act(observation))}, theirs)

    games = (before_our_move if begins else after_our_move)(frozenset(), frozenset())
    return sum(games), len(games)


def win_or_block(observation: dict[str, np.ndarray]) -> int:
    """Play Connect Four: take a win, or else block a loss, or else move at random."""
    planes = observation["observation"]
    legal = np.flatnonzero(observation["action_mask"]).tolist()
    rows = 5 - planes.sum((0, 2))
    for side in (0, 1):
        for column in legal:
            if _connects_four(planes[..., side], int(rows[column]), column):
                return column
    return random.choice(legal)


def _connects_four(stones: np.ndarray, row: int, column: int) -> bool:
    def run(down: int, right: int) -> int:
        for length in range(3):
            r, c = row + (length + 1) * down, column + (length + 1) * right
            if not (0 <= r < 6 and 0 <= c < 7 and stones[r, c]):
                return length
        return 3

    return any(run(r, c) + run(-r, -c) >= 3 for r, c in ((0, 1), (1, 0), (1, 1), (1, -1)))

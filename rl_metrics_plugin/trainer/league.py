"""Measures progress in a competitive game, where the return of training says nothing.

A match pits the policy against a random player, and against the latest of its own snapshots. The
policy then joins the snapshots, with the rating that those games have given it.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.trainer.envs.scripted import RandomOpponent
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.turns import OPPONENT

MOST_SNAPSHOTS = 8
RIVALS = 3  # The snapshots in a match. Each plays a quarter as many games as the random player.

_MOVES_AGAINST_RANDOM = 6000
_FEWEST_GAMES = 32
_MOST_GAMES = 128
_TRAINING_PER_MATCH = 10  # In moves, for each move of the last match.
_ELO_SCALE = 400 / math.log(10)
_RATING_NOISE = 100  # One rating is this much below another of the same weights about once in 50.


class Snapshot(NamedTuple):
    step: int
    rating: float
    weights: Mapping[str, Array]  # The flat weights of each policy.


@dataclass
class League:
    """The snapshots of a run, the oldest first. A checkpoint holds all of it."""

    snapshots: list[Snapshot] = field(default_factory=list)
    peak_rating: float = -math.inf
    largest_margin: float = 0.0
    next_match_step: int = 0

    def rating_from(self, games: Sequence[tuple[float, Sequence[Episode]]]) -> float:
        """Return the rating for games against opponents with these ratings, or NaN without any.

        A game scores from 0 to 1 by its margin, so that in poker the stakes count.
        """
        margins = [(rating, e.margin) for rating, own in games for e in own if e.margin is not None]
        if not margins or not np.isfinite(margins).all():
            return math.nan
        ratings, won = np.transpose(margins)
        largest = max(self.largest_margin, np.abs(won).max())
        return performance_rating(ratings, 0.5 + won / (2 * largest or 1))

    def is_near_peak(self, rating: float) -> bool:
        return rating >= self.peak_rating - _RATING_NOISE

    def add(self, snapshot: Snapshot, episodes: Sequence[Episode]) -> None:
        """Take in a match. The snapshots that are kept stay evenly spread over the run."""
        moves = sum(episode.length or 0 for episode in episodes)
        self.next_match_step = snapshot.step + _TRAINING_PER_MATCH * moves
        are_finite = all(np.isfinite(flat).all() for flat in snapshot.weights.values())
        if math.isnan(snapshot.rating) or not are_finite:
            return
        self.largest_margin = max(self.largest_margin, *(abs(e.margin or 0) for e in episodes))
        self.peak_rating = max(self.peak_rating, snapshot.rating)
        self.snapshots.append(snapshot)
        if len(self.snapshots) > MOST_SNAPSHOTS:
            steps = np.array([each.step for each in self.snapshots])
            del self.snapshots[1 + int(np.argmin(steps[2:] - steps[:-2]))]

    def state(self) -> dict[str, Any]:
        snapshots = [
            (step, rating, {policy: torch.tensor(flat) for policy, flat in weights.items()})
            for step, rating, weights in self.snapshots
        ]
        return {**vars(self), "snapshots": snapshots}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "League":
        snapshots = [
            Snapshot(step, rating, {policy: flat.numpy() for policy, flat in weights.items()})
            for step, rating, weights in state["snapshots"]
        ]
        return cls(**{**state, "snapshots": snapshots})


def performance_rating(ratings: Array, scores: Array) -> float:
    """Return the Elo rating at which the expected score against `ratings` is that of the games.

    One draw against the strongest opponent is added, which keeps it finite after only wins.
    """
    ratings = np.append(ratings, ratings.max())
    total = scores.sum() + 0.5
    low = ratings.min() - 2000
    high = ratings.max() + 2000
    while high - low > 0.01:
        middle = (low + high) / 2
        expected = np.sum(1 / (1 + np.exp((ratings - middle) / _ELO_SCALE)))
        if expected < total:
            low = middle
        else:
            high = middle
    return float((low + high) / 2)


def games_against_random(lengths: Sequence[int]) -> int:
    """Return how many games a match has against the random player, given recent games' lengths."""
    games = _MOVES_AGAINST_RANDOM / fmean(lengths) if lengths else 0
    return 8 * round(min(max(games, _FEWEST_GAMES), _MOST_GAMES) / 8)  # So that seats come even.


def against_random(env: EnvSource, trained: Sequence[str]) -> EnvSource:
    """Return the environment of a match. A policy that is not trained gives up its seat."""
    agents = {
        agent: [policy for policy in env.policies_of(agent) if policy in trained] or OPPONENT
        for agent in env.agents
    }
    return dataclasses.replace(
        env, policy_of=agents.__getitem__, draw_policy=None, opponent=RandomOpponent
    )

"""Finds out how an environment punishes an illegal action, and whether its mask allows any."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.common.nested import flatten, scalar
from rl_metrics_plugin.environments.episodes import Budget, Referee, is_same
from rl_metrics_plugin.environments.players import ONLY_AGENT, Player, View
from rl_metrics_plugin.health.invariants import Violation

_FORBIDDEN_SHARE = 0.1  # Of the steps in which the mask forbids anything.
_FEWEST_FORBIDDEN = 10
_FEWEST_PUNISHED = 3


class _Move(NamedTuple):
    action: int
    was_allowed: bool
    reward: float
    is_terminal: bool
    has_changed: bool  # The observation, apart from its mask.

    @property
    def outcome(self) -> tuple[float, bool, bool]:
        return self.reward, self.is_terminal, self.has_changed


def check_masks(referee: Referee, budget: Budget) -> Iterator[Violation]:
    """An environment that raises on a forbidden action has nothing to compare with."""
    player = referee.player
    if type(player) is not Player or not isinstance(player.env.action_space, spaces.Discrete):
        return
    try:
        moves = list(_moves(player, budget))
    except Exception:
        return
    forbidden = Counter(move.outcome for move in moves if not move.was_allowed)
    if len(forbidden) != 1 or forbidden.total() < _FEWEST_FORBIDDEN:
        return
    (punishment,) = forbidden
    reward, _, has_changed = punishment
    effective = [move for move in moves if move.has_changed]
    usual = min((move.reward for move in effective if not move.is_terminal), default=reward)
    if has_changed or reward >= usual:
        return  # Chance may also keep a legal action from having an effect.

    # An action that never changes anything is meant to wait, or to give up.
    can_change = {move.action for move in effective}
    allowed = [move for move in moves if move.was_allowed and move.action in can_change]
    punished = [move for move in allowed if move.outcome == punishment]
    if len(punished) >= _FEWEST_PUNISHED:
        seen = (
            f"Forbidden actions change nothing, and get a reward of {reward:.4g}. So did"
            f" {len(punished):,} of {len(allowed):,} that the mask had allowed, such as action"
            f" {punished[0].action}."
        )
        yield Violation("illegal_mask", seen, referee.location("action_masks", "step"))


def _moves(player: Player, budget: Budget) -> Iterator[_Move]:
    """Play random actions, of which a few are forbidden ones."""
    generator = np.random.default_rng(0)
    view = player.reset(0)[ONLY_AGENT]
    while budget.is_left:
        budget.steps -= 1
        is_allowed = np.ravel(player.masks(view)[0]).astype(bool)
        is_legal = bool(is_allowed.all() or generator.random() > _FORBIDDEN_SHARE)
        index = generator.choice(np.flatnonzero(is_allowed == is_legal))
        action = int(player.env.action_space.start + index)
        before = copy.deepcopy(_without_mask(view))
        view = player.step({ONLY_AGENT: action})[ONLY_AGENT]
        has_changed = not all(map(is_same, before, _without_mask(view)))
        yield _Move(action, is_legal, scalar(view.reward) or 0, bool(view.terminated), has_changed)
        if not player.acting:
            view = player.reset(None)[ONLY_AGENT]


def _without_mask(view: View) -> list[object]:
    leaves = flatten({"observation": view.observation})
    return [leaf for name, leaf in leaves.items() if not name.endswith(MASK)]

"""Finds out what kind of game an environment with several agents is, by playing it at random."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rl_metrics_plugin.trainer.envs.batched import BatchedEnv, as_batched
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.tables import is_turn_based
from rl_metrics_plugin.trainer.sampling.rollout import uniform_actions
from rl_metrics_plugin.updates.forward_state import generators_restored

_EPISODES = 20
# The most steps and seconds of one round of episodes, by whether the user has asked for self-play.
_LIMITS = {False: (2000, 2), True: (10_000, 8)}
_TELLING_EPISODES = 3
_REPEATS = 8  # Of one episode with other seeds. Three cards are dealt alike 1 time in 6**8.


@dataclass(frozen=True)
class GameTraits:
    """A trait that the episodes have not shown is False."""

    is_zero_sum: bool = False
    is_cooperative: bool = False  # All agents get the same return, which is not always the same.
    has_fixed_winner: bool = False  # One agent always earns most, and not at the others' cost.
    is_turn_based: bool = False
    is_board_game: bool = False  # It is turn-based, and nothing in it is left to chance.
    length: float = 0  # The mean number of moves.
    players: int = 2


class _Played(NamedTuple):
    returns: tuple[float, ...]  # Of each agent.
    observations: tuple[int, ...]  # A hash for each step.


def traits_of(env: EnvSource, *, looks_closely: bool) -> GameTraits:
    """Without `looks_closely`, stop as soon as the game is known not to be zero-sum."""
    episodes: list[_Played] = []
    repeats: list[_Played] = []
    takes_turns = False
    limits = _LIMITS[looks_closely]
    alone = dataclasses.replace(env, opponent=None)
    # An environment that raises will do so in training too, where that is reported.
    with generators_restored(), suppress(Exception):
        built = alone.build(1)
        with closing(as_batched(built, alone)) as envs:
            takes_turns = isinstance(built, list) and is_turn_based(built[0])
            for episode in _play(envs, [(seed, seed) for seed in range(_EPISODES)], *limits):
                episodes.append(episode)
                if not (looks_closely or _adds_up_to_zero(episode.returns)):
                    break
            if looks_closely and takes_turns:
                repeats += _play(envs, [(seed, 0) for seed in range(_REPEATS + 1)], *limits)

    returns = [episode.returns for episode in episodes]
    are_shared = all(len(set(each)) == 1 for each in returns)
    return GameTraits(
        is_zero_sum=sum(map(any, returns)) >= _TELLING_EPISODES
        and all(map(_adds_up_to_zero, returns)),
        is_cooperative=len(returns) >= _TELLING_EPISODES and are_shared and len(set(returns)) > 1,
        has_fixed_winner=len(episodes) == _EPISODES and _has_fixed_winner(returns),
        is_turn_based=takes_turns,
        is_board_game=bool(episodes)
        and len(repeats) >= _TELLING_EPISODES
        and len(set(repeats)) == 1,
        length=fmean(len(episode.observations) for episode in episodes) if episodes else 0,
        players=len(env.agents),
    )


def _play(
    envs: BatchedEnv, seeds: Sequence[tuple[int, int]], most_steps: int, seconds: float
) -> Iterator[_Played]:
    """Yield an episode for each seed of the environment and of the actions, while time lasts."""
    deadline = time.monotonic() + seconds
    steps = 0
    for env_seed, action_seed in seeds:
        envs.reset(env_seed)
        draw = uniform_actions(envs, action_seed)
        seen = []
        while not (finished := envs.take_finished()):
            steps += 1
            if steps > most_steps or time.monotonic() > deadline:
                return
            leaves = (leaf for slots in envs.slots.values() for leaf in slots.observations)
            seen.append(hash(tuple(leaf.tobytes() for leaf in leaves)))
            envs.step({policy: draw(policy) for policy in envs.slots})
        ((_, episode),) = finished
        yield _Played(tuple(total for _, _, total in episode.agent_returns), tuple(seen))


def _has_fixed_winner(returns: Sequence[Sequence[float]]) -> bool:
    winners = {tuple(total == max(each) for total in each) for each in returns}
    totals = [sum(each) for each in returns]
    return len(winners) == 1 and not math.isclose(min(totals), max(totals), abs_tol=1e-6)


def _adds_up_to_zero(returns: Sequence[float]) -> bool:
    return abs(sum(returns)) <= 1e-6 * sum(map(abs, returns))

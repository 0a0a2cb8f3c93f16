"""Decides whether one config is better than others, from the order of their seeds alone.

The test is Mann and Whitney's. It assumes nothing about the shape of the returns, so it holds for
seeds that either learn or fail, and for seeds that have no value at all.

Among k configs, one is called better than a rival only if it beats, at a level of 5% / k, each pool
of that rival with its other closest rivals. One of those pools is that of all its equals. So each
config wrongly beats an equal in at most 5% / k of all sweeps, and any of them in at most 5%.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array

LEVEL = 0.05
MOST_SEEDS = 100

Interval = tuple[float, float]

_POWER = 0.8
_FAR_FROM_SETTLED = 0.5  # Above this p-value, it is not worth working out what ties do to it.
_MOST_EXACT = 20  # Seeds of the smaller side. Beyond that, the normal curve fits well.


def p_values(standings: Sequence[Sequence[Any]], losses: Sequence[Array]) -> list[float]:
    """Return the leader's p-value against each rival, allowing for the number of configs.

    Args:
        standings: For the leader and then each rival, a value for each seed. Higher is better.
        losses: For each rival, an array of [leader's seeds, rival's seeds]. It is 1 where the
            leader's seed loses, 0.5 for a tie, and 0 where it wins.
    """
    leader, *rivals = standings
    closest_first = sorted(range(len(rivals)), key=lambda rival: -losses[rival].mean())
    found = []
    for rival in range(len(rivals)):
        lost = 0.0
        pool = Counter(leader)
        highest = 0.0
        for other in [rival, *(each for each in closest_first if each != rival)]:
            lost += float(losses[other].sum())
            pool.update(rivals[other])
            chance = _chance_of_so_few(lost, len(leader), pool.total() - len(leader))
            has_ties = len(pool) < pool.total() and len(leader) <= _MOST_EXACT
            if has_ties and chance * len(standings) < _FAR_FROM_SETTLED:
                ties = tuple(pool[each] for each in sorted(pool, reverse=True))
                chance = _chance_with_ties(round(2 * lost), len(leader), ties)
            highest = max(highest, chance * len(standings))
            if highest >= 1:
                break
        found.append(min(highest, 1.0))
    return found


@functools.lru_cache(maxsize=1024)
def _chance_with_ties(half_losses: int, seeds: int, ties: tuple[int, ...]) -> float:
    """Count the ways to deal out the places, of which `ties` are shared, from the top down."""
    ways = np.zeros((seeds + 1, half_losses + 1))  # By the leader's places, and their half losses.
    ways[0, 0] = 1
    above = 0
    for size in ties:
        after = np.zeros_like(ways)
        for placed in np.flatnonzero(ways.any(1)).tolist():
            for own in range(min(size, seeds - placed) + 1):
                cost = own * (2 * (above - placed) + size - own)
                kept = ways[placed, : max(half_losses + 1 - cost, 0)]
                after[placed + own, cost:] += float(math.comb(size, own)) * kept
        ways = after
        above += size
    return float(ways[seeds].sum() / math.comb(above, seeds))


def _chance_of_so_few(losses: float, seeds: int, rivals: int) -> float:
    """Return the chance that equal seeds lose at most so many pairings, if none are tied."""
    fewer, more = sorted((seeds, rivals))
    if fewer > _MOST_EXACT:
        deviation = math.sqrt(fewer * more * (fewer + more + 1) / 12)
        return NormalDist(fewer * more / 2, deviation).cdf(math.ceil(losses) + 0.5)
    chances = _cumulative_chances(fewer, more)
    return float(chances[math.ceil(losses)]) if math.ceil(losses) < len(chances) else 1.0


@functools.cache
def _cumulative_chances(fewer: int, more: int) -> Array:
    """Count the orders with each number of losses up to half, as a Gaussian binomial's terms."""
    orders = np.zeros(fewer * more // 2 + 1)
    orders[0] = 1
    for factor in range(1, fewer + 1):  # Multiply by (1 - q^(more + factor)) / (1 - q^factor).
        orders[more + factor :] -= orders[: -(more + factor)].copy()
        for start in range(factor):
            orders[start::factor] = orders[start::factor].cumsum()
    chances: Array = orders.cumsum() / math.comb(fewer + more, fewer)
    return chances


def fewest_seeds(configs: int) -> int:
    """Return the seeds per config below which no outcome could settle anything."""
    return next(n for n in range(2, MOST_SEEDS) if math.comb(2 * n, n) * LEVEL >= configs)


def seeds_to_settle(won: float, seeds: int, configs: int) -> int | None:
    """Return the seeds per config that would settle it 4 times in 5, by Noether's formula.

    `won` is the share of pairings that the leader wins. Return None beyond `MOST_SEEDS`.
    """
    if won <= 0.5:
        return None
    quantiles = sum(map(NormalDist().inv_cdf, (1 - LEVEL / configs, _POWER)))
    estimate = math.ceil(quantiles**2 / (6 * (won - 0.5) ** 2))
    needed = max(estimate, fewest_seeds(configs), seeds + 1)
    return needed if needed <= MOST_SEEDS else None


def median_interval(values: Sequence[float]) -> Interval | None:
    """Return two of the values that hold the true median at least 95% of the time, if any do."""
    ordered = sorted(values)
    outside = np.cumsum(
        [math.comb(len(ordered), n) / 2 ** len(ordered) for n in range(len(ordered))]
    )
    rank = int(np.count_nonzero(outside <= LEVEL / 2))
    return (ordered[rank - 1], ordered[-rank]) if rank else None

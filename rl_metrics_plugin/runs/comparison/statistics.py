"""Tells whether one config is better than another. The unit is the run, never the episode."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.intervals import CONFIDENCE, Interval

MOST_SEEDS = 100

_POWER = 0.8
_RESAMPLES = 2000


def corrected_confidence(groups: int) -> float:
    """Return the confidence for each difference at which all of them together have `CONFIDENCE`.

    The best group is only known afterwards, so any pair could have been compared. Bonferroni's
    correction therefore counts all pairs.
    """
    return 1 - (1 - CONFIDENCE) / max(math.comb(groups, 2), 1)


def welch_interval(a: Sequence[float], b: Sequence[float], confidence: float) -> Interval | None:
    """Return Welch's interval for mean(a) - mean(b), or None if there are too few seeds."""
    if min(len(a), len(b)) < 2:
        return None
    difference = float(np.mean(a) - np.mean(b))
    of_a, of_b = (float(np.var(values, ddof=1)) / len(values) for values in (a, b))
    if not of_a + of_b:  # Two equal seeds each, as at a task's highest return, may be chance.
        return (difference, difference) if min(len(a), len(b)) > 2 else None
    share = of_a / (of_a + of_b)
    freedom = 1 / (share**2 / (len(a) - 1) + (1 - share) ** 2 / (len(b) - 1))
    margin = float(stats.t.ppf((1 + confidence) / 2, freedom)) * math.sqrt(of_a + of_b)
    return difference - margin, difference + margin


def seeds_to_settle(a: Sequence[float], b: Sequence[float], confidence: float) -> int | None:
    """Return the seeds per config that would show the observed difference 4 times in 5.

    Return None if that takes more than `MOST_SEEDS`. Both need at least two values.
    """
    seeds = np.arange(max(min(len(a), len(b)) + 1, 3), MOST_SEEDS + 1)
    variances = np.array([np.var(a, ddof=1), np.var(b, ddof=1)])
    freedom = (seeds - 1) * (
        variances.sum() ** 2 / (variances @ variances) if variances.any() else 2
    )
    quantiles = (stats.t.ppf(share, freedom) for share in ((1 + confidence) / 2, _POWER))
    errors = np.sqrt(variances.sum() / seeds)
    enough = seeds[sum(quantiles) * errors < abs(np.mean(a) - np.mean(b))]
    return int(enough[0]) if len(enough) else None


def interquartile_mean(scores: Sequence[Array]) -> tuple[float, Interval]:
    """Pool each environment's normalized scores, as Agarwal et al. 2021 do.

    The interval is from a stratified bootstrap, which draws each environment's runs separately.
    """
    rng = np.random.default_rng(0)
    resampled = np.concatenate([rng.choice(own, (_RESAMPLES, len(own))) for own in scores], 1)
    means = stats.trim_mean(resampled, 0.25, axis=1)
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return float(stats.trim_mean(np.concatenate(scores), 0.25)), (low, high)

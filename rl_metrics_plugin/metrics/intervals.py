"""Confidence intervals for means of returns."""

import math
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95

Interval = tuple[float, float]


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Return Student's t interval for the mean, or None if there are too few finite values."""
    from scipy import stats  # Slow to import.

    if len(values) < 2 or not np.isfinite(values).all():
        return None
    mean, error = float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(len(values))
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)) * error
    return mean - margin, mean + margin

"""Notices a running normalizer whose scale a few extreme values have taken over."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array

_JUMP = 10  # Of a standard deviation, within one iteration.
_QUIET_GROWTH = 1.01  # Of the sum of squares, in an iteration that has brought no such value.
_LEAST_DEVIATION = 1e-3  # A feature that has not varied yet may begin to, by any factor.
_MOST_FEATURES = 4096

# The attributes of gymnasium's and Stable-Baselines3's wrappers, and what they scale.
_STATISTICS = {"obs_rms": "observations", "ret_rms": "returns", "return_rms": "returns"}


class Moments(NamedTuple):
    samples: float
    variance: Array


def moments_in(wrapper: Any) -> dict[str, Moments]:
    found = {}
    for attribute in _STATISTICS.keys() & vars(wrapper).keys():
        statistics = vars(wrapper)[attribute]
        by_key = statistics if isinstance(statistics, Mapping) else {"": statistics}
        for key, each in by_key.items():
            name = f"{_STATISTICS[attribute]} {key}".strip()
            found[name] = Moments(float(each.count), np.array(each.var, np.float64))
    return found


class _Tracked(NamedTuple):
    moments: Moments
    sound_deviation: Array  # From before a jump, and NaN for a feature that has had none.


class NormalizerTracker:
    """Compares each normalizer's statistics with those of the iteration before.

    A feature that has really grown goes on adding large squares. One that was poisoned adds none.
    """

    def __init__(self) -> None:
        self._tracked: dict[str, _Tracked] = {}

    def inflation(self, normalizers: Mapping[str, Moments]) -> dict[str, float]:
        """Return by what factor the worst feature of each normalizer is scaled down too far."""
        factors: dict[str, float] = {}
        for name, moments in normalizers.items():
            if moments.variance.size <= _MOST_FEATURES:
                with np.errstate(all="ignore"):
                    factors |= self._follow(name, moments)
        return factors

    def _follow(self, name: str, now: Moments) -> dict[str, float]:
        deviation = np.sqrt(now.variance.ravel())
        earlier = self._tracked.get(name)
        sound = np.full(len(deviation), np.nan)
        factors = np.ones(len(deviation))
        if earlier and 0 < earlier.moments.samples <= now.samples:
            before = earlier.moments
            was = np.sqrt(before.variance.ravel())
            has_jumped = (deviation > _JUMP * was) & (was > _LEAST_DEVIATION)
            sound = np.fmin(earlier.sound_deviation, np.where(has_jumped, was, np.nan))
            growth = now.samples * deviation**2 / (before.samples * was**2)
            is_quiet = (growth < _QUIET_GROWTH) & (now.samples > _QUIET_GROWTH**2 * before.samples)
            factors = np.where(is_quiet & np.isfinite(sound), deviation / sound, 1)
        self._tracked[name] = _Tracked(now, sound)
        worst = int(factors.argmax())
        if not factors[worst] > _JUMP:
            return {}
        return {f"{name} {worst}" if len(factors) > 1 else name: float(factors[worst])}

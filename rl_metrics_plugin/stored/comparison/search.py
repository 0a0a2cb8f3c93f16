"""Says which settings of a search have gone with a better rank, by more than chance explains."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.stored.comparison.evidence import LEVEL
from rl_metrics_plugin.stored.configs import ALGORITHM, Settings
from rl_metrics_plugin.stored.groups import RUN

_SHUFFLES = 2000
_MOST_LEVELS = 5  # Numbers with more values than this get a curve, and no mean for each.
_BEST_SHARE = 0.25


class Effect(NamedTuple):
    """`explained` is the share of the variance in rank that goes with this setting alone."""

    setting: str
    explained: float
    p_value: float
    mattered: bool
    best: list[Any]  # Its best value, or the lowest and the highest among the best configs.


def effects(configs: Sequence[Settings], ranks: Sequence[Sequence[float]]) -> list[Effect]:
    """`ranks` has those of each config's seeds, and the best configs come first."""
    keys = [key for key in configs[0] if len({repr(each.get(key)) for each in configs}) > 1]
    if {ALGORITHM, RUN} & {*keys} or any(each.keys() != configs[0].keys() for each in configs):
        return []  # One name may mean different things to two algorithms.
    levels = [len({repr(each[key]) for each in configs}) for key in keys]
    # In a grid, the other settings cancel out. Elsewhere, a config's seeds share their effects.
    if math.prod(levels) == len(configs) and len(set(map(len, ranks))) == 1:
        units = np.repeat(np.arange(len(configs)), len(ranks[0]))
        scores = np.concatenate(ranks)
    else:
        units = np.arange(len(configs))
        scores = np.array([np.mean(each) for each in ranks])
    scores = scores - scores.mean()
    if not scores.any():
        return []
    shuffled = np.random.default_rng(0).permuted(np.tile(scores, (_SHUFFLES, 1)), axis=1)

    found = []
    for key in keys:
        values = [each[key] for each in configs]
        design = _design(values)[units]
        fit = design @ np.linalg.pinv(design)
        explained = float(scores @ fit @ scores / (scores @ scores))
        by_chance = ((shuffled @ fit) * shuffled).sum(1) / (scores @ scores)
        p_value = min(len(keys) * (1 + np.sum(by_chance > explained - 1e-9)) / (_SHUFFLES + 1), 1)
        best = values[units[(fit @ scores).argmax()]]
        leading = (
            sorted(values[: math.ceil(_BEST_SHARE * len(values))]) if _is_range(values) else []
        )
        span = list(dict.fromkeys([leading[0], leading[-1]])) if leading else [best]
        found.append(Effect(key, explained, float(p_value), bool(p_value <= LEVEL), span))
    return sorted(found, key=lambda effect: (effect.p_value, -effect.explained))


def _is_range(values: Sequence[Any]) -> bool:
    are_numbers = all(type(each) in (int, float) and math.isfinite(each) for each in values)
    return are_numbers and len(set(values)) > _MOST_LEVELS


def _design(values: Sequence[Any]) -> Array:
    """Return a parabola in the order of the values, or else a column for each value."""
    if _is_range(values):
        order = np.unique(values, return_inverse=True)[1]
        return np.vander(order / order.max(), 3)
    levels = np.unique([repr(each) for each in values], return_inverse=True)[1]
    design: Array = np.eye(levels.max() + 1)[levels]
    return design

"""Reduces a policy's fetches over towers and SGD passes."""

import functools
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import (
    MAX_DEPTH,
    MAX_KEYS,
    NUMBERS,
    Array,
    KeyPath,
    TooLargeError,
    all_numbers,
    is_mapping,
    mapping_at,
    to_array,
    to_float,
)
from rl_metrics_plugin.common.public import public

from .reduce import combine, reduction_by_prefix

DEFAULT_POLICY = "default_policy"
STATS = "learner_stats"
PER_SAMPLE = "td_error"

_TOWER = re.compile(r"tower_(\d+)")


@public
class LearnerInfoBuilder:
    """Collects what policies return for their batches, and reduces it to one dict per policy.

    As in RLlib, `td_error` is concatenated, a `min_` or `max_` prefix takes the minimum or
    maximum, and all else is averaged. Unlike in RLlib, a NaN is never skipped.
    """

    def __init__(self) -> None:
        self._passes: dict[Any, list[dict[Any, Any]]] = {}

    def add_learn_on_batch_results(
        self, fetches: Mapping[Any, Any], policy_id: Any = DEFAULT_POLICY
    ) -> None:
        """Add one SGD pass of one policy, in any tower layout. `fetches` is left alone."""
        if not is_mapping(fetches):
            raise TypeError(f"fetches must be a dict, not {type(fetches).__name__}")
        reduced = reduce_towers(fetches)
        self._passes.setdefault(policy_id, []).append(reduced)

    def finalize(self) -> dict[Any, dict[Any, Any]]:
        """`{policy_id: {"learner_stats": {...}, ...}}` over every pass added so far."""
        return {policy: reduce(passes) for policy, passes in self._passes.items()}


@functools.lru_cache(maxsize=4096)
def tower_number(key: Hashable) -> int | None:
    match = _TOWER.fullmatch(key) if isinstance(key, str) else None
    return int(match[1]) if match else None


def towers_of(fetches: Mapping[Any, Any]) -> dict[int, dict[Any, Any]]:
    """Each tower's own fetches, in numeric order, from outside or inside `learner_stats`."""
    towers: dict[int, dict[Any, Any]] = {}
    for holder in (fetches, mapping_at(fetches, STATS)):
        for key, value in holder.items():
            if (number := tower_number(key)) is not None and is_mapping(value):
                own, known = without_towers(value), towers.get(number, {STATS: {}})
                towers[number] = {**known, **own, STATS: {**known[STATS], **own[STATS]}}
    return dict(sorted(towers.items()))


def reduce_towers(fetches: Mapping[Any, Any]) -> dict[Any, Any]:
    """One pass's fetches, with its towers reduced into `learner_stats`."""
    _refuse_oversized(fetches)
    shared: dict[Any, Any] = reduce([without_towers(fetches)])
    towers = towers_of(fetches)
    return _overlay(reduce(list(towers.values())), shared) if towers else shared


def _refuse_oversized(fetches: Mapping[Any, Any]) -> None:
    pending: list[tuple[KeyPath, Any]] = [((), fetches)]
    keys = 0
    while pending:
        path, branch = pending.pop()
        keys += len(branch)
        if len(path) > MAX_DEPTH or keys > MAX_KEYS:
            raise TooLargeError(
                f"{_show(path[:3])} contains itself, or is past {MAX_DEPTH} levels"
                f" or {MAX_KEYS:,} keys"
            )
        pending += [((*path, key), value) for key, value in branch.items() if is_mapping(value)]


def without_towers(fetches: Mapping[Any, Any]) -> dict[Any, Any]:
    """`fetches` less its towers, with the stats under `learner_stats` and `td_error` beside."""

    def own(holder: Mapping[Any, Any]) -> dict[Any, Any]:
        return {k: v for k, v in holder.items() if tower_number(k) is None or not is_mapping(v)}

    rest = own(fetches)
    if is_mapping(rest.get(STATS)):
        stats = own(rest[STATS])
    elif len(rest) < len(fetches):  # Beside towers, loose values are fetches and not stats.
        stats = {}
    else:
        stats = {key: rest.pop(key) for key in list(rest) if key not in _BESIDE_STATS}
    if PER_SAMPLE in stats and not isinstance(stats[PER_SAMPLE], NUMBERS):
        rest.setdefault(PER_SAMPLE, stats.pop(PER_SAMPLE))
    return {**rest, STATS: stats}


_BESIDE_STATS = frozenset({STATS, PER_SAMPLE, "custom_metrics", "model"})


def _overlay(towers: dict[Any, Any], shared: dict[Any, Any]) -> dict[Any, Any]:
    """A value for the whole batch wins over the towers' one, unless that would hide a blow-up."""
    merged = dict(towers)
    for key, value in shared.items():
        below = merged.get(key)
        if isinstance(value, dict) and isinstance(below, dict):
            merged[key] = _overlay(below, value)
        elif isinstance(below, float) and not math.isfinite(below):
            continue
        elif below is None or not (value is None or getattr(value, "size", 1) == 0):
            merged[key] = value
    return merged


def reduce(values: Sequence[Any], path: KeyPath = ()) -> Any:
    """Reduce what several towers or passes hold at `path`. Each may lack keys of the others."""
    values = [value for value in values if value is not None]
    if not values:
        return None
    name = path[-1] if path else None
    if name != PER_SAMPLE and all(isinstance(value, NUMBERS) for value in values):
        return combine(reduction_by_prefix(name), [to_float(value) for value in values])
    mappings = sum(map(is_mapping, values))
    if mappings == len(values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: reduce([v.get(key) for v in values], (*path, key)) for key in keys}
    if mappings:
        raise ValueError(f"{_show(path)} is a dict in some towers or passes, and not in others")
    arrays = [numbers for value in values if (numbers := all_numbers(value)) is not None]
    if not arrays:
        return values[-1]
    if path == (PER_SAMPLE,):
        return _concatenate(values, arrays)
    numbers = np.concatenate(arrays).tolist()
    return combine(reduction_by_prefix(name), numbers) if numbers else None


def _concatenate(values: Sequence[Any], flat: list[Array]) -> Array:
    """Join along the sample axis, keeping the dtype and other axes where all parts share them."""
    arrays = [np.atleast_1d(array) for value in values if (array := to_array(value)) is not None]
    alike = len(arrays) == len(values) and len({array.shape[1:] for array in arrays}) == 1
    return np.concatenate(arrays if alike else flat)


def _show(path: KeyPath) -> str:
    return "/".join(map(str, path))

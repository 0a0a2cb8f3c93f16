"""Combines the values that a metric takes over several updates or towers.

No reduction skips a NaN, since a NaN is usually the very thing that the user is looking for.
Fetches are the dict that a policy returns from learning on a batch. A tower is the copy of the
model that trains on one device's share of that batch.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rl_metrics_plugin.common.extension import public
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

Reduction = Literal["mean", "sum", "min", "max", "last"]

_MAX_HELD = 64  # The metrics of this many updates are folded together.

DEFAULT_POLICY = "default_policy"
STATS = "learner_stats"
PER_SAMPLE = "td_error"

_TOWER = re.compile(r"tower_(\d+)")

_BESIDE_STATS = frozenset({STATS, PER_SAMPLE, "custom_metrics", "model"})


def reduction_by_prefix(name: object) -> Reduction:
    """Return RLlib's reduction for a stat: the mean, unless it starts with `min_` or `max_`."""
    prefix = name[:4] if isinstance(name, str) else ""
    return "min" if prefix == "min_" else "max" if prefix == "max_" else "mean"


def combine(how: Reduction, values: Sequence[float], weights: Sequence[float] = ()) -> float:
    """Reduce one or more values. Only a mean uses `weights`, which are equal by default."""
    if how == "sum":
        return sum(values)
    if how == "last" or values.count(values[0]) == len(values):  # A constant stays exact.
        return values[-1]
    if how != "mean":
        return math.nan if any(map(math.isnan, values)) else {"min": min, "max": max}[how](values)
    terms = [v * w for v, w in zip(values, weights, strict=True)] if weights else values
    total = sum(terms)
    return (math.fsum(terms) if math.isfinite(total) else total) / (sum(weights) or len(values))


class Reducer:
    """Reduces the metrics of any number of updates in constant memory.

    `reduction_of` says how to reduce the metric with a given name.
    """

    def __init__(self, reduction_of: Callable[[Any], Reduction] = reduction_by_prefix) -> None:
        self._reduction_of = reduction_of
        self._held: list[Mapping[Any, float]] = []
        self._folded: dict[Any, tuple[float, int]] = {}  # Each value, and how many it stands for.

    def add(self, metrics: Mapping[Any, float]) -> None:
        """Add the metrics of one update. The caller must not change them afterwards."""
        self._held.append(metrics)
        if len(self._held) == _MAX_HELD:
            self._fold()

    def add_columns(self, columns: Mapping[Any, Sequence[float]]) -> None:
        """Add the metrics of one or more updates, with all values of each metric together."""
        self._fold()
        for name, values in columns.items():
            self._fold_in(name, values)

    def result(self) -> dict[Any, float]:
        """Return each metric, reduced over all updates so far."""
        self._fold()
        return {name: value for name, (value, _) in self._folded.items()}

    def _fold(self) -> None:
        held = self._held
        self._held = []
        for name in dict.fromkeys(itertools.chain.from_iterable(held)):
            self._fold_in(name, [metrics[name] for metrics in held if name in metrics])

    def _fold_in(self, name: Any, values: Sequence[float]) -> None:
        how = self._reduction_of(name)
        value = combine(how, values)
        count = len(values)
        if name in self._folded:
            earlier, earlier_count = self._folded[name]
            value = combine(how, [earlier, value], [earlier_count, count])
            count += earlier_count
        self._folded[name] = value, count


@public
class LearnerInfoBuilder:
    """Collects what policies return for their batches, and reduces it to one dict per policy.

    As in RLlib, `td_error` is concatenated, a `min_` or `max_` prefix takes the minimum or
    maximum, and everything else is averaged. Unlike in RLlib, a NaN is never skipped.

    Example:
        >>> builder = LearnerInfoBuilder()
        >>> for loss in (1.0, 3.0):
        ...     builder.add_learn_on_batch_results({"learner_stats": {"total_loss": loss}})
        >>> builder.finalize()
        {'default_policy': {'learner_stats': {'total_loss': 2.0}}}
    """

    def __init__(self) -> None:
        self._passes: dict[Any, list[dict[Any, Any]]] = {}

    def add_learn_on_batch_results(
        self, fetches: Mapping[Any, Any], policy_id: Any = DEFAULT_POLICY
    ) -> None:
        """Add what one policy returned for one SGD step.

        Args:
            fetches: The dict from `learn_on_batch`, which is not modified. Stats of single towers
                (the model's copies, one per device) go under `tower_<n>`, either inside or outside
                `learner_stats`.
            policy_id: The policy that was trained.

        Example:
            >>> builder = LearnerInfoBuilder()
            >>> towers = {"tower_0": {"max_q": 1.0}, "tower_1": {"max_q": 5.0}}
            >>> builder.add_learn_on_batch_results({"learner_stats": towers}, policy_id="red")
            >>> builder.finalize()
            {'red': {'learner_stats': {'max_q': 5.0}}}
        """
        if not is_mapping(fetches):
            raise TypeError(f"fetches must be a dict, not {type(fetches).__name__}")
        reduced = reduce_towers(fetches)
        self._passes.setdefault(policy_id, []).append(reduced)

    def finalize(self) -> dict[Any, dict[Any, Any]]:
        """Reduce every SGD step that was added so far. The builder keeps those steps.

        Returns:
            `{policy_id: {"learner_stats": {...}, ...}}`, the shape of `result["info"]["learner"]`.

        Example:
            >>> builder = LearnerInfoBuilder()
            >>> builder.add_learn_on_batch_results({"td_error": [0.5, -1.0]})
            >>> builder.add_learn_on_batch_results({"td_error": [2.0]})
            >>> builder.finalize()["default_policy"]["td_error"].tolist()
            [0.5, -1.0, 2.0]
        """
        return {policy: reduce(passes) for policy, passes in self._passes.items()}


@functools.lru_cache(maxsize=4096)
def tower_number(key: Hashable) -> int | None:
    """Return `n` for a key `tower_<n>`, and None for any other key."""
    match = _TOWER.fullmatch(key) if isinstance(key, str) else None
    return int(match[1]) if match else None


def towers_of(fetches: Mapping[Any, Any]) -> dict[int, dict[Any, Any]]:
    """Return each tower's fetches in numeric order, from outside or inside `learner_stats`."""
    towers: dict[int, dict[Any, Any]] = {}
    for holder in (fetches, mapping_at(fetches, STATS)):
        for key, value in holder.items():
            number = tower_number(key)
            if number is not None and is_mapping(value):
                tower = without_towers(value)
                known = towers.get(number, {STATS: {}})
                towers[number] = {**known, **tower, STATS: {**known[STATS], **tower[STATS]}}
    return dict(sorted(towers.items()))


def reduce_towers(fetches: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the fetches of one SGD step, with the towers' stats reduced into `learner_stats`."""
    _refuse_oversized(fetches)
    shared: dict[Any, Any] = reduce([without_towers(fetches)])
    towers = towers_of(fetches)
    return _overlay(reduce(list(towers.values())), shared) if towers else shared


def _refuse_oversized(fetches: Mapping[Any, Any]) -> None:
    """Raise `TooLargeError` if `fetches` is too deep, has too many keys, or contains itself."""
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
    """Return `fetches` without towers, with stats under `learner_stats` and `td_error` outside."""

    def drop_towers(holder: Mapping[Any, Any]) -> dict[Any, Any]:
        return {k: v for k, v in holder.items() if tower_number(k) is None or not is_mapping(v)}

    rest = drop_towers(fetches)
    if is_mapping(rest.get(STATS)):
        stats = drop_towers(rest[STATS])
    elif len(rest) < len(fetches):  # Beside towers, loose values are fetches and not stats.
        stats = {}
    else:
        stats = {key: rest.pop(key) for key in list(rest) if key not in _BESIDE_STATS}
    if PER_SAMPLE in stats and not isinstance(stats[PER_SAMPLE], NUMBERS):
        rest.setdefault(PER_SAMPLE, stats.pop(PER_SAMPLE))
    return {**rest, STATS: stats}


def _overlay(towers: dict[Any, Any], shared: dict[Any, Any]) -> dict[Any, Any]:
    """Merge the values for the whole batch over the values that were reduced from towers.

    The value for the whole batch wins, unless it is empty or would hide a NaN or an infinity.
    """
    merged = dict(towers)
    for key, value in shared.items():
        from_towers = merged.get(key)
        if isinstance(value, dict) and isinstance(from_towers, dict):
            merged[key] = _overlay(from_towers, value)
        elif isinstance(from_towers, float) and not math.isfinite(from_towers):
            continue
        elif from_towers is None or not (value is None or getattr(value, "size", 1) == 0):
            merged[key] = value
    return merged


def reduce(values: Sequence[Any], path: KeyPath = ()) -> Any:
    """Reduce the values that several towers or SGD steps hold at `path`.

    Dicts are reduced key by key, and need not have the same keys.
    """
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
    """Join arrays along the sample axis, keeping the dtype and other axes if all parts agree."""
    arrays = [np.atleast_1d(array) for value in values if (array := to_array(value)) is not None]
    alike = len(arrays) == len(values) and len({array.shape[1:] for array in arrays}) == 1
    return np.concatenate(arrays if alike else flat)


def _show(path: KeyPath) -> str:
    return "/".join(map(str, path))

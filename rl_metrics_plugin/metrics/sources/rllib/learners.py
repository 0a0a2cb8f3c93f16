"""Finds each policy's stats in a result, and translates them with the tables in `names.py`."""

from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import (
    NUMBERS,
    TooLargeError,
    is_mapping,
    is_nan,
    mapping_at,
    scalar,
)

from ...learner_info import STATS, reduce, reduce_towers, tower_number, towers_of, without_towers
from . import names
from .circumstances import detect
from .layouts import Result
from .names import SourceKeys, When

# The new stack fills a key with NaN when nothing was logged under it. These are never a real NaN.
_NEVER_NAN = (
    "_parameters",
    "_coeff",
    "_learning_rate",
    "_vs_sampler_policy",
    "_lifetime",
    "_throughput",
)


def is_idle(entry: Mapping[Any, Any]) -> bool:
    """Return whether a new-stack policy had no update this iteration, so its NaNs are filler."""
    trained = scalar(entry.get("num_module_steps_trained"))
    return trained is not None and not trained > 0


def is_filler(entry: Mapping[Any, Any], key: object) -> bool:
    """Return whether a NaN under `key` of a new-stack policy means "nothing was logged"."""
    return (isinstance(key, str) and key.endswith(_NEVER_NAN)) or is_idle(entry)


def from_new_stack(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Convert a policy's entry under `learners` to the shape of an entry under `info/learner`."""
    logged = {k: v for k, v in entry.items() if not (is_nan(v) and is_filler(entry, k))}
    return _reduced(logged)


def from_old_stack(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a policy's `info/learner` entry, with nothing lost and `learner_stats` filled in."""
    reduced = _reduced(entry)
    kept = {k: v for k, v in entry.items() if k not in reduced or not is_mapping(v) or v}
    if any(map(_is_tower, mapping_at(entry, STATS))):
        kept.update((f"tower_{n}", tower) for n, tower in towers_of(entry).items())
    return {**reduced, **kept, STATS: reduced[STATS]}


def _reduced(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return `entry` with its stats under `learner_stats`, reduced over any towers."""
    reported = without_towers(entry)
    stats = {key: _tidied(key, value) for key, value in reported[STATS].items()}
    if not towers_of(entry):
        return {**reported, STATS: stats}
    reduced = reduce_towers(entry)
    unreduced = {
        key: value for key, value in stats.items() if hasattr(value, "__len__") and len(value)
    }
    return {**reduced, STATS: {**reduced[STATS], **unreduced}}


def _tidied(key: Any, value: Any) -> Any:
    """Unwrap a single number. Reduce several numbers only if `key` is a known metric."""
    if type(value) is dict or isinstance(value, NUMBERS):
        return value
    if key in names.LEARNER_SOURCES:
        return reduce([value], (STATS, key))
    try:
        number = scalar(value)
    except TooLargeError:
        return value
    return value if number is None else number


def _is_tower(key: Any) -> bool:
    return tower_number(key) is not None


def vocabulary(entry: Mapping[Any, Any], result: Result) -> dict[str, dict[str, Any]]:
    """Return one policy's `learner`, `gradients` and `towers` sections, under our metric names.

    `entry` must have `learner_stats`.
    """
    stats = _loose_and_stats(entry)
    circumstances = detect(stats, result)
    towers = {
        str(number): _learner_metrics(_loose_and_stats(reduce_towers(tower)), circumstances)
        for number, tower in towers_of(entry).items()
    }
    return {
        "learner": _learner_metrics(stats, circumstances),
        "gradients": _translate(names.GRADIENTS, stats, circumstances),
        "towers": towers if len(towers) > 1 else {},
    }


def _loose_and_stats(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Merge `learner_stats` with the metrics that the old stack keeps outside, like policy lag."""
    return {**entry, **entry[STATS]}


def _learner_metrics(stats: Mapping[Any, Any], circumstances: set[When]) -> dict[str, float]:
    metrics = _translate(names.LEARNER, stats, circumstances)
    return metrics | _translate(names.DIVERGENCES, stats, circumstances)


def _translate(
    table: tuple[SourceKeys, ...], stats: Mapping[Any, Any], circumstances: set[When]
) -> dict[str, float]:
    """Rename `stats` by the rows of `table` that apply in these circumstances."""
    metrics: dict[str, float] = {}
    decided = set()
    for row in table:
        for source in row.sources:
            if source in stats and source not in decided and row.when in circumstances:
                decided.add(source)
                if row.name and (value := scalar(stats[source])) is not None:
                    metrics.setdefault(row.name, value)
    return metrics

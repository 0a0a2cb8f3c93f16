"""Normalizes a long run's results column by column.

Nearly every metric of ours is a copy of a logged column. Which one is found by normalizing a few
results: some from all along the run, and one for each pattern of absent and non-finite values. A
column counts only if RLlib's tables name it, and if it has the right value in each of them.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array, mapping_at
from rl_metrics_plugin.compat.results import upgrade_result
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, RETURN
from rl_metrics_plugin.metrics.episodes import is_placeholder
from rl_metrics_plugin.metrics.sources import rllib_layouts as layouts
from rl_metrics_plugin.metrics.sources.rllib import added_keys
from rl_metrics_plugin.metrics.sources.rllib_episodes import evaluation_interval, has_bare_return
from rl_metrics_plugin.stored.logs.base import Wants
from rl_metrics_plugin.stored.logs.positions import STEP_KEYS, first_counts
from rl_metrics_plugin.stored.readers.columns import NOTHING, ColumnBuilder, Columns, Series
from rl_metrics_plugin.stored.readers.scans import Result

STEP = "rl/step"
EPISODES = "rl/sampling/episodes"
EVALUATION = "rl/evaluation/"

_EVALUATED_EPISODES = "rl/evaluation/episodes"
_SAMPLES = 24
_NEW_EPISODES = ("num_episodes", "episodes_this_iter")
_BLOCKS = (*(f"{block}/" for block in layouts.EPISODE_BLOCKS), "")
_OTHER_SOURCES = {
    "step": {key.rpartition("/")[2] for key in STEP_KEYS},
    "episodes": {"num_episodes_lifetime", "episodes_total"},
    "success_rate": {"is_success", "success", "is_success_mean", "success_mean"},
}


def derived(
    logged: Columns,
    size: int,
    read: Callable[[Array], Iterator[Result]],
    wants: Wants,
    faults: Faults,
) -> tuple[Columns, frozenset[str]] | None:
    """Return the wanted metrics and the names of all, or None if some are no plain copies."""
    is_ours = any(name.startswith("rl/sampling/") for name in logged)
    if not is_ours and _was_restored(logged, size):
        return None
    patterns = _patterns(logged, size)
    evenly = np.linspace(0, size - 1, _SAMPLES).astype(int)
    rows = np.union1d(evenly, np.unique(patterns, return_index=True)[1])
    results = list(read(rows))
    builder = ColumnBuilder()
    for result in results:
        rl = None
        with faults.guard("A result is not normalized"):
            rl = _normalized(result, faults)
        if rl is None:
            return None
        builder.add([{"rl": rl}])
    samples = {
        name: Series(rows[each.rows], each.values) for name, each in builder.columns().items()
    }

    columns = {}
    for name in filter(wants, samples):
        present = _rows_like(samples[name].rows, rows, patterns)
        column = None if present is None else _copy(name, samples[name], present, logged, size)
        if column is not None:
            columns[name] = column
        elif is_ours or name not in (EPISODES, _EVALUATED_EPISODES):
            return None

    new = _new_evaluations(logged, size, results[-1], is_ours=is_ours)
    columns |= {k: each.within(new) for k, each in columns.items() if k.startswith(EVALUATION)}
    if not is_ours:
        columns |= _counted_episodes(columns, samples, logged, size, new)
    return columns, frozenset(name for name in samples if name in columns or not wants(name))


def _counted_episodes(
    columns: Columns, samples: Columns, logged: Columns, size: int, evaluations: Array
) -> Columns:
    """Add up each iteration's episodes, where RLlib has no true total."""
    counted = {}
    rows = columns.get(RETURN, NOTHING).rows
    new = _new_episodes(logged, size, "")[rows]
    first = samples.get(EPISODES, NOTHING).within(rows[:1]).values
    if not len(first) and rows[:1].any() and new.any():  # No episode had ended before that row.
        first = new[:1]
    if len(first) and not np.array_equal(columns.get(EPISODES, NOTHING).rows, rows):
        counted[EPISODES] = Series(rows, first[0] + new.cumsum() - new[0])
    evaluated = _new_episodes(logged, size, "evaluation/")[evaluations]
    if evaluated.any() and EVALUATION_RETURN in samples:
        counted[_EVALUATED_EPISODES] = Series(evaluations, evaluated.cumsum()).where(evaluated > 0)
    return counted


def _normalized(stored: Result, faults: Faults) -> Mapping[str, Any] | None:
    """Return a result's metrics without placeholders, or None if they depend on earlier ones."""
    result = upgrade_result(stored)
    result.update(added_keys(result, faults))
    rl = dict(mapping_at(result, "rl")) if layouts.is_normalized(result) else {}
    for section in ("sampling", "evaluation"):
        if is_placeholder(mapping_at(rl, section)):
            del rl[section]
    is_bare = not layouts.is_normalized(stored) and has_bare_return(layouts.episode_block(stored))
    return None if rl and is_bare and "sampling" not in rl else rl


def _was_restored(logged: Columns, size: int) -> bool:
    """RLlib's counts may then start again, or count some steps twice."""
    since_restore = logged.get("iterations_since_restore", NOTHING).values
    iterations = logged.get("training_iteration", NOTHING).values
    has_gone_back = (np.diff(first_counts(logged, STEP_KEYS, size)) < 0).any()
    return bool(has_gone_back or (since_restore[1:] == 1).any() or (iterations[1:] == 1).any())


def _patterns(logged: Columns, size: int) -> Array:
    """Return a number for each row, which tells what it lacks and what is not finite in it."""
    generator = np.random.default_rng(0)
    patterns = np.zeros(size, np.int64)
    for name, (rows, values) in logged.items():
        is_odd = ~np.isfinite(values)
        if name.rpartition("/")[2] in ("episodes", "episodes_total", "episode_return_has_nan"):
            is_odd |= values == 0
        if len(rows) < size or is_odd.any():
            patterns[rows] += np.where(is_odd, *generator.integers(2**40, size=2))
    return patterns


def _rows_like(having: Array, sampled: Array, patterns: Array) -> Array | None:
    """Return all rows with the patterns of `having`, or None if another sample has one of them."""
    rows = np.flatnonzero(np.isin(patterns, patterns[having]))
    return rows if np.isin(sampled, rows).sum() == len(having) else None


def _copy(name: str, sample: Series, rows: Array, logged: Columns, size: int) -> Series | None:
    fitting = [
        values[rows]
        for values in _candidates(name, logged, size)
        if np.array_equal(values[sample.rows], sample.values, equal_nan=True)
    ]
    if fitting and all(np.array_equal(each, fitting[0], equal_nan=True) for each in fitting[1:]):
        return Series(rows, fitting[0])
    return None


def _candidates(name: str, logged: Columns, size: int) -> Iterator[Array]:
    if name in logged:
        yield logged[name].filled(size)
        return
    *parents, metric = name.split("/")
    kind = metric.removesuffix("_steps_per_s")
    if kind in layouts.STEPS_THIS_ITERATION:
        keys = ["/".join(path) for path in layouts.STEPS_THIS_ITERATION[kind]]
        with np.errstate(all="ignore"):
            seconds = logged.get("time_this_iter_s", NOTHING).filled(size)
            rates = first_counts(logged, keys, size) / seconds
        yield rates
        return

    tables = (*layouts.EPISODES, *layouts.POLICY_EPISODES, *layouts.LEARNER, *layouts.GRADIENTS)
    sources = {source for row in tables if row.name == metric for source in row.sources}
    sources |= _OTHER_SOURCES.get(metric, {metric, f"{metric}_mean"})
    for key, series in logged.items():
        parts = key.split("/")
        is_of_evaluation = parts[0] in layouts.EVALUATIONS
        # What is by policy or by agent may have that name last.
        is_named = parts[-1] in sources or (parts[-1] == parents[-1] and len(parents) > 2)
        if is_named and is_of_evaluation == name.startswith(EVALUATION):
            yield series.filled(size)


def _new_episodes(logged: Columns, size: int, prefix: str) -> Array:
    keys = [f"{prefix}{block}{name}" for block in _BLOCKS for name in _NEW_EPISODES]
    return first_counts(logged, keys, size).clip(0).astype(float)


def _new_evaluations(logged: Columns, size: int, last: Result, *, is_ours: bool) -> Array:
    """Return the rows in which an evaluation has run, as `has_new_evaluation` tells them."""
    if is_ours:
        return is_new(logged, logged)
    keys = {source for row in layouts.EPISODES for source in row.sources}
    of_evaluation = {
        key: series
        for key, series in logged.items()
        if key.startswith(layouts.EVALUATIONS) and key.rpartition("/")[2] in keys
    }
    has_one = np.zeros(size, bool)
    for series in of_evaluation.values():
        has_one[series.rows] = True
    rows = np.flatnonzero(has_one)
    if interval := evaluation_interval(last):
        is_due = first_counts(logged, ["training_iteration"], size) % interval == 0
        return np.union1d(rows[:1], np.flatnonzero(has_one & is_due))
    is_repeated = any(
        key.startswith(layouts.EVALUATIONS) and key.endswith("/num_episodes_lifetime")
        for key in logged
    )
    return _changes(of_evaluation) if is_repeated else rows


def is_new(ours: Columns, logged: Columns) -> Array:
    """Return the rows of normalized results whose evaluation is not that of the row before."""
    changes = _changes({key: each for key, each in ours.items() if key.startswith(EVALUATION)})
    # Without a count of episodes, a result has this key only when an evaluation has run.
    is_told = f"{EVALUATION}episodes" not in ours and len(changes)
    told = logged.get("evaluation/episode_return_mean", NOTHING) if is_told else NOTHING
    return np.union1d(changes, told.rows)


def _changes(columns: Columns) -> Array:
    changed = [NOTHING.rows]
    for rows, values in columns.values():
        are_same = (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
        changed.append(rows[np.append(True, ~are_same)[: len(rows)]])
    return np.unique(np.concatenate(changed))

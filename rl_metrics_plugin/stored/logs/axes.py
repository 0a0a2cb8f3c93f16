"""Puts the numbers that another library has logged under tags on one axis, row by row."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.sources.libraries import Axis
from rl_metrics_plugin.stored.logs.base import StrayValue
from rl_metrics_plugin.stored.readers.columns import NOTHING, Columns, Series, counts, joined, moved
from rl_metrics_plugin.stored.readers.event_files import Curves, Points
from rl_metrics_plugin.stored.readers.scans import Scan

_UPDATE = "train/"
_UPDATE_COUNT = "train/n_updates"
_ON_POLICY = "train/value_loss"
_ITERATIONS = "time/iterations"
_FAR_AHEAD = 3  # Times the step of the return's last point.


class Rows(NamedTuple):
    """A tag with a value for each episode may have several in one row."""

    steps: Array
    columns: Columns
    axis: Axis


def split_by_axis(
    curves: Curves, other_axes: str, returns: Collection[str]
) -> tuple[Curves, Curves]:
    """Return the curves on the axis of the return, and the others.

    Where nobody has said which those are, they show it: one counter cannot be in two places at
    the same time.
    """
    others = {tag for tag in curves if re.fullmatch(other_axes, tag)}
    for tag in [tag for tag in returns if tag in curves and len(curves[tag].steps) > 2][:1]:
        step, _, time = (column[-1] for column in curves[tag])
        others |= {
            other
            for other, points in curves.items()
            if (points.steps[points.times < time] > _FAR_AHEAD * step).any()
        }
    on_axis = {tag: points for tag, points in curves.items() if tag not in others}
    return on_axis, {tag: curves[tag] for tag in sorted(others)}


def rows_of_curves(curves: Curves, axis: Axis) -> Rows:
    steps = np.unique(np.concatenate([NOTHING.rows, *(each.steps for each in curves.values())]))
    columns = {}
    times = np.full(len(steps), np.nan)
    for tag, points in curves.items():
        columns[tag] = Series(steps.searchsorted(points.steps), points.values)
        rows = columns[tag].rows
        times[rows] = np.fmax(times[rows], points.times)
    timed = Series.dense(times).where(np.isfinite(times))
    if len(timed.rows):
        seconds = Series(timed.rows, timed.values - timed.values.min())
        columns = {"timestamp": timed, "time_total_s": seconds, **columns}
    return Rows(steps, columns, axis)


def first_stray_value(others: Curves, rows: Rows) -> StrayValue | None:
    """Find a value on another axis that is not finite, although an earlier one was."""
    timed = rows.columns.get("timestamp", NOTHING)
    found = []
    for tag, points in others.items():
        is_finite = np.isfinite(points.values)
        for index in np.flatnonzero(~is_finite & np.maximum.accumulate(is_finite))[:1]:
            step, value, time = Points(*(column[index] for column in points))
            row = max(timed.rows[timed.values <= time], default=0)
            found.append(StrayValue(tag, float(value), int(step), int(row)))
    return min(found, key=lambda each: each.row, default=None)


def rows_of_table(scan: Scan, step_tag: str | None, axis: Axis) -> Rows:
    """A row without a step stands at that of the row before. Rows of one step are joined."""
    columns = dict(scan.columns)
    size = len(scan.lines)
    given = counts(columns.pop(step_tag)) if step_tag else Series.dense(np.arange(size) + 1)
    steps = given.carried(size, -1).astype(np.int64)
    if size and steps[0] < 0:
        scan.source.remark(int(scan.lines[0]), f"the rows before the first {step_tag} are left out")

    is_kept = steps >= 0
    if "training_iteration" in columns and (np.diff(steps) < 0).any():  # Tune has restored it.
        lowest_to_come = np.minimum.accumulate(steps[::-1])[::-1]
        is_kept[:-1] &= steps[:-1] < lowest_to_come[1:]
        text = f"the run goes back, as after a restore. Results replaced: {(~is_kept).sum():,}"
        scan.source.remark(int(scan.lines[is_kept.argmin()]), text)
    else:
        steps = _counted_on(steps, scan, step_tag or "")

    has_same_tag = np.zeros(size, bool)
    for series in columns.values():
        has_same_tag[series.rows[1:][np.diff(series.rows) == 1]] = True
    begins = is_kept & ((np.diff(steps, prepend=-1) != 0) | has_same_tag)
    begins[np.flatnonzero(is_kept)[:1]] = True
    return Rows(steps[begins], moved(columns, np.where(is_kept, begins.cumsum() - 1, -1)), axis)


def _counted_on(steps: Array, scan: Scan, step_tag: str) -> Array:
    """Each `learn()` of Stable-Baselines3 counts its steps from 0, while its updates count on."""
    size = len(steps)
    is_first_rollout = scan.columns.get(_ITERATIONS, NOTHING).filled(size) == 1
    updates = scan.columns.get(_UPDATE_COUNT, NOTHING)
    has_trained_on = updates.filled(size)[1:] > updates.carried(size, 0)[:-1]
    changes = np.diff(steps)
    counted = steps.copy()
    for row in np.flatnonzero((changes < 0) | ((changes == 0) & is_first_rollout[1:])) + 1:
        line = int(scan.lines[row])
        if has_trained_on[row - 1]:
            scan.source.remark(line, "the steps start again, so they are counted on from here")
            counted[row:] += steps[row - 1]
        elif changes[row - 1]:
            raise scan.source.error(line, f"the rows are out of order. Sort them by {step_tag}")
    return counted


def with_updates_moved_back(columns: Columns) -> Columns:
    """Stable-Baselines3's on-policy loop logs before it trains, so `train/` is one rollout late.

    Its evaluations log too, and may take those values with them in the middle of the next rollout.
    """
    iterations = columns.get(_ITERATIONS, NOTHING)
    rollouts = np.union1d(columns.get("time/fps", NOTHING).rows, iterations.rows)
    if not len(rollouts) or _ON_POLICY not in columns:
        return columns
    # With a `log_interval` above 1, the values are those of the rollout just before the row.
    if (iterations.within(rollouts[:1]).values != 1).any() or rollouts[0] in columns[
        _ON_POLICY
    ].rows:
        return columns

    def earlier(series: Series) -> Series:
        before = rollouts.searchsorted(series.rows) - 1
        return joined([Series(np.where(before < 0, series.rows, rollouts[before]), series.values)])

    return {
        tag: earlier(each) if tag.startswith(_UPDATE) else each for tag, each in columns.items()
    }

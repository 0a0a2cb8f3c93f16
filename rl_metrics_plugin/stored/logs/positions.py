"""Decides which of a Tune trial's stored results count, after restores and across its files."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.sources.rllib_layouts import STEPS
from rl_metrics_plugin.stored.readers.columns import NOTHING, Columns, counts
from rl_metrics_plugin.stored.readers.scans import Scan

STEP_KEYS = ("rl/step", *("/".join(path) for path in STEPS))

_ABSENT = -1


class Position(NamedTuple):
    """Locates a result in its file and in the run."""

    row: int
    iteration: int | None
    step: int | None
    time: int


class Chosen(NamedTuple):
    """Each result that counts: its file, by its number, and its row there."""

    files: Array
    rows: Array


def first_counts(columns: Columns, keys: Sequence[str], size: int) -> Array:
    """Return each row's count under the first of `keys` that has one, or else -1."""
    found = np.full(size, _ABSENT, np.int64)
    for key in reversed(keys):
        rows, values = counts(columns.get(key, NOTHING))
        found[rows] = values
    return found


def kept_positions(scan: Scan) -> Array:
    """Return the fields of `Position` for each result that counts, with -1 for None.

    Where two results cover the same part of the run, the later one counts.
    """
    size = len(scan.lines)
    iterations, steps, times = (
        first_counts(scan.columns, keys, size)
        for keys in (["training_iteration"], STEP_KEYS, ["timestamp"])
    )
    table = np.stack([np.arange(size), iterations, steps, times.clip(0)], 1)
    has_no_iterations = (iterations == _ABSENT).all()
    if _is_numbered(table) or (has_no_iterations and (np.diff(steps) >= 0).all()):
        return table

    kept: list[Position] = []
    for place in _positions(table):
        if replaced := _count_replaced(kept, place):
            if place.step is None and kept[-1].step is not None:  # This result only marks the end.
                continue
            source = scan.source
            line = int(scan.lines[place.row])
            if not source.is_json and not _may_be_restore(kept[-replaced:], place):
                text = "the rows are out of order. Sort them by timestamp, or else by iteration"
                raise source.error(line, text)
            text = f"the run goes back, as after a restore. Results replaced: {replaced:,}"
            source.remark(line, text)
            del kept[-replaced:]
        kept.append(place)
    return table[[place.row for place in kept]]


def _positions(table: Array) -> list[Position]:
    return [
        Position(row, None if iteration < 0 else iteration, None if step < 0 else step, time)
        for row, iteration, step, time in table.tolist()
    ]


def _is_numbered(table: Array) -> bool:
    return bool((np.diff(table[:, 1], prepend=_ABSENT) > 0).all())


def _may_be_restore(replaced: list[Position], new: Position) -> bool:
    """Tell a restore from sorted rows: its time goes on, or else it repeats an iteration."""
    if new.time and replaced[-1].time and new.time != replaced[-1].time:
        return new.time > replaced[-1].time
    return new.iteration is None or any(old.iteration == new.iteration for old in replaced)


def _count_replaced(kept: list[Position], new: Position) -> int:
    """Return how many results at the end of `kept` are replaced by `new`."""
    # A function trainable may restart its iteration count while its step count continues.
    counts_anew = new.iteration == 1 and all((new.step or 0) > (p.step or 0) for p in kept[:2])

    def is_replaced(old: Position) -> bool:
        if new.iteration is not None and old.iteration is not None and not counts_anew:
            return old.iteration >= new.iteration
        if new.step is None or old.step is None:
            return False
        return old.step > new.step or (counts_anew and old.step == new.step)

    return next((n for n, old in enumerate(reversed(kept)) if not is_replaced(old)), len(kept))


def merged(files: Sequence[Array]) -> Chosen:
    """Choose each iteration once, from the first file that has its latest result."""
    first, *others = files
    are_alike = all(np.array_equal(first[:, 1:3], other[:, 1:3]) for other in others)
    if are_alike or not all(map(_is_numbered, files)):
        longest = max(range(len(files)), key=lambda number: len(files[number]))
        return Chosen(np.full(len(files[longest]), longest), files[longest][:, 0])

    latest: dict[int, tuple[int, Position]] = {}
    for number, table in enumerate(files):
        for new in _positions(table):
            _, old = latest.setdefault(new.iteration or 0, (number, new))
            if 0 < old.time < new.time and old.step != new.step:
                latest[new.iteration or 0] = number, new
    chosen: list[tuple[int, Position]] = []
    for _, (number, position) in sorted(latest.items()):
        # A file that missed a restore still has the later iterations of the attempt before it.
        if not (chosen and chosen[-1][0] != number and 0 < position.time < chosen[-1][1].time):
            chosen.append((number, position))
    pairs = np.array([(number, position.row) for number, position in chosen], np.int64)
    return Chosen(*pairs.reshape(-1, 2).T)


def describe_gaps(columns: Columns) -> str | None:
    """Name the iterations that are missing between those that were found."""
    iterations = counts(columns.get("training_iteration", NOTHING)).values.astype(np.int64)
    if not (np.diff(iterations) > 1).any():
        return None
    gaps = [(a + 1, b - 1) for a, b in pairwise(iterations.tolist()) if b > a + 1]
    spans = [f"{first:,}" + (f" to {last:,}" if last > first else "") for first, last in gaps[:5]]
    more = f", and {len(gaps) - 5:,} more gaps" if len(gaps) > 5 else ""
    return (
        f"no result was found for iterations {', '.join(spans)}{more}. Either they were lost, or"
        " the trial skipped them when PBT gave it another trial's checkpoint."
    )

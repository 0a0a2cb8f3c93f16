"""Joins the results in a trial's files. After PBT, `result.json` can lack rows that the CSV has."""

from collections.abc import Sequence
from itertools import pairwise

from .restores import Position

Chosen = list[tuple[int, Position]]  # Each result's file, by its number, and its position there.


def merged(files: Sequence[Sequence[Position]]) -> Chosen:
    """Return each iteration once, from the first file that has its latest result."""
    if not all(map(_is_numbered, files)):
        longest = max(range(len(files)), key=lambda number: len(files[number]))
        return [(longest, position) for position in files[longest]]
    latest: dict[int, tuple[int, Position]] = {}
    for number, positions in enumerate(files):
        for new in positions:
            _, old = latest.setdefault(new.iteration or 0, (number, new))
            if 0 < old.time < new.time and old.step != new.step:
                latest[new.iteration or 0] = number, new
    chosen: Chosen = []
    for _, (number, position) in sorted(latest.items()):
        # A file that missed a restore still has the later iterations of the attempt before it.
        if not (chosen and chosen[-1][0] != number and 0 < position.time < chosen[-1][1].time):
            chosen.append((number, position))
    return chosen


def _is_numbered(positions: Sequence[Position]) -> bool:
    iterations = [position.iteration for position in positions]
    return None not in iterations and all((a or 0) < (b or 0) for a, b in pairwise(iterations))


def describe_gaps(chosen: Chosen) -> str | None:
    """Name the iterations that are missing between those that were found."""
    iterations = [position.iteration for _, position in chosen if position.iteration is not None]
    gaps = [(a + 1, b - 1) for a, b in pairwise(iterations) if b > a + 1]
    if not gaps:
        return None
    spans = [f"{first:,}" + f" to {last:,}" * (last > first) for first, last in gaps[:5]]
    more = f", and {len(gaps) - 5:,} more gaps" * (len(gaps) > 5)
    return (
        f"no result was found for iterations {', '.join(spans)}{more}. Either they were lost, or"
        " the trial skipped them when PBT gave it another trial's checkpoint."
    )

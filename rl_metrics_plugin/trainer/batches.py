"""From fragments to the batch of each update: replay, the learner queue, and SGD passes."""

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from ..stats.values import Array
from .fragment import Fragment, concatenate

Batch = TypeVar("Batch")


class Replay:
    """Keeps the latest fragments, and mixes `proportion` of them in for each new one."""

    def __init__(self, proportion: float, slots: int, seed: int) -> None:
        self._proportion = proportion
        self._kept: deque[Fragment[Array]] = deque(maxlen=slots if proportion else 0)
        self._rng = np.random.default_rng(seed)
        self._owed = 0.0

    def mix(self, fragment: Fragment[Array]) -> list[Fragment[Array]]:
        mixed = [fragment]
        if self._kept:
            count, self._owed = divmod(self._owed + self._proportion, 1)
            mixed += [self._kept[i] for i in self._rng.integers(len(self._kept), size=int(count))]
        if self._proportion:
            self._kept.append(dataclasses.replace(fragment, fresh=~fragment.fresh))
        return mixed


class BatchQueue:
    """Joins and splits fragments into batches of `columns` columns, first in, first out."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._fragments: deque[Fragment[Array]] = deque()

    def __len__(self) -> int:
        return sum(fragment.num_columns for fragment in self._fragments) // self._columns

    def put(self, fragment: Fragment[Array]) -> None:
        self._fragments.append(fragment)

    def get(self) -> Fragment[Array]:
        parts, missing = [], self._columns
        while missing:
            part = self._fragments.popleft()
            if part.num_columns > missing:
                self._fragments.appendleft(part.columns(missing))
                part = part.columns(0, missing)
            parts.append(part)
            missing -= part.num_columns
        return concatenate(parts)


class Passes(Generic[Batch]):
    """Gives out each batch `passes` times, with the passes of `slots` batches taking turns."""

    def __init__(self, slots: int, passes: int) -> None:
        self._passes = passes
        self._turns: deque[tuple[Batch | None, int]] = deque([(None, 0)] * slots)

    def next(self, new_batch: Callable[[], Batch]) -> tuple[Batch, bool]:
        """The next update's batch, and whether this is its first pass."""
        batch, used = self._turns[0]
        if batch is None or used == self._passes:
            batch, used = new_batch(), 0
        self._turns.popleft()
        self._turns.append((batch, used + 1))
        return batch, used == 0

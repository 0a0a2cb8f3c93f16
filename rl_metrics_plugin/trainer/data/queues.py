"""Turns fragments into the batch of each update: slicing, replay, queueing and SGD epochs.

A column is one agent in one environment, and is the unit of batching. A tower is one replica of the
learner, and trains on one shard of each batch.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from rl_metrics_plugin.common.nested import Array

from .fragment import Fragment, concatenate

Batch = TypeVar("Batch")
Fragments = Mapping[str, Fragment[Array]]  # By policy.
Fetch = Callable[[Any], Fragments | None]  # Resolves a reference. Gives None if the data is lost.


@dataclasses.dataclass(frozen=True)
class FragmentSlice:
    """Refers to a range of columns in one policy's fragment.

    Batches are planned on slices, so that planning never has to fetch the data.
    """

    data: Any  # `Fragments`, or a reference to them.
    steps: Array  # [columns]: the environment steps that each column counts as; 0 if none is valid.
    start: int = 0
    fresh: bool = True

    @classmethod
    def of(cls, data: Any, slices: Sequence["FragmentSlice"]) -> "FragmentSlice":
        """Return a slice that covers all of `data`, which was joined from `slices`."""
        return cls(data, np.concatenate([part.steps for part in slices]))

    def columns(self, start: int, stop: int | None = None) -> "FragmentSlice":
        """Return the part of this slice from column `start` to `stop`."""
        return FragmentSlice(self.data, self.steps[start:stop], self.start + start, self.fresh)


def join(slices: Sequence[FragmentSlice], policy: str, fetch: Fetch) -> Fragment[Array] | None:
    """Fetch and join the slices, skipping lost data. Return None if nothing is left."""
    parts = []
    for span in slices:
        if (fragments := fetch(span.data)) is not None:
            part = fragments[policy]
            if part.num_columns != len(span.steps):
                part = part.columns(span.start, span.start + len(span.steps))
            if not span.fresh:
                part = dataclasses.replace(part, fresh=np.zeros_like(part.fresh))
            parts.append(part)
    return concatenate(parts) if parts else None


class ReplayBuffer:
    """Keeps the latest fragments, and replays `proportion` old fragments for each new one."""

    def __init__(self, proportion: float, slots: int, seed: int) -> None:
        self._proportion = proportion
        self._kept: deque[FragmentSlice] = deque(maxlen=slots if proportion else 0)
        self._rng = np.random.default_rng(seed)
        self._owed = 0.0

    def mix(self, new: FragmentSlice) -> list[FragmentSlice]:
        """Return the `new` slice followed by any replayed slices, and keep `new` for replay."""
        mixed = [new]
        if self._kept:
            count, self._owed = divmod(self._owed + self._proportion, 1)
            mixed += [self._kept[i] for i in self._rng.integers(len(self._kept), size=int(count))]
        if self._proportion:
            self._kept.append(dataclasses.replace(new, fresh=False))
        return mixed


class ColumnQueue:
    """Queues fragment slices, and hands out any number of columns, first in, first out."""

    def __init__(self) -> None:
        self.columns = 0
        self._pieces: deque[FragmentSlice] = deque()

    def put(self, fragment_slice: FragmentSlice) -> None:
        self._pieces.append(fragment_slice)
        self.columns += len(fragment_slice.steps)

    def take(self, columns: int) -> list[FragmentSlice]:
        """Remove and return the oldest `columns` columns, splitting a slice if necessary."""
        self.columns -= columns
        taken = []
        while columns:
            oldest = self._pieces.popleft()
            if len(oldest.steps) > columns:
                self._pieces.appendleft(oldest.columns(columns))
                oldest = oldest.columns(0, columns)
            taken.append(oldest)
            columns -= len(oldest.steps)
        return taken

    def take_shards(self, columns: int, num_towers: int) -> list[list[FragmentSlice]]:
        """Take `columns` columns as one shard per tower, as equal as whole columns allow."""
        return [self.take(len(range(rank, columns, num_towers))) for rank in range(num_towers)]


class EpochScheduler(Generic[Batch]):
    """Hands out each batch for `passes` epochs, cycling through `slots` batches at a time."""

    def __init__(self, slots: int, passes: int) -> None:
        self._passes = passes
        self._turns: deque[tuple[Batch | None, int]] = deque([(None, 0)] * slots)

    def next(self, new_batch: Callable[[], Batch]) -> tuple[Batch, bool]:
        """Return the next update's batch, and whether this is the batch's first epoch."""
        batch, epochs = self._turns[0]
        if batch is None or epochs == self._passes:
            batch, epochs = new_batch(), 0
        self._turns.popleft()
        self._turns.append((batch, epochs + 1))
        return batch, epochs == 0

"""From fragments to the batch of each update: pieces, replay, the learner queue, and SGD passes."""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from rl_metrics_plugin.common.nested import Array

from .fragment import Fragment, concatenate

Batch = TypeVar("Batch")
Fragments = Mapping[str, Fragment[Array]]  # By policy.
Fetch = Callable[[Any], Fragments | None]  # Resolves a reference. None if its data is lost.


@dataclasses.dataclass(frozen=True)
class FragmentSlice:
    """Some columns of one policy's fragment. Batches are planned on these, far from the data."""

    data: Any  # `Fragments`, or a reference to them.
    steps: Array  # [columns]: the environment steps that each stands for; 0 if none is valid.
    start: int = 0
    fresh: bool = True

    @classmethod
    def of(cls, data: Any, pieces: Sequence["FragmentSlice"]) -> "FragmentSlice":
        """All of `data`, which was joined from `pieces`."""
        return cls(data, np.concatenate([piece.steps for piece in pieces]))

    def columns(self, start: int, stop: int | None = None) -> "FragmentSlice":
        return FragmentSlice(self.data, self.steps[start:stop], self.start + start, self.fresh)


def join(pieces: Sequence[FragmentSlice], policy: str, fetch: Fetch) -> Fragment[Array] | None:
    parts = []
    for piece in pieces:
        if (fragments := fetch(piece.data)) is not None:
            part = fragments[policy]
            if part.num_columns != len(piece.steps):
                part = part.columns(piece.start, piece.start + len(piece.steps))
            if not piece.fresh:
                part = dataclasses.replace(part, fresh=np.zeros_like(part.fresh))
            parts.append(part)
    return concatenate(parts) if parts else None


class ReplayBuffer:
    """Keeps the latest fragments, and mixes `proportion` of them in for each new one."""

    def __init__(self, proportion: float, slots: int, seed: int) -> None:
        self._proportion = proportion
        self._kept: deque[FragmentSlice] = deque(maxlen=slots if proportion else 0)
        self._rng = np.random.default_rng(seed)
        self._owed = 0.0

    def mix(self, piece: FragmentSlice) -> list[FragmentSlice]:
        mixed = [piece]
        if self._kept:
            count, self._owed = divmod(self._owed + self._proportion, 1)
            mixed += [self._kept[i] for i in self._rng.integers(len(self._kept), size=int(count))]
        if self._proportion:
            self._kept.append(dataclasses.replace(piece, fresh=False))
        return mixed


class ColumnQueue:
    """Pieces go in, and any number of columns comes out, first in, first out."""

    def __init__(self) -> None:
        self.columns = 0
        self._pieces: deque[FragmentSlice] = deque()

    def put(self, piece: FragmentSlice) -> None:
        self._pieces.append(piece)
        self.columns += len(piece.steps)

    def take(self, columns: int) -> list[FragmentSlice]:
        self.columns -= columns
        taken = []
        while columns:
            piece = self._pieces.popleft()
            if len(piece.steps) > columns:
                self._pieces.appendleft(piece.columns(columns))
                piece = piece.columns(0, columns)
            taken.append(piece)
            columns -= len(piece.steps)
        return taken

    def take_shards(self, columns: int, towers: int) -> list[list[FragmentSlice]]:
        """As equal as whole columns allow."""
        return [self.take(len(range(tower, columns, towers))) for tower in range(towers)]


class EpochScheduler(Generic[Batch]):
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

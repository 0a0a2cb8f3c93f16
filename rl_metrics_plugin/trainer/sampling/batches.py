"""Defines the batch, and turns the samplers' fragments into the batch of each update.

A fragment is the batch that a sampler sends: T steps of B sequences. A sequence is one agent in one
environment, and is the unit of batching. A tower is one replica of the learner, and trains on one
shard of each batch.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.envs.spaces import Observations

_SMALLEST_FRAME = 256  # Bytes. For less, the index and the work are not worth it.


T = TypeVar("T")

OBS = "obs"


@dataclass(frozen=True)
class FrameStacks:
    """Stands for an array [T, B, K, ...] of stacks of K frames. Axis 1 is the sequence."""

    frames: Any  # [F, B, ...]: each sequence's distinct frames, and then padding.
    index: Any  # [T, B, K]: where each stack's frames are among those of its sequence.

    def __getitem__(self, sequences: tuple[slice, slice]) -> "FrameStacks":
        return FrameStacks(self.frames[sequences], self.index[sequences])

    @classmethod
    def joined(cls, parts: Sequence["FrameStacks"]) -> "FrameStacks":
        """Put the sequences of `parts` side by side."""
        first = parts[0].frames
        index = np.concatenate([part.index for part in parts], 1)
        rows = max(len(part.frames) for part in parts)
        frames = np.zeros((rows, index.shape[1], *first.shape[2:]), first.dtype)
        start = 0
        for part in parts:
            length, sequences = part.frames.shape[:2]
            frames[:length, start : start + sequences] = part.frames
            start += sequences
        return cls(frames, index)

    def stacked(self) -> Tensor:
        """Return the stacks, once both fields are tensors on a device."""
        sequences = self.index.shape[1]
        places = self.index * sequences + torch.arange(sequences, device=self.index.device)[:, None]
        picked: Tensor = self.frames.flatten(0, 1).index_select(0, places.flatten())
        return picked.reshape(*self.index.shape, *self.frames.shape[2:])


def is_stack_of_frames(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether one observation could be a stack. A picture with its colours last is not one."""
    is_frame = len(shape) >= 3 and np.prod(shape[1:]) >= _SMALLEST_FRAME
    return bool(is_frame and dtype == np.uint8 and 1 < shape[0] < shape[1])


def deduplicated(stacks: Array) -> FrameStacks:
    """Find the frames of [T, B, K, ...] that the stack before holds too. Nothing is lost."""
    steps, sequences, depth = stacks.shape[:3]
    flat = np.ascontiguousarray(stacks).reshape(
        steps, sequences, depth, int(np.prod(stacks.shape[3:]))
    )
    words = flat.view(np.uint64) if flat.shape[-1] % 8 == 0 else flat
    is_new = np.ones((steps, sequences, depth), bool)
    is_new[1:, :, :-1] = (words[1:, :, :-1] != words[:-1, :, 1:]).any(-1)
    # Each new frame takes the next place of its sequence, and the others that of one step before.
    counts = is_new.transpose(1, 0, 2).reshape(sequences, steps * depth).cumsum(1)
    index = counts.reshape(sequences, steps, depth).transpose(1, 0, 2) - 1
    for t in range(1, steps):
        index[t, :, :-1] = np.where(is_new[t, :, :-1], index[t, :, :-1], index[t - 1, :, 1:])
    frames = np.zeros((counts.max(initial=0), sequences, *stacks.shape[3:]), stacks.dtype)
    frames[index[is_new], is_new.nonzero()[1]] = stacks[is_new]
    return FrameStacks(frames, index)


class Batch(dict[str, Any]):
    """Named columns, as arrays or as tensors, in each of which axis 1 is the sequence.

    All that moves, cuts or stores a batch takes any columns. A sampler records these:

        obs                 [T + 1, B, ...] in a list by leaf. The last row is bootstrapped from.
        first               [T + 1, B]: the observation begins an episode.
        state               [1, B, state_size]: the model's state before the first observation.
        outputs             [T, B, num_outputs] of the behaviour policy.
        actions             [T, B, ...] as sampled, before they are fitted to the bounds.
        rewards             [T, B]
        discounted_returns  [T, B] from the episode's start to here; [0, B] unless needed.
        terminated, ended   [T, B]. An episode has ended if it is terminated or truncated.
        version             [1, B]: the behaviour policy's update count.
        fresh               [1, B]: not replayed.
        source              [3, B]: the sampler, the environment, and the earlier valid steps.
        valid               [T, B], only in games. Elsewhere it follows from `first`.

    `with_targets` adds what the losses read.
    """

    @property
    def valid(self) -> Any:
        """Return a [T, B] mask, false where a step only reset its env or its agent was absent."""
        return self["valid"] if "valid" in self else ~self["first"][1:]

    @property
    def num_sequences(self) -> int:
        return int(self["first"].shape[1])

    def sequences(self, start: int, stop: int | None = None) -> "Batch":
        """Return a view of the sequences from `start` to `stop`."""
        return self.map(lambda array: array[:, start:stop])

    def with_frames_once(self) -> "Batch":
        """Put `FrameStacks` in the place of stacks of frames, until the batch is loaded."""
        leaves = [
            deduplicated(leaf) if is_stack_of_frames(leaf.shape[2:], leaf.dtype) else leaf
            for leaf in self[OBS]
        ]
        return Batch(self, obs=leaves)

    def joined_in_time(self, later: "Batch") -> "Batch":
        """Append the rows of `later`. Each array of both must have one row for each step."""
        return self.map(lambda *arrays: np.concatenate(arrays), later)

    def map(self, function: Callable[..., Any], *others: "Batch") -> "Batch":
        """Call `function` on each array, together with the corresponding ones of `others`."""
        mapped = Batch()
        for name, column in self.items():
            columns = [other[name] for other in others]
            if name == OBS:
                mapped[name] = list(map(function, column, *columns))
            else:
                mapped[name] = function(column, *columns)
        return mapped


def concatenate(fragments: Sequence[Batch]) -> Batch:
    """Join fragments along the sequence axis."""
    if len(fragments) == 1:
        return fragments[0]
    return fragments[0].map(_side_by_side, *fragments[1:])


def _side_by_side(*parts: Any) -> Any:
    is_packed = isinstance(parts[0], FrameStacks)
    return FrameStacks.joined(parts) if is_packed else np.concatenate(parts, axis=1)


def no_sequences(observations: Observations) -> Batch:
    """Return a batch of one step and no sequences, for a tower whose shard is empty."""
    batch = Batch(
        obs=[np.empty((2, 0, *(leaf.shape or ())), np.float32) for leaf in observations.leaves],
        first=np.empty((2, 0), bool),
        source=np.empty((3, 0), np.int64),
    )
    for name in ("terminated", "ended", "fresh"):
        batch[name] = np.empty((1, 0), bool)
    for name in ("state", "outputs", "actions", "rewards", "discounted_returns", "version"):
        batch[name] = np.empty((1, 0), np.float32)
    return batch


Fragments = Mapping[str, Batch]  # By policy.
Fetch = Callable[[Any], Fragments | None]  # Resolves a reference. Gives None if the data is lost.


@dataclasses.dataclass(frozen=True)
class FragmentSlice:
    """Refers to a range of sequences in one policy's fragment.

    Batches are planned on slices, so that planning never has to fetch the data.
    """

    data: Any  # `Fragments`, or a reference to them.
    steps: Array  # [sequences]: the environment steps of each; 0 if none is valid.
    start: int = 0
    fresh: bool = True

    @classmethod
    def of(cls, data: Any, slices: Sequence["FragmentSlice"]) -> "FragmentSlice":
        """Return a slice that covers all of `data`, which was joined from `slices`."""
        return cls(data, np.concatenate([part.steps for part in slices]))

    def sequences(self, start: int, stop: int | None = None) -> "FragmentSlice":
        """Return the part of this slice from sequence `start` to `stop`."""
        return FragmentSlice(self.data, self.steps[start:stop], self.start + start, self.fresh)


def join(slices: Sequence[FragmentSlice], policy: str, fetch: Fetch) -> Batch | None:
    """Fetch and join the slices, skipping lost data. Return None if nothing is left."""
    parts = []
    for span in slices:
        fragments = fetch(span.data)
        if fragments is not None:
            part = fragments[policy]
            if part.num_sequences != len(span.steps):
                part = part.sequences(span.start, span.start + len(span.steps))
            if not span.fresh:
                part = Batch(part, fresh=np.zeros_like(part["fresh"]))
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


class SequenceQueue:
    """Queues fragment slices, and hands out any number of sequences, first in, first out."""

    def __init__(self) -> None:
        self.sequences = 0
        self._pieces: deque[FragmentSlice] = deque()

    def put(self, fragment_slice: FragmentSlice) -> None:
        self._pieces.append(fragment_slice)
        self.sequences += len(fragment_slice.steps)

    def take(self, sequences: int) -> list[FragmentSlice]:
        """Remove and return the oldest `sequences` sequences, splitting a slice if necessary."""
        self.sequences -= sequences
        taken = []
        while sequences:
            oldest = self._pieces.popleft()
            if len(oldest.steps) > sequences:
                self._pieces.appendleft(oldest.sequences(sequences))
                oldest = oldest.sequences(0, sequences)
            taken.append(oldest)
            sequences -= len(oldest.steps)
        return taken

    def take_shards(self, sequences: int, num_towers: int) -> list[list[FragmentSlice]]:
        """Take `sequences` sequences as one shard per tower, as equal as whole sequences allow."""
        return [self.take(len(range(rank, sequences, num_towers))) for rank in range(num_towers)]


class EpochScheduler(Generic[T]):
    """Hands out each batch for `passes` epochs, cycling through `slots` batches at a time."""

    def __init__(self, slots: int, passes: int) -> None:
        self._passes = passes
        self._turns: deque[tuple[T | None, int]] = deque([(None, 0)] * slots)

    def next(self, new_batch: Callable[[], T]) -> tuple[T, bool]:
        """Return the next update's batch, and whether this is the batch's first epoch."""
        batch, epochs = self._turns[0]
        if batch is None or epochs == self._passes:
            batch = new_batch()
            epochs = 0
        self._turns.popleft()
        self._turns.append((batch, epochs + 1))
        return batch, epochs == 0

"""Stores observations that are stacks of frames with each frame only once.

Consecutive stacks of four frames share three, so this cuts what a sampler sends by about 4.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.nested import Array

_SMALLEST_FRAME = 256  # Bytes. For less, the index and the work are not worth it.


@dataclass(frozen=True)
class FrameStacks:
    """Stands for an array [T, B, K, ...] of stacks of K frames. Axis 1 is the column, as there."""

    frames: Any  # [F, B, ...]: each column's distinct frames, and then padding.
    index: Any  # [T, B, K]: where each stack's frames are among those of its column.

    def __getitem__(self, columns: tuple[slice, slice]) -> "FrameStacks":
        return FrameStacks(self.frames[columns], self.index[columns])

    @classmethod
    def joined(cls, parts: Sequence["FrameStacks"]) -> "FrameStacks":
        """Put the columns of `parts` side by side."""
        first, index = parts[0].frames, np.concatenate([part.index for part in parts], 1)
        rows = max(len(part.frames) for part in parts)
        frames, start = np.zeros((rows, index.shape[1], *first.shape[2:]), first.dtype), 0
        for part in parts:
            length, columns = part.frames.shape[:2]
            frames[:length, start : start + columns] = part.frames
            start += columns
        return cls(frames, index)

    def stacked(self) -> Tensor:
        """Return the stacks, once both fields are tensors on a device."""
        columns = self.index.shape[1]
        places = self.index * columns + torch.arange(columns, device=self.index.device)[:, None]
        picked: Tensor = self.frames.flatten(0, 1).index_select(0, places.flatten())
        return picked.reshape(*self.index.shape, *self.frames.shape[2:])


def is_stack_of_frames(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether one observation could be a stack. A picture with its colours last is not one."""
    is_frame = len(shape) >= 3 and np.prod(shape[1:]) >= _SMALLEST_FRAME
    return bool(is_frame and dtype == np.uint8 and 1 < shape[0] < shape[1])


def deduplicated(stacks: Array) -> FrameStacks:
    """Find the frames of [T, B, K, ...] that the stack before holds too. Nothing is lost."""
    steps, columns, depth = stacks.shape[:3]
    flat = np.ascontiguousarray(stacks).reshape(
        steps, columns, depth, int(np.prod(stacks.shape[3:]))
    )
    words = flat.view(np.uint64) if flat.shape[-1] % 8 == 0 else flat
    is_new = np.ones((steps, columns, depth), bool)
    is_new[1:, :, :-1] = (words[1:, :, :-1] != words[:-1, :, 1:]).any(-1)
    # Each new frame takes the next place of its column, and the others that of one step before.
    counts = is_new.transpose(1, 0, 2).reshape(columns, steps * depth).cumsum(1)
    index = counts.reshape(columns, steps, depth).transpose(1, 0, 2) - 1
    for t in range(1, steps):
        index[t, :, :-1] = np.where(is_new[t, :, :-1], index[t, :, :-1], index[t - 1, :, 1:])
    frames = np.zeros((counts.max(initial=0), columns, *stacks.shape[3:]), stacks.dtype)
    frames[index[is_new], is_new.nonzero()[1]] = stacks[is_new]
    return FrameStacks(frames, index)

"""Decides from its space how the built-in network reads a part of the observation."""

import math
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..envs.spaces import Space, is_image

FRAME_SIDE = (
    36  # From this size on, a grid is a picture, and gets the convolutions of Atari agents.
)
_SMALLEST_SIDE = 5  # Dense layers do better on a smaller board.


class Grid(NamedTuple):
    """A leaf that goes through convolutions: a board, a frame, or a stack of either."""

    shape: tuple[int, ...]
    rows_axis: int  # The columns are on the next axis, and all other axes are channels.
    divisor: float  # It brings the values into the range from -1 to 1.

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[self.rows_axis : self.rows_axis + 2]

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.sides)

    @property
    def is_frame(self) -> bool:
        return min(self.sides) >= FRAME_SIDE

    def as_planes(self, x: Tensor) -> Tensor:
        """Return [..., planes, rows, columns, colours], with the entries in the same order."""
        batch = x.shape[: x.ndim - len(self.shape)]
        planes = math.prod(self.shape[: self.rows_axis])
        return x.reshape(*batch, planes, *self.sides, self.channels // planes)

    def channels_last(self, x: Tensor) -> Tensor:
        """Return [..., rows, columns, channels], on which convolutions take 40% less CPU time."""
        planes = self.as_planes(x).unbind(-4)
        return planes[0] if len(planes) == 1 else torch.cat(planes, -1)

    def as_given(self, x: Tensor) -> Tensor:
        """Invert `channels_last`."""
        planes = math.prod(self.shape[: self.rows_axis])
        by_plane = x.reshape(*x.shape[:-1], planes, self.channels // planes).movedim(-2, -4)
        return by_plane.reshape(*x.shape[:-3], *self.shape)

    def as_floats(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a copy with the channels last, and with values from -1 to 1."""
        floats = self.channels_last(x).to(dtype, copy=True)
        return floats if self.divisor == 1 else floats.div_(self.divisor)


def grid_of(leaf: Space, *, is_earlier: bool) -> Grid | None:
    """Return a leaf's layout as a grid, or None if dense layers read it.

    With `is_earlier`, follow release 0.1.0, in which only a uint8 Box with three axes was a grid.
    """
    shape = leaf.shape or ()
    if is_earlier:
        return Grid(shape, int(shape[2] > shape[0]), 255) if is_image(leaf) else None
    if not isinstance(leaf, spaces.Box | spaces.MultiBinary) or len(shape) not in (2, 3, 4):
        return None
    bound = largest_value(leaf)
    # Floats are a grid only if they have channels and look like pixels. Others may be a table.
    if np.issubdtype(leaf.dtype, np.floating) and (len(shape) == 2 or bound not in (1, 255)):
        return None
    grid = Grid(shape, _rows_axis(shape), bound if 0 < bound < 2**16 else 1)
    return grid if is_image(leaf) or min(grid.sides) >= _SMALLEST_SIDE else None


def _rows_axis(shape: tuple[int, ...]) -> int:
    """Find the rows. The channels come first or last: equal axes are sides, or else longer ones."""
    if len(shape) == 2:
        return 0
    first, middle, last = shape[-3:]
    has_channels_first = middle == last if (first == middle) != (middle == last) else last > first
    return len(shape) - 3 + has_channels_first


def largest_value(leaf: Space) -> float:
    """Return the largest magnitude that a Box or a MultiBinary allows."""
    if not isinstance(leaf, spaces.Box):
        return 1.0
    return max(-float(leaf.low.min()), float(leaf.high.max()))


def is_standardized(leaf: Space, grid: Grid | None) -> bool:
    """Whether `observation_filter="auto"` standardizes a leaf.

    Flags and frames have a known scale. Other values may be far smaller than their bounds.
    """
    if not isinstance(leaf, spaces.Box) or (grid and grid.is_frame):
        return False
    return largest_value(leaf) > 1 or (np.issubdtype(leaf.dtype, np.floating) and not grid)

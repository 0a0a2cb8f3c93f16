"""Decides the layers of the built-in network from the spaces and the settings.

A checkpoint stores the outcome, so that no later default changes what its weights mean.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.trainer.config import ConfigError, ModelConfig
from rl_metrics_plugin.trainer.envs.spaces import Observations, Space, is_image

# From this size on, a grid is a picture, and gets the convolutions of Atari agents.
FRAME_SIDE = 36
BOUNDED_ELU = "ELU, with a bound on the last layer"
_ATARI_FILTERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015.
_SMALLEST_DEEP_SIDE = 13  # A smaller board gets one convolution.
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


def grid_of(leaf: Space) -> Grid | None:
    """Return a leaf's layout as a grid, or None if dense layers read it."""
    shape = leaf.shape or ()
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
    return len(shape) - (2 if has_channels_first else 3)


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


class Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int
    padding: int | str = 0  # The pixels on each side, or "same".


@dataclass(frozen=True)
class Architecture:
    """The built-in network, with no default left open.

    `grids` and `convolutions` have an entry for each leaf of the observation.
    """

    grids: tuple[Grid | None, ...]
    convolutions: tuple[tuple[Convolution, ...], ...]
    hiddens: tuple[int, ...]
    activation: str
    shares_torso: bool  # Between the policy and the value.
    lstm_size: int  # It is 0 without an LSTM.

    def plain(self) -> dict[str, Any]:
        return {
            **vars(self),
            "grids": [grid and tuple(grid) for grid in self.grids],
            "convolutions": [list(map(tuple, layers)) for layers in self.convolutions],
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Architecture":
        return cls(
            grids=tuple(grid and Grid(tuple(grid[0]), *grid[1:]) for grid in plain["grids"]),
            convolutions=tuple(
                tuple(Convolution(*layer) for layer in layers) for layers in plain["convolutions"]
            ),
            hiddens=tuple(plain["hiddens"]),
            activation=plain["activation"],
            shares_torso=plain["shares_torso"],
            lstm_size=plain["lstm_size"],
        )


def grids_of(observations: Observations) -> tuple[Grid | None, ...]:
    """Return the layout of each leaf that convolutions read. They do not read an action mask."""
    return tuple(
        None if path[:1] == (MASK,) else grid_of(leaf)
        for path, leaf in zip(observations.paths, observations.leaves, strict=True)
    )


def architecture_for(
    grids: Sequence[Grid | None],
    config: ModelConfig,
    *,
    has_critic_parts: bool = False,
    is_game: bool = False,
) -> Architecture:
    """Fill in what `config` leaves open, for observations whose leaves have these layouts.

    A game gets a larger network, since its policy has to tell positions apart that look alike.
    """
    has_grids = any(grids)
    if config.conv_filters is not None and not has_grids:
        message = "model.conv_filters needs an image or a grid among the observations."
        raise ConfigError(message, ("model", "conv_filters"))

    if config.fcnet_hiddens is not None:
        hiddens = config.fcnet_hiddens
    elif any(grid and grid.is_frame for grid in grids):
        hiddens = (512,)
    elif is_game:
        hiddens = (128,) if has_grids else (256, 256)
    else:
        hiddens = (128,) if has_grids else (64, 64)
    shares_torso = has_grids if config.vf_share_layers is None else config.vf_share_layers
    return Architecture(
        grids=tuple(grids),
        convolutions=tuple(
            _convolutions_for(grid, config, is_game=is_game) if grid else () for grid in grids
        ),
        hiddens=hiddens,
        activation=config.fcnet_activation or ("relu" if has_grids or is_game else BOUNDED_ELU),
        shares_torso=shares_torso and not has_critic_parts,
        lstm_size=config.lstm_cell_size if config.use_lstm else 0,
    )


def _convolutions_for(grid: Grid, config: ModelConfig, *, is_game: bool) -> tuple[Convolution, ...]:
    if config.conv_filters is not None:
        return tuple(Convolution(*layer) for layer in config.conv_filters)
    if grid.is_frame:
        return tuple(Convolution(*layer) for layer in _ATARI_FILTERS)
    if is_game and _SMALLEST_SIDE <= min(grid.sides) < _SMALLEST_DEEP_SIDE:
        return (Convolution(32, 3, 1, padding=1),) * 3  # Each square sees three squares each way.
    first = Convolution(16, min(3, *grid.sides), 1)
    if min(grid.sides) < _SMALLEST_DEEP_SIDE:
        return (first,)
    return first, Convolution(32, 3, 2, padding=1)  # Unpadded, it would drop some boards' last row.

"""The built-in layers that turn one leaf [T, B, ...] into features [T, B, size]."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.trainer.config import ConfigError
from rl_metrics_plugin.trainer.envs.sequences import PaddedSequence
from rl_metrics_plugin.trainer.envs.spaces import Space
from rl_metrics_plugin.trainer.models import repeated_patches
from rl_metrics_plugin.trainer.models.architecture import Convolution, Grid

_ENTITY_SIZE = 64


def in_bfloat16(device: torch.device, is_enabled: bool) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if is_enabled else nullcontext()


class Flat(nn.Module):
    """Flattens a leaf into a vector."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.size = math.prod(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 3 else x.reshape(*x.shape[:2], self.size)


class OneHot(nn.Module):
    """Encodes a Discrete or MultiDiscrete leaf as concatenated one-hot vectors."""

    offsets: Tensor

    def __init__(self, sizes: Sequence[int], starts: Sequence[int]) -> None:
        super().__init__()
        self.size = sum(sizes)
        offsets = torch.tensor(np.cumsum(sizes) - sizes - starts)
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        indices = x.reshape(*x.shape[:2], -1) + self.offsets
        return torch.zeros(*x.shape[:2], self.size, device=x.device).scatter_(-1, indices, 1.0)


class Convolutions(nn.Module):
    """Encodes a grid, which comes as floats with its channels last, or as raw uint8 frames."""

    def __init__(self, grid: Grid, layers: Sequence[Convolution]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        self._grid = grid
        channels = grid.channels
        sides = list(grid.sides)
        for out, kernel, stride, padding in layers:
            if padding == "same":  # Pad so that only the stride shrinks the sides.
                rows, columns = (max((-side % stride) + kernel - stride, 0) for side in sides)
                left = columns // 2
                top = rows // 2
                self.layers.append(nn.ZeroPad2d((left, columns - left, top, rows - top)))
                sides = [sides[0] + rows, sides[1] + columns]
            if min(sides) < kernel:
                message = f"model.conv_filters leave nothing of an image of shape {grid.shape}."
                raise ConfigError(message, ("model", "conv_filters"))
            pad = padding if isinstance(padding, int) else 0
            layer = initialized(nn.Conv2d(channels, out, kernel, stride, pad))
            self.layers.extend(nn.Sequential(layer, nn.ReLU(inplace=True)))
            channels = out
            sides = [(side + 2 * pad - kernel) // stride + 1 for side in sides]
        self.size = channels * math.prod(sides)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            features = repeated_patches.convolve(self.layers, x.flatten(0, 1), self._grid)
        else:
            features = self.layers(x.flatten(0, 1).permute(0, 3, 1, 2))
        return features.reshape(*x.shape[:2], self.size)


class SetEncoder(nn.Module):
    """Encodes any number of entities, in whatever order (Deep Sets, Zaheer et al. 2017).

    Each entity passes the same two layers, together with the observation's vectors, so that it can
    be seen from where the agent is. The features are their mean, their maximum and their count.
    """

    def __init__(self, leaf: PaddedSequence, context_size: int) -> None:
        super().__init__()
        self.entity = initialized(nn.Linear(leaf.features, _ENTITY_SIZE))
        self.context = nn.Linear(context_size, _ENTITY_SIZE, bias=False) if context_size else None
        self.hidden = initialized(nn.Linear(_ENTITY_SIZE, _ENTITY_SIZE))
        self.size = 2 * _ENTITY_SIZE + 1

    def forward(self, x: Tensor, vectors: Sequence[Tensor]) -> Tensor:
        is_present = x[..., -1:] > 0
        entities = self.entity(x[..., :-1].where(is_present, 0.0))
        if self.context is not None:
            entities = entities + self.context(torch.cat(list(vectors), -1))[..., None, :]
        # No feature is below 0, so the zeros of absent entities change no maximum.
        entities = self.hidden(entities.relu()).relu() * is_present
        count = is_present.sum(-2).to(entities.dtype)
        mean = entities.sum(-2) / count.clamp(min=1)
        return torch.cat([mean, entities.amax(-2), (count + 1).log()], -1)


def without_padding(x: Tensor) -> Tensor:
    """Drop the rows of a padded sequence that hold an entity in no observation of the batch."""
    used = x[..., -1].flatten(0, -2).any(0).nonzero()
    return x[..., : int(used.max()) + 1 if len(used) else 1, :]


def vector_encoder(leaf: Space) -> Flat | OneHot:
    if isinstance(leaf, spaces.Discrete):
        return OneHot([int(leaf.n)], [int(leaf.start)])
    if isinstance(leaf, spaces.MultiDiscrete):
        return OneHot(leaf.nvec.ravel().tolist(), leaf.start.ravel().tolist())
    return Flat(leaf.shape or ())


def initialized(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Give `layer` orthogonal weights and a zero bias, and return it."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer

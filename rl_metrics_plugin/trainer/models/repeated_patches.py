"""Convolves each distinct patch in a batch of frames only once.

A patch is the window that a convolution reads for one position of its output. Games repeat their
backgrounds and sprites, so most patches in a batch are equal to another. Equal patches give equal
outputs, and those make equal patches for the next layer. The result and the gradients are those of
the plain convolutions, up to rounding.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.models.architecture import Grid

_FEWEST_BYTES = 2**18  # In a smaller batch of frames, the search costs more than it saves.
# If a larger share of a layer's patches is distinct, a plain convolution is faster. The first layer
# has less arithmetic for each byte that has to be gathered.
_FIRST_LAYER_SHARE = 0.3
_LATER_LAYER_SHARE = 0.65
# A search that finds too little is wasted, so a sample of this many frames decides beforehand. A
# backward pass saves as much again with no second search, so in training fewer repeats will do.
_SAMPLE = 32
_SAMPLE_SHARE_IN_ACTING = 0.16
_SAMPLE_SHARE_IN_TRAINING = 0.25


@dataclass(frozen=True)
class Patches:
    """Holds the patches that one layer reads in a batch, with each distinct one once."""

    distinct: Array  # [D, planes, height, width]
    index: Array  # [N, rows, columns]: which of them each position of the output reads.


def is_worth_searching(frames: Tensor) -> bool:
    """Whether to look for equal patches. A GPU would make the host wait for their number."""
    return frames.dtype == torch.uint8 and frames.is_cpu and frames.numel() >= _FEWEST_BYTES


def repeats_enough(layers: nn.Sequential, frames: Tensor, grid: Grid, *, trains: bool) -> bool:
    """Whether the search would save time on frames that are like these, which are [N, ...]."""
    if not (len(layers) and _takes_patches(layer := layers[0]) and len(frames)):
        return False
    hashes = _hashes(*_as_words(layer, frames[:_SAMPLE], grid))
    largest_share = _SAMPLE_SHARE_IN_TRAINING if trains else _SAMPLE_SHARE_IN_ACTING
    return len(hashes.unique()) <= largest_share * hashes.numel()


def convolve(layers: nn.Sequential, frames: Tensor, grid: Grid) -> Tensor:
    """Apply convolutions, each followed by its activation, to raw frames [N, ...].

    A layer with padding or with too few equal patches runs as usual, and so do all later layers.
    """
    remaining: list[Any] = list(layers)
    # Forward hooks expect whole feature maps, so they get a plain pass whose result is dropped. The
    # real pass calls `forward` directly, which runs no hook.
    if any(module._forward_hooks or module._forward_pre_hooks for module in (layers, *remaining)):
        layers(grid.as_floats(frames).permute(0, 3, 1, 2))
    if remaining and (found := _patches_of_frames(remaining[0], frames, grid)):
        flat_patches, index = found
        while True:
            convolution, activation, *remaining = remaining
            weight = convolution.weight.permute(0, 2, 3, 1).flatten(1)
            outputs = activation.forward(
                nn.functional.linear(flat_patches, weight, convolution.bias)
            )
            if not remaining or not (patches := _patches_of_outputs(remaining[0], index)):
                break
            flat_patches = _looked_up(outputs, patches.distinct).flatten(1)
            index = patches.index
        maps = _looked_up(outputs, index)
    else:
        maps = grid.as_floats(frames)
    maps = maps.permute(0, 3, 1, 2)
    for layer in remaining:
        maps = layer.forward(maps)
    return maps


def _patches_of_frames(layer: nn.Module, frames: Tensor, grid: Grid) -> tuple[Tensor, Array] | None:
    """Return the distinct patches as floats [D, height * width * channels], and their index."""
    if not _takes_patches(layer):
        return None
    patches = distinct_patches(*_as_words(layer, frames, grid), _FIRST_LAYER_SHARE)
    if not patches:
        return None
    pixels = torch.from_numpy(patches.distinct.view(np.uint8)).unflatten(
        -1, (layer.kernel_size[1], -1)
    )
    return Grid(pixels.shape[1:], 1, grid.divisor).as_floats(pixels).flatten(1), patches.index


def _as_words(
    layer: nn.Conv2d, frames: Tensor, grid: Grid
) -> tuple[Array, Sequence[int], Sequence[int]]:
    """Return the frames as words, with the layer's kernel and stride counted in those."""
    (height, width) = layer.kernel_size
    (down, across) = layer.stride
    planes = grid.as_planes(frames).contiguous()
    colours = planes.shape[-1]
    # Up to four bytes are read as one word, if no patch and no row begins or ends among them.
    size = math.gcd(4, width * colours, across * colours, grid.sides[1] * colours)
    words = planes.flatten(-2).numpy().view(f"u{size}")
    return words, (height, width * colours // size), (down, across * colours // size)


def _patches_of_outputs(layer: nn.Module, index: Array) -> Patches | None:
    """Find a later layer's patches in the index of the layer before, without reading outputs."""
    if not _takes_patches(layer):
        return None
    return distinct_patches(index[:, None], layer.kernel_size, layer.stride, _LATER_LAYER_SHARE)


def _takes_patches(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return isinstance(layer, nn.Conv2d) and layer.padding == (0, 0)


def _looked_up(outputs: Tensor, index: Array) -> Tensor:
    rows = outputs.index_select(0, torch.from_numpy(index.ravel()))
    return rows.view(*index.shape, -1)


def distinct_patches(
    values: Array, kernel: Sequence[int], stride: Sequence[int], largest_share: float
) -> Patches | None:
    """Find the distinct patches in integers [N, planes, height, width].

    Return None if they are more than `largest_share` of all patches.
    """
    unique, inverse = _hashes(values, kernel, stride).unique(return_inverse=True)
    if len(unique) > largest_share * inverse.numel():
        return None
    # For each distinct patch, one of the positions at which it occurs.
    index = inverse.numpy()
    positions = np.empty(len(unique), np.intp)
    positions[index.ravel()] = np.arange(index.size)
    frame, row, column = np.unravel_index(positions, index.shape)
    corners = np.ravel_multi_index((frame, 0, row * stride[0], column * stride[1]), values.shape)
    return Patches(values.take(np.add.outer(corners, _offsets(values.shape[1:], *kernel))), index)


def _hashes(values: Array, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Return a 64-bit hash [N, rows, columns] of each patch: a sum with random weights.

    The values have at most 32 bits. So even their highest bit reaches half of the hash's bits, and
    two different patches of a batch practically never share a hash.
    """
    weights = _random_weights(0, values.shape[1])
    sums = np.einsum("nphw,p->nhw", values, weights, dtype=np.int64)
    for axis, (size, step) in enumerate(zip(kernel, stride, strict=True), 1):
        sums = torch.from_numpy(sums).unfold(axis, size, step).numpy() @ _random_weights(axis, size)
    return torch.from_numpy(sums)


@functools.cache
def _random_weights(seed: int, count: int) -> Array:
    """Return odd weights, so that a product that overflows loses none of a value's bits."""
    return np.random.default_rng(seed).integers(-(2**63), 2**63, count) | 1


@functools.cache
def _offsets(shape: tuple[int, ...], height: int, width: int) -> Array:
    """Return how far each entry of a patch lies from its first, in a flattened array of `shape`."""
    return np.arange(math.prod(shape)).reshape(shape)[:, :height, :width].copy()

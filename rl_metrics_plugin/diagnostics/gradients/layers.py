"""Takes a snapshot of each layer's weights and gradients, for one policy in one update."""

import math

import torch
from torch import Tensor

from rl_metrics_plugin.metrics.artifacts import BUCKETS, Histogram

from ..hooks import Tensors

_ROW = 5 + BUCKETS  # The length of what `_summary` returns.
# In a larger tensor, only evenly spaced entries go into the histogram and the update ratio. The
# strides are primes, so that they reach every row and column.
_MOST_ENTRIES = 2**16
_STRIDES = (1, 17, 67, 257, 1031, 4099)


class LayerSnapshot:
    """Summarizes each layer's weights and gradients.

    Create the snapshot before clipping. Only `read` transfers data from the device.
    """

    def __init__(self, weights: Tensors, gradients: Tensors) -> None:
        self._weights = [weights[layer] for layer in gradients]
        self._before = [_sample(weight, _STRIDES[1]).clone() for weight in self._weights]
        self._rows = {
            layer: [_summary(gradient), _summary(weights[layer])]
            for layer, gradient in gradients.items()
        }

    def after_optimizer_step(self) -> None:
        """Record how far the optimizer has moved each layer's weights."""
        for row, now, before in zip(self._rows.values(), self._weights, self._before, strict=True):
            change = (_sample(now, _STRIDES[1]) - before).double().norm()
            row.append(change[None] * math.sqrt(now.numel() / max(before.numel(), 1)))
        self._weights, self._before = [], []

    def read(self) -> dict[str, dict[str, float | Histogram]]:
        """Return each layer's metrics and histograms."""
        layers: dict[str, dict[str, float | Histogram]] = {}
        rows = [torch.cat(row) for row in self._rows.values()]
        numbers = torch.stack([row.to(rows[0].device) for row in rows]).tolist()
        for layer, row in zip(self._rows, numbers, strict=True):
            gradient, weight, change = row[:_ROW], row[_ROW:-1], row[-1]
            layers[layer] = {"gradient_norm": gradient[0], "weight_norm": weight[0]}
            if weight[0] != 0:  # A bias starts at 0, and nothing is relative to that.
                layers[layer]["update_ratio"] = change / weight[0]
            for name, summary in (("gradient", gradient), ("weight", weight)):
                _, low, high, sum_, squares, *counts = summary
                if any(counts):
                    layers[layer][name] = Histogram(low, high, sum_, squares, counts)
        return layers


def _sample(tensor: Tensor, largest_stride: int = _STRIDES[-1]) -> Tensor:
    stride = next((n for n in _STRIDES if tensor.numel() <= n * _MOST_ENTRIES), _STRIDES[-1])
    return tensor.reshape(-1)[:: min(stride, largest_stride)]


def _summary(tensor: Tensor) -> Tensor:
    """Return [norm, min, max, sum, sum of squares, *bucket counts] of `tensor`.

    All but the norm cover only the finite values. No copy of a large tensor is made.
    """
    tensor = tensor.to_dense()
    values = _sample(tensor).double()
    finite, scale = values.isfinite(), tensor.numel() / max(values.numel(), 1)
    low, high = values.where(finite, math.inf).min(), values.where(finite, -math.inf).max()
    kept, norm = values.where(finite, 0.0), values.norm() * math.sqrt(scale)
    if scale > 1:  # The extremes and the norm are those of all entries.
        least, most = (end.double() for end in tensor.aminmax())
        low, high = least.where(least.isfinite(), low), most.where(most.isfinite(), high)
        # By rows, since a long sum in float32 is inexact. It also overflows from 1e19 on.
        rows = tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
        exact = torch.linalg.vector_norm(rows, dim=1).double().norm()
        largest = torch.maximum(-least, most)
        norm = torch.maximum(norm, largest).where(exact.isinf() & largest.isfinite(), exact)
    # Not `torch.histc`, which reads the range on the host and refuses what is not finite.
    position = ((kept - low) / (high - low) * BUCKETS).nan_to_num(0.0).ceil() - 1
    counts = values.new_zeros(BUCKETS)
    counts.index_add_(0, position.clamp(0, BUCKETS - 1).long(), finite.double())
    sums = torch.stack([kept.sum(), kept @ kept])
    return torch.cat([torch.stack([norm, low, high]), sums * scale, counts * scale])

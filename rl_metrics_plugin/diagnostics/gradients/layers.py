"""Takes a snapshot of each layer's weights and gradients, for one policy in one update."""

import math

import torch
from torch import Tensor

from rl_metrics_plugin.metrics.artifacts import BUCKETS, Histogram

from ..hooks import Tensors

_ROW = 5 + BUCKETS  # The length of what `_summary` returns.


class LayerSnapshot:
    """Summarizes each layer's weights and gradients.

    Create the snapshot before clipping. Only `read` transfers data from the device.
    """

    def __init__(self, weights: Tensors, gradients: Tensors) -> None:
        self._weights = [weights[layer] for layer in gradients]
        self._before = [weight.clone() for weight in self._weights]
        self._rows = {
            layer: [_summary(gradient), _summary(weights[layer])]
            for layer, gradient in gradients.items()
        }

    def after_optimizer_step(self) -> None:
        """Record how far the optimizer has moved each layer's weights."""
        for row, now, before in zip(self._rows.values(), self._weights, self._before, strict=True):
            row.append((now - before).double().norm()[None])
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


def _summary(tensor: Tensor) -> Tensor:
    """Return [norm, min, max, sum, sum of squares, *bucket counts] of `tensor`.

    All but the norm cover only the finite values.
    """
    values = tensor.to_dense().double().ravel()
    finite = values.isfinite()
    low, high = values.where(finite, math.inf).min(), values.where(finite, -math.inf).max()
    kept = values.where(finite, 0.0)
    # Not `torch.histc`, which reads the range on the host and refuses what is not finite.
    position = ((kept - low) / (high - low) * BUCKETS).nan_to_num(0.0).ceil() - 1
    counts = values.new_zeros(BUCKETS)
    counts.index_add_(0, position.clamp(0, BUCKETS - 1).long(), finite.double())
    return torch.cat([torch.stack([values.norm(), low, high, kept.sum(), kept @ kept]), counts])

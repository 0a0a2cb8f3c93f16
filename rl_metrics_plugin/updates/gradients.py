"""Measures gradient norms and clipping on every update, and each layer now and then."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.record import BUCKETS, Histogram
from rl_metrics_plugin.metrics.reduce import Reducer
from rl_metrics_plugin.updates.diagnostic import Norms, Values, WaitingDiagnostic
from rl_metrics_plugin.updates.tensors import Tensors, global_norm, to_host
from rl_metrics_plugin.updates.update import Update

_ROUNDING = 1e-6
_LARGEST_IN_FLOAT32 = 1e18  # The square of a larger norm would overflow.
_NORMS_HELD = 256
_REDUCTIONS = {metric.name: metric.over_updates for metric in schema.GRADIENTS}

_ROW = 5 + BUCKETS  # The length of what `_summary` returns.
# In a larger tensor, only evenly spaced entries go into the histogram and the update ratio. The
# strides are primes, so that they reach every row and column.
_MOST_ENTRIES = 2**16
_STRIDES = (1, 17, 67, 257, 1031, 4099)


class GradientStatsCollector(WaitingDiagnostic):
    """The diagnostic behind `GradientSnapshots`, which documents `layer_interval`."""

    metrics = schema.GRADIENTS
    result_section = "gradients"

    def __init__(self, layer_interval: int | None = 10) -> None:
        self._interval = layer_interval
        self._iterations_to_snapshot = 0
        self._has_gradients = False  # In the running update.
        self._norms: list[Norms] = []  # They wait on the device.
        self._reducer = Reducer(_REDUCTIONS.__getitem__)
        self._started: LayerSnapshot | None = None
        self._finished: LayerSnapshot | None = None

    @property
    def wants_update(self) -> bool:
        return bool(self._interval) and self._iterations_to_snapshot <= 0

    def after_backward(self, update: Update) -> None:
        self._has_gradients = bool(update.live_gradients)
        if update.is_sharded:  # The norm of a shard is neither the model's nor a layer's.
            self._has_gradients = update.live_clipped_norm is not None
            return
        if self._interval and self.wants_update and self._has_gradients:
            self._iterations_to_snapshot = self._interval
            self._started = LayerSnapshot(update.live_weights, update.live_gradients)

    def before_optimizer_step(self, update: Update) -> None:
        if not self._has_gradients:
            return
        after = update.live_clipped_norm
        is_huge = update.grad_norm > _LARGEST_IN_FLOAT32
        if after is None or (is_huge and not update.is_sharded):
            after = global_norm(update.live_gradients, wide=is_huge)
        self.add_norms([(update.grad_norm, after)])

    def add_norms(self, norms: Sequence[Norms]) -> None:
        self._norms += norms
        if len(self._norms) >= _NORMS_HELD:
            self._reduce_norms()

    def after_optimizer_step(self, update: Update) -> None:
        if self._started:
            self._started.after_optimizer_step()
            self._finished = self._started
            self._started = None

    def after_iteration(self) -> Values:
        self._reduce_norms()
        values: dict[str, Any] = self._reducer.result()
        self._reducer = Reducer(_REDUCTIONS.__getitem__)
        if self._finished:
            values["layers"] = self._finished.read()
            self._finished = None
        self._iterations_to_snapshot -= 1
        return values

    def _reduce_norms(self) -> None:
        if self._norms:
            before, after = zip(*self._norms, strict=True)
            (on_host,) = to_host([dict(enumerate(after))])
            self._reducer.add_columns(_clipping_metrics(before, list(on_host.values())))
            self._norms = []


def _clipping_metrics(
    before: Sequence[float], after: Sequence[float]
) -> dict[str, Sequence[float]]:
    """Return each update's metrics. Any way of clipping shows as a change in the global norm."""
    pairs = zip(before, after, strict=True)
    return {
        "norm_before_clip_mean": before,
        "norm_before_clip_max": before,
        "norm_after_clip_mean": after,
        "norm_after_clip_max": after,
        "clipped_fraction": [float(abs(new - old) > _ROUNDING * old) for old, new in pairs],
        "non_finite_count": [int(not math.isfinite(norm)) for norm in before],
    }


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
        self._weights = []
        self._before = []

    def read(self) -> dict[str, dict[str, float | Histogram]]:
        """Return each layer's metrics and histograms."""
        layers: dict[str, dict[str, float | Histogram]] = {}
        rows = [torch.cat(row) for row in self._rows.values()]
        numbers = torch.stack([row.to(rows[0].device) for row in rows]).tolist()
        for layer, row in zip(self._rows, numbers, strict=True):
            gradient = row[:_ROW]
            weight = row[_ROW:-1]
            change = row[-1]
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
    finite = values.isfinite()
    scale = tensor.numel() / max(values.numel(), 1)
    low = values.where(finite, math.inf).min()
    high = values.where(finite, -math.inf).max()
    kept = values.where(finite, 0.0)
    norm = values.norm() * math.sqrt(scale)
    if scale > 1:  # The extremes and the norm are those of all entries.
        least, most = (end.double() for end in tensor.aminmax())
        low = least.where(least.isfinite(), low)
        high = most.where(most.isfinite(), high)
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

"""Measures gradient norms and clipping on every update, and each layer now and then."""

import math
from typing import Any, cast

import torch

from rl_metrics_plugin.metrics import schema

from ..base import Diagnostic, Values
from ..tensors import LayerTensors, norms
from ..update import Update
from .layers import LayerSnapshot

_ROUNDING = 1e-6


class GradientStatsCollector(Diagnostic):
    """The diagnostic behind `GradientSnapshots`, which documents `layer_interval`."""

    metrics, per_tower, _section = schema.GRADIENTS, False, "gradients"

    def __init__(self, layer_interval: int | None = 10) -> None:
        self._interval = layer_interval
        self._iterations_to_snapshot = 0
        self._unclipped: Any = None
        self._started: LayerSnapshot | None = None
        self._finished: LayerSnapshot | None = None

    def after_backward(self, update: Update) -> None:
        self._unclipped = gradients = cast(LayerTensors, update.gradients)
        if self._interval and self._iterations_to_snapshot <= 0 and gradients:
            self._iterations_to_snapshot = self._interval
            self._started = LayerSnapshot(
                cast(LayerTensors, update.weights).originals, gradients.originals
            )

    def before_optimizer_step(self, update: Update) -> Values:
        unclipped, self._unclipped = self._unclipped, None
        if not unclipped:
            return None
        before, after, clipped = update.grad_norm, cast(Any, update.grad_norm), cast(Any, 0.0)
        if update.gradients is not unclipped:
            # Comparing each layer's norm before and after serves any way of clipping.
            found = norms(cast(LayerTensors, update.gradients).originals, wide=before > 1e18)
            old = torch.stack(list(unclipped.norms.values()))
            new = torch.stack([found[k] if k in found else old.new_zeros(()) for k in unclipped])
            after, clipped = new.double().norm(), ((new - old).abs() > _ROUNDING * old).any()
        return {
            "norm_before_clip_mean": before,
            "norm_before_clip_max": before,
            "norm_after_clip_mean": after,
            "norm_after_clip_max": after,
            "clipped_fraction": clipped,
            "non_finite_count": int(not math.isfinite(before)),
        }

    def after_optimizer_step(self, update: Update) -> None:
        if self._started:
            self._started.after_optimizer_step()
            self._started, self._finished = None, self._started

    def after_iteration(self) -> Values:
        snapshot, self._finished = self._finished, None
        self._iterations_to_snapshot -= 1
        return {"layers": snapshot.read()} if snapshot else None

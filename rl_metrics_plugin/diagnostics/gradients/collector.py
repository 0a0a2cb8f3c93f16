"""Measures gradient norms and clipping on every update, and each layer now and then."""

import math
from typing import Any, cast

from torch import Tensor

from rl_metrics_plugin.metrics import schema

from ..base import Diagnostic, Values
from ..hooks import Tensors
from ..norms import global_norm
from ..tensors import CopiedOnRead
from ..update import Update
from .layers import LayerSnapshot

_ROUNDING = 1e-6


def norm_after_clip(before: float, clipped: Tensors | None) -> Tensor | float:
    """`clipped` is None if the clip is known to have left the gradients alone."""
    return before if clipped is None else global_norm(clipped, wide=before > 1e18)


def clipping_metrics(before: float, after: Any) -> dict[str, Tensor | float]:
    """Return one update's metrics. Any way of clipping shows as a change in the global norm."""
    return {
        "norm_before_clip_mean": before,
        "norm_before_clip_max": before,
        "norm_after_clip_mean": after,
        "norm_after_clip_max": after,
        "clipped_fraction": 1.0 * (abs(after - before) > _ROUNDING * before),
        "non_finite_count": int(not math.isfinite(before)),
    }


class GradientStatsCollector(Diagnostic):
    """The diagnostic behind `GradientSnapshots`, which documents `layer_interval`."""

    metrics, per_tower, _section = schema.GRADIENTS, False, "gradients"

    def __init__(self, layer_interval: int | None = 10) -> None:
        self._interval = layer_interval
        self._iterations_to_snapshot = 0
        self._unclipped: Any = None
        self._started: LayerSnapshot | None = None
        self._finished: LayerSnapshot | None = None

    @property
    def _needs_next_update(self) -> bool:
        """Only a snapshot does. For the other metrics, `clipping_metrics` is enough."""
        return bool(self._interval) and self._iterations_to_snapshot <= 0

    def after_backward(self, update: Update) -> None:
        self._unclipped = gradients = cast(CopiedOnRead, update.gradients)
        if self._interval and self._needs_next_update and gradients:
            self._iterations_to_snapshot = self._interval
            self._started = LayerSnapshot(
                cast(CopiedOnRead, update.weights).originals, gradients.originals
            )

    def before_optimizer_step(self, update: Update) -> Values:
        unclipped, self._unclipped = self._unclipped, None
        if not unclipped:
            return None
        now = cast(CopiedOnRead, update.gradients)
        after = norm_after_clip(update.grad_norm, None if now is unclipped else now.originals)
        return clipping_metrics(update.grad_norm, after)

    def after_optimizer_step(self, update: Update) -> None:
        if self._started:
            self._started.after_optimizer_step()
            self._started, self._finished = None, self._started

    def after_iteration(self) -> Values:
        snapshot, self._finished = self._finished, None
        self._iterations_to_snapshot -= 1
        return {"layers": snapshot.read()} if snapshot else None

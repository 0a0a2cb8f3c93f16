"""Reduces one shard of an update to the few numbers that show whether it is sound."""

import math

from torch import Tensor

from rl_metrics_plugin.dumps.columns import UNBOUNDED, Columns, magnitudes
from rl_metrics_plugin.dumps.root_cause import COLLAPSED_LOG_STD

from .hooks import Shard
from .norms import WeightNormMeter, global_norm, without_overflow

_UNBOUNDED = frozenset(f"batch/{name}" for name in UNBOUNDED)


def measure(
    shard: Shard, batch: Columns, weight_norm: WeightNormMeter
) -> dict[str, Tensor | float]:
    """Measure a shard, with the columns of `batch`. The numbers stay on their device."""
    measured = column_sizes(batch) if batch else {}
    measured["weights"] = weight_norm.of(shard.weights)
    measured["loss"] = shard.loss.detach() if isinstance(shard.loss, Tensor) else shard.loss
    known = shard.grad_norm
    measured["gradients"] = global_norm(shard.gradients) if known is None else known
    if (log_std := shard.log_std) is not None:
        # The mean over the batch, since a sound policy may well be certain in a few states.
        measured["log_std"] = log_std.detach().reshape(-1, log_std.shape[-1]).mean(0).min()
    return measured


def column_sizes(batch: Columns) -> dict[str, Tensor | float]:
    return {f"batch/{name}": size for name, size in magnitudes(batch).items()}


class Measurement:
    """Holds what `measure` has returned, once it is on the host.

    `sizes` are the magnitudes that are compared with those of earlier updates.
    """

    def __init__(self, shard: Shard, numbers: dict[str, float]) -> None:
        self.sizes, self.loss = numbers, numbers["loss"]
        self.has_collapsed = numbers.pop("log_std", 0.0) < COLLAPSED_LOG_STD
        self.grad_norm = without_overflow(numbers["gradients"], shard.gradients)
        numbers["loss"], numbers["gradients"] = abs(self.loss), self.grad_norm
        numbers["weights"] = without_overflow(numbers["weights"], shard.weights)
        for name in _UNBOUNDED.intersection(numbers):  # These columns may hold any value but NaN.
            if not math.isnan(numbers[name]):
                del numbers[name]

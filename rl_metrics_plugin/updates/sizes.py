"""Measures how large an update's values are, and keeps the history that they are compared with."""

import math
from collections import deque
from collections.abc import Mapping

from torch import Tensor

from rl_metrics_plugin.updates.dumps.columns import UNBOUNDED, Columns, magnitudes
from rl_metrics_plugin.updates.dumps.root_cause import COLLAPSED_LOG_STD
from rl_metrics_plugin.updates.outliers import OutlierDetector
from rl_metrics_plugin.updates.tensors import global_norm, without_overflow
from rl_metrics_plugin.updates.update import Update

RECENT_UPDATES = 32
WEIGHTS_INTERVAL = 8  # Updates. The first ones are all measured, since a wrong rate shows there.

_UNBOUNDED = frozenset(f"batch/{name}" for name in UNBOUNDED)

Terms = Mapping[str, float]


class History:
    """What later updates of one policy on one tower are compared with."""

    def __init__(self) -> None:
        self.detector = OutlierDetector()
        self.recent: deque[dict[str, float]] = deque(maxlen=RECENT_UPDATES)  # For a dump.
        self.suspect_updates = 0  # So many of the next are measured in full, after an alarm.
        self._updates = 0

    @property
    def wants_update(self) -> bool:
        return self._updates < WEIGHTS_INTERVAL or self.suspect_updates > 0

    @property
    def are_weights_due(self) -> bool:
        return self.wants_update or self._updates % WEIGHTS_INTERVAL == 0

    def is_ordinary(self, update: Update, numbers: Mapping[str, float]) -> bool:
        """A quick test that is true only if no default rule would fire on `numbers`."""
        is_in_odd_batch = update.whole_batch is not None and update.whole_batch.is_ordinary is False
        if is_in_odd_batch or has_collapsed(numbers):
            return False
        return self.detector.are_ordinary(comparable(numbers))

    def add(self, step: int, loss: float | None, terms: Terms, sizes: Mapping[str, float]) -> None:
        summary = {**terms, "step": step, "grad_norm": sizes["gradients"]}
        if loss is not None:
            summary["loss"] = loss
        if "weights" in sizes:
            summary["weight_norm"] = sizes["weights"]
        self.recent.append(summary)
        self.detector.add(sizes, step)
        self._updates += 1


def column_sizes(batch: Columns) -> dict[str, Tensor | float]:
    return {f"batch/{name}": size for name, size in magnitudes(batch).items()}


def due_column_sizes(update: Update) -> dict[str, Tensor | float]:
    """A train batch is measured once, in place of each minibatch that is cut from it."""
    whole = update.whole_batch
    if whole is None:
        return column_sizes(update.live_batch)
    return column_sizes(whole.columns()) if whole.is_ordinary is None else {}


def weight_numbers(update: Update) -> dict[str, Tensor | float]:
    numbers = {"weights": global_norm(update.live_weights)} if update.live_weights else {}
    if update.log_std is not None:
        # The mean over the batch, since a sound policy may well be certain in a few states.
        by_row = update.log_std.detach().reshape(-1, update.log_std.shape[-1])
        numbers["log_std"] = by_row.mean(0).min()
    return numbers


def comparable(numbers: Mapping[str, float]) -> dict[str, float]:
    """Turn what has been measured into the magnitudes that are compared with earlier updates."""
    return {
        name: abs(size)  # A loss may be below 0.
        for name, size in numbers.items()
        if name != "log_std" and (name not in _UNBOUNDED or math.isnan(size))
    }


def as_sizes(numbers: Mapping[str, float], update: Update) -> dict[str, float]:
    """Do what `comparable` does, and measure again each norm that has overflowed."""
    sizes = comparable(numbers)
    sizes["gradients"] = without_overflow(sizes["gradients"], update.live_gradients)
    if "weights" in sizes:
        sizes["weights"] = without_overflow(sizes["weights"], update.live_weights)
    return sizes


def has_collapsed(numbers: Mapping[str, float]) -> bool:
    """Whether a Gaussian policy has lost all of its spread."""
    return numbers.get("log_std", 0) < COLLAPSED_LOG_STD

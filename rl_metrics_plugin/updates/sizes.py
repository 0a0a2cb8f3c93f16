"""Measures how large an update's values are, and keeps the history that they are compared with."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from rl_metrics_plugin.common.time_budget import TimeBudget
from rl_metrics_plugin.updates.dumps.columns import UNBOUNDED, Columns, magnitudes
from rl_metrics_plugin.updates.dumps.root_cause import COLLAPSED_LOG_STD
from rl_metrics_plugin.updates.outliers import OutlierDetector
from rl_metrics_plugin.updates.tensors import Tensors, global_norm, without_overflow
from rl_metrics_plugin.updates.update import Update, UpdateSummary

RECENT_UPDATES = 32
# The weights are measured after this many updates while there is time, and else after
# `RECENT_UPDATES`, so that a dump's history has their norm. The first updates are all measured,
# since a wrong rate shows there.
WEIGHTS_INTERVAL = 8
_SHARE_FOR_WEIGHTS = 0.001

_UNBOUNDED = frozenset(f"batch/{name}" for name in UNBOUNDED)

Terms = Mapping[str, float]


class History:
    """What later updates of one policy on one tower are compared with."""

    def __init__(self, detector: OutlierDetector) -> None:
        self.detector = detector
        self.suspect_updates = 0  # So many of the next are measured in full, after an alarm.
        self.budget = TimeBudget(_SHARE_FOR_WEIGHTS)
        self._recent: deque[UpdateSummary] = deque(maxlen=RECENT_UPDATES)
        self._updates = 0
        self._weighed_at = 0  # How many updates there had been when the weights were last measured.

    @property
    def wants_update(self) -> bool:
        return self._updates < WEIGHTS_INTERVAL or self.suspect_updates > 0

    @property
    def weights_interval(self) -> int:
        return WEIGHTS_INTERVAL if self.budget.has_time else RECENT_UPDATES

    @property
    def updates_until_weights(self) -> int:
        """How many updates may pass before the weights have to be measured."""
        if self.wants_update:
            return 0
        return max(self._weighed_at + self.weights_interval - self._updates, 0)

    def are_ordinary(self, numbers: Mapping[str, float]) -> bool:
        """A quick test that is true only if no default rule would fire on `numbers`."""
        return not has_collapsed(numbers) and self.detector.are_ordinary(comparable(numbers))

    def add(self, updates: Sequence[UpdateSummary], sizes: Mapping[str, float]) -> None:
        """Record consecutive updates. `sizes` are the largest magnitudes among them."""
        for number, update in enumerate(updates, self._updates):
            if update.weight_norm is not None:
                self._weighed_at = number
        self._updates += len(updates)
        self._recent.extend(updates)
        self.detector.add(sizes, updates[-1].step, len(updates))

    def for_dump(self, name_terms: Callable[[Terms], Terms]) -> list[dict[str, float]]:
        rows = []
        for update in self._recent:
            row = {**name_terms(update.terms), "step": update.step, "grad_norm": update.grad_norm}
            known = {"loss": update.loss, "weight_norm": update.weight_norm}
            rows.append(row | {name: value for name, value in known.items() if value is not None})
        return rows


def column_sizes(batch: Columns) -> dict[str, Tensor | float]:
    return {f"batch/{name}": size for name, size in magnitudes(batch).items()}


def due_column_sizes(update: Update) -> dict[str, Tensor | float]:
    """A train batch is measured once, in place of each minibatch that is cut from it."""
    whole = update.whole_batch
    if whole is None:
        return column_sizes(update.live_batch)
    return column_sizes(whole.columns()) if whole.is_ordinary is None else {}


def weight_numbers(weights: Tensors, log_std: Tensor | None) -> dict[str, Tensor | float]:
    numbers = {"weights": global_norm(weights)} if weights else {}
    if log_std is not None:
        # The mean over the batch, since a sound policy may well be certain in a few states.
        by_row = log_std.detach().reshape(-1, log_std.shape[-1])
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

"""Lets an ordinary update pass on two comparisons, and leaves all bookkeeping for later.

Between a forward and a backward pass the CPU's caches forget our code, and each call is slow. So
the screen only collects the updates, and its watcher takes them in many at a time.
"""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch

from rl_metrics_plugin.updates.sizes import History, column_sizes, comparable
from rl_metrics_plugin.updates.tensors import Numbers, to_host
from rl_metrics_plugin.updates.update import UpdateSummary, WholeBatch

MeasureWeights = Callable[[], Numbers]


class Screen:
    """Screens the updates of one policy on one tower. One that it stops is shown in full.

    Args:
        history: What the updates are compared with.
        catch_up: Has the watcher count the updates that have passed. Returns whether more may pass.
        guard: Turns a fault into a warning.
    """

    def __init__(
        self, history: History, catch_up: Callable[[], bool], guard: AbstractContextManager[None]
    ) -> None:
        self.passed: deque[UpdateSummary] = deque()
        self._history = history
        self._catch_up = catch_up
        self._guard = guard
        self._room = 0  # How many updates may pass before the watcher catches up.
        self._loss_limit = 0.0
        self._norm_limit = 0.0
        self._peaks: dict[str, float] = {}  # Of the batches and weights that have passed.
        self._weight_norm: float | None = None  # For the next update.

    def lets_pass(self, update: UpdateSummary, batch: WholeBatch, weights: MeasureWeights) -> bool:
        """Test an update before its step, with its batch and its weights if those are due."""
        if len(self.passed) < self._room and batch.is_ordinary:
            return self.keep_if_ordinary(update)
        with self._guard, torch.no_grad():
            if len(self.passed) >= self._room and not self._renew(weights):
                return False
            if batch.is_ordinary is None:
                (sizes,) = to_host([column_sizes(batch.columns())])
                self.check_sizes(sizes, batch)
            return bool(batch.is_ordinary) and self.keep_if_ordinary(update)
        return False

    def _renew(self, weights: MeasureWeights) -> bool:
        if not self.open():
            return False
        if self._history.updates_until_weights:
            return True
        with self._history.budget.spending():
            (numbers,) = to_host([weights()])
        return self.check_sizes(numbers)

    def open(self) -> bool:
        """Let the watcher catch up. Return False if it has to see the next update."""
        if not self._catch_up():
            return False
        history = self._history
        self._room = history.updates_until_weights or history.weights_interval
        self._loss_limit = history.detector.lowest_limit("loss")
        self._norm_limit = history.detector.lowest_limit("gradients")
        return True

    def check_sizes(self, numbers: Mapping[str, float], batch: WholeBatch | None = None) -> bool:
        """Test what has been measured of the weights, or of `batch`. Return if it is ordinary."""
        if not self._history.are_ordinary(numbers):
            self._room = 0
            return False
        for name, size in comparable(numbers).items():
            self._peaks[name] = max(size, self._peaks.get(name, 0.0))
        self._weight_norm = numbers.get("weights", self._weight_norm)
        if batch:
            batch.is_ordinary = True
        return True

    def keep_if_ordinary(self, update: UpdateSummary) -> bool:
        """Keep an update, unless its loss or its gradient norm stands out. A NaN does."""
        if not (abs(update.loss or 0) <= self._loss_limit and update.grad_norm <= self._norm_limit):
            return False
        if self._weight_norm is not None:
            update = update._replace(weight_norm=self._weight_norm)
            self._weight_norm = None
        self.passed.append(update)
        return True

    def show_in_full(self, updates: int) -> None:
        """Have the watcher measure all of the next updates, among which one has stood out."""
        self._history.suspect_updates = updates

    def hand_over(self) -> tuple[list[UpdateSummary], dict[str, float]]:
        """Close, and hand over the updates that have passed with their largest magnitudes."""
        self._room = 0
        self._weight_norm = None
        # Another thread may be adding one.
        updates = [self.passed.popleft() for _ in range(len(self.passed))]
        if not updates:
            return [], {}
        sizes = self._peaks
        self._peaks = {}
        sizes["loss"] = max(abs(each.loss or 0) for each in updates)
        sizes["gradients"] = max(each.grad_norm for each in updates)
        return updates, sizes

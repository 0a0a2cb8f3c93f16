"""Measures what the health checks need to know of the observations and actions in a batch."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from rl_metrics_plugin.common.time_budget import TimeBudget
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.updates.diagnostic import Values, WaitingDiagnostic
from rl_metrics_plugin.updates.update import Transitions, Update

_SHARE_OF_TIME = 0.001
_FEWEST_ROWS = 16
_MOST_ROWS = 512
_MOST_FEATURES = 4096  # Rows that are larger are images, in which no repeat is looked for.


class BatchStatsCollector(WaitingDiagnostic):
    """Reads the first update of an iteration, on the first tower.

    It runs when both `HealthChecks` and `GradientSnapshots` are on. Where iterations are so short
    that this would take over its share of the time, it leaves some out.
    """

    metrics = schema.BATCH
    result_section = "batch"

    def __init__(self) -> None:
        self._columns: list[Callable[[], list[Tensor]]] = []  # Of this iteration's first update.
        self._earlier_rows: Tensor | None = None  # The fingerprints from the last measurement.
        self._budget = TimeBudget(_SHARE_OF_TIME)
        self._is_due = True

    @property
    def wants_update(self) -> bool:
        return self._is_due and not self._columns

    def after_backward(self, update: Update) -> None:
        if self.wants_update:
            transitions = cast(Transitions, update.transitions)
            self._columns = [transitions.for_later(name, _MOST_ROWS) for name in ("obs", "actions")]

    def after_iteration(self) -> Values:
        with self._budget.spending():
            values = self._measure()
        self._is_due = self._budget.has_time
        return values

    def _measure(self) -> Values:
        columns = self._columns
        self._columns = []
        leaves, actions = (column() for column in columns) if columns else ([], [])
        if not leaves or len(leaves[0]) < _FEWEST_ROWS:
            return None
        leaves = [leaf.reshape(len(leaf), -1) for leaf in leaves]
        ranges = [leaf.amax(0).double() - leaf.amin(0).double() for leaf in leaves]
        values = {"observation_range": torch.cat(ranges).max()}
        if floats := [leaf for leaf in leaves if leaf.is_floating_point()]:
            rows = torch.cat(floats, 1).float()
            values["observation_scale"] = rows.abs().mean(0).max()
            if rows.shape[1] <= _MOST_FEATURES and rows.frac().any():
                values |= self._repeats(rows)
        if len(actions) == 1 and actions[0].ndim == 1 and not actions[0].is_floating_point():
            shares = actions[0].unique(return_counts=True)[1] / len(actions[0])
            values["action_entropy"] = torch.special.entr(shares).sum()
        return values

    def _repeats(self, rows: Tensor) -> dict[str, Tensor]:
        """Count only observations that are new, since a task with few states repeats them all."""
        weights = torch.arange(rows.shape[1], device=rows.device).double().cos()
        distinct, counts = (rows * weights).sum(1).unique(return_counts=True)
        earlier = self._earlier_rows
        self._earlier_rows = distinct
        if earlier is None:
            return {}
        repeats = (counts - 1)[~torch.isin(distinct, earlier)]
        return {"repeated_observations": repeats.sum() / len(rows)}

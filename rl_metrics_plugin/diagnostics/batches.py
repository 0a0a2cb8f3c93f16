"""Measures what the health checks need to know of the observations and actions in a batch."""

import torch
import tree
from torch import Tensor

from rl_metrics_plugin.metrics import schema

from .base import Diagnostic, Values
from .update import Update

_FEWEST_ROWS, _MOST_ROWS = 16, 512
_MOST_FEATURES = 4096  # Rows that are larger are images, in which no repeat is looked for.


class BatchStatsCollector(Diagnostic):
    """Reads the first update of each iteration, on the first tower.

    It runs when both `HealthChecks` and `GradientSnapshots` are on.
    """

    metrics, per_tower, _section = schema.BATCH, False, "batch"

    def __init__(self) -> None:
        self._is_due = True
        self._earlier_rows: Tensor | None = None  # The fingerprints from the last iteration.

    def after_backward(self, update: Update) -> Values:
        if not self._is_due:
            return None
        self._is_due = False
        leaves = tree.flatten(update.transitions.get("obs", ()))
        if not leaves or len(leaves[0]) < _FEWEST_ROWS:
            return None
        leaves = [leaf[:_MOST_ROWS].reshape(min(len(leaf), _MOST_ROWS), -1) for leaf in leaves]
        ranges = [leaf.amax(0).double() - leaf.amin(0).double() for leaf in leaves]
        values = {"observation_range": torch.cat(ranges).max()}
        if floats := [leaf for leaf in leaves if leaf.is_floating_point()]:
            rows = torch.cat(floats, 1).float()
            values["observation_scale"] = rows.abs().mean(0).max()
            if rows.shape[1] <= _MOST_FEATURES and rows.frac().any():
                values |= self._repeats(rows)
        actions = update.transitions.get("actions")
        if isinstance(actions, Tensor) and actions.ndim == 1 and not actions.is_floating_point():
            shares = actions.unique(return_counts=True)[1] / len(actions)
            values["action_entropy"] = torch.special.entr(shares).sum()
        return values

    def _repeats(self, rows: Tensor) -> dict[str, Tensor]:
        """Count only observations that are new, since a task with few states repeats them all."""
        weights = torch.arange(rows.shape[1], device=rows.device).double().cos()
        distinct, counts = (rows * weights).sum(1).unique(return_counts=True)
        earlier, self._earlier_rows = self._earlier_rows, distinct
        if earlier is None:
            return {}
        repeats = (counts - 1)[~torch.isin(distinct, earlier)]
        return {"repeated_observations": repeats.sum() / len(rows)}

    def after_iteration(self) -> None:
        self._is_due = True

"""Holds a copy of an audited batch as plain arrays, with the true step behind each row."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree
from torch import Tensor

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.updates.audit import loss_graph
from rl_metrics_plugin.updates.audit.transitions import (
    Sightings,
    Step,
    TransitionRecord,
    as_rows,
    fingerprints,
)
from rl_metrics_plugin.updates.graph import Edge, edge_of

NUMBERS_BY_ROW = (
    "rewards",
    "terminateds",
    "logp",
    "new_logp",
    "values",
    "advantages",
    "value_targets",
)
COLUMNS = ("obs", "new_obs", "actions", *NUMBERS_BY_ROW)

_LONGEST_N_STEP = 32
_LEAST_MATCHED = 0.5  # Of the rows, while the record has every step that they can be from.


def correlation(first: Array, second: Array) -> float:
    """Return NaN if either is constant."""
    first = first - first.mean()
    second = second - second.mean()
    scale = math.sqrt(float(first @ first) * float(second @ second))
    return float(first @ second) / scale if scale > 1e-20 else math.nan


def are_close(first: Any, second: Any) -> Array:
    """Compare numbers that may have been rounded to float32 at different stages."""
    close: Array = np.abs(first - second) <= 1e-6 + 2e-6 * np.abs(second)
    return close


class Rows:
    """The columns that the audit knows. A row is left out where `is_real` is false."""

    def __init__(self, columns: Mapping[str, Any], is_real: Any = None) -> None:
        sizes = [math.prod(np.shape(columns[name])) for name in NUMBERS_BY_ROW if name in columns]
        shapes = (np.shape(leaf) for leaf in tree.flatten([columns.get(name) for name in COLUMNS]))
        self._all = min(sizes) if sizes else next((shape[0] for shape in shapes if shape), 0)
        mask = as_rows(is_real, self._all)
        self._kept = np.arange(self._all) if mask is None else np.flatnonzero(mask)
        self.count = len(self._kept)
        self.numbers: dict[str, Array] = {}
        for name in NUMBERS_BY_ROW:
            column = self._rows_of(columns.get(name))
            if column is not None and column.shape[1] == 1:
                self.numbers[name] = column[:, 0].astype(np.float64)
        self.is_finite = all(np.isfinite(column).all() for column in self.numbers.values())
        self.actions = self._rows_of(columns.get("actions"))
        self.obs = self._fingerprints(columns.get("obs"))
        self.new_obs = self._fingerprints(columns.get("new_obs"))
        self.sightings: list[Sightings | None] = [None] * self.count
        self.steps: dict[int, Step] = {}  # By row, where its observation was seen just once.

        # These are known after the backward pass, if `listen` was called before it.
        self.logp_gradient: Array | None = None
        self.entropy_gradient: Tensor | None = None
        self.output_gradients: dict[Edge, Tensor] = {}  # By the networks' outputs, as [rows, ...].

    def _rows_of(self, column: Any) -> Array | None:
        rows = as_rows(column, self._all)
        return None if rows is None else rows[self._kept]

    def _fingerprints(self, column: Any) -> list[int] | None:
        return fingerprints(self._rows_of(column), self.count)

    def look_up(self, record: TransitionRecord) -> None:
        """Find each row's step. If observations repeat, only a whole record says anything."""
        are_distinct = record.are_observations_distinct
        if self.obs is None or not (are_distinct or record.is_whole):
            return
        sightings = list(map(record.by_obs.get, self.obs))
        if record.is_whole and sightings.count(None) > _LEAST_MATCHED * self.count:
            return  # The loop changes its observations, and those that match do so by chance.
        self.sightings = sightings
        if are_distinct:
            self.steps = {
                row: each.first for row, each in enumerate(sightings) if each and each.count == 1
            }

    @functools.cached_property
    def last_steps(self) -> dict[int, Step]:
        """The step that has led to each row's `new_obs`, which may be n steps on. Else its own."""
        last = dict(self.steps)
        if self.new_obs is None:
            return last
        for row, step in self.steps.items():
            later: Step | None = step
            for _ in range(_LONGEST_N_STEP):
                if later is None or later.is_reset or later.new_obs == self.new_obs[row]:
                    break
                later = later.next
            if later and not later.is_reset and later.new_obs == self.new_obs[row]:
                last[row] = later
        return last

    def listen(self, loss: Any, new_logp: Any, *, is_thorough: bool) -> None:
        """Have the coming backward pass say how it treats each row. The hooks only read."""
        has_reset = any(each and each.resets == each.count for each in self.sightings)
        logp = edge_of(new_logp)
        must_search = logp is None and "advantages" in self.numbers
        tail = loss_graph.tail_of(edge_of(loss)) if is_thorough or has_reset or must_search else []
        if logp := logp or loss_graph.log_probabilities_in(tail, self._all):
            loss_graph.on_gradient(logp, self._keep_logp_gradient)
        for edge in loss_graph.entropy_terms(tail) if is_thorough else ():
            loss_graph.on_gradient(edge, functools.partial(self._keep_entropy_gradient, -1))
        for edge in loss_graph.gaussian_entropies(tail, logp) if is_thorough and logp else ():
            loss_graph.on_gradient(edge, functools.partial(self._keep_entropy_gradient, 1))
        for edge in loss_graph.outputs_by_row(tail, self._all) if has_reset or is_thorough else ():
            loss_graph.on_gradient(edge, functools.partial(self._keep_output_gradient, edge))

    def _keep_entropy_gradient(self, sign: int, gradient: Tensor) -> None:
        self.entropy_gradient = sign * gradient

    def _keep_output_gradient(self, edge: Edge, gradient: Tensor) -> None:
        self.output_gradients[edge] = gradient.reshape(self._all, -1).to("cpu", copy=True)[
            self._kept
        ]

    def _keep_logp_gradient(self, gradient: Tensor) -> None:
        if gradient.numel() == self._all:
            self.logp_gradient = gradient.double().cpu().numpy().ravel()[self._kept]

    @property
    def is_trained_on(self) -> Array | None:
        """Whether each row has given all heads a gradient, or None if that was not seen."""
        if not self.output_gradients:
            return None
        by_head = [each.any(1).numpy() for each in self.output_gradients.values()]
        is_trained: Array = np.all(by_head, axis=0)
        return is_trained

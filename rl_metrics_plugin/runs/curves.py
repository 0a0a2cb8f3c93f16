"""Holds a stored run in memory as curves, for comparisons and charts."""

import math
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array, count, flatten, mapping_at, scalar
from rl_metrics_plugin.metrics.episodes import is_placeholder

from .discover import StoredTrial
from .report import TrialReport

RETURN, EVALUATION_RETURN = "rl/sampling/return_mean", "rl/evaluation/return_mean"


class Curve(NamedTuple):
    """One metric of one run. The seconds are NaN where the run has not logged them."""

    steps: Array
    seconds: Array
    values: Array

    def at(self, step: float) -> float | None:
        """Return the value at `step`, in a straight line between two results, or None outside."""
        if not len(self.steps) or not self.steps[0] <= step <= self.steps[-1]:
            return None
        index = int(self.steps.searchsorted(step, side="right")) - 1
        if self.steps[index] == step:
            return float(self.values[index])
        near = slice(index, index + 2)
        return float(np.interp(step, self.steps[near], self.values[near]))


@dataclass(eq=False)
class Run:
    """A stored trial with its report, and with the curves of the metrics that `wants` accepts."""

    trial: StoredTrial
    report: TrialReport
    wants: Callable[[str], object] | None
    config: dict[str, Any] = field(default_factory=dict)  # With flat keys.
    names: set[str] = field(default_factory=set)  # Of all the metrics that it has.
    _points: dict[str, "array[float]"] = field(default_factory=dict)  # Step, seconds, value, ...
    _evaluation: str = ""

    @property
    def name(self) -> str:
        return self.trial.name

    def add(self, result: Mapping[str, Any]) -> None:
        """Add a normalized result. One that counts no steps is placed at its iteration."""
        if self.wants is None:
            return
        rl = dict(mapping_at(result, "rl"))
        step = count(rl.pop("step", result.get("training_iteration"))) or 0
        seconds = scalar(result.get("time_total_s"))
        untrained = mapping_at(rl.pop("step_zero", {}), "untrained")
        is_first = step and self.report.results == 1
        if is_first and self.wants(RETURN) and not is_placeholder(untrained):
            self._add_point(RETURN, 0, 0, untrained.get("return_mean"))
        evaluation, earlier = repr(rl.get("evaluation")), self._evaluation
        self._evaluation = evaluation
        for section in ("sampling", "evaluation"):
            is_repeated = section == "evaluation" and evaluation == earlier
            if is_repeated or is_placeholder(mapping_at(rl, section)):
                rl.pop(section, None)
        own = {key: value for key, value in result.items() if key not in ("rl", "config", "info")}
        for name, value in flatten({**own, "rl": rl}).items():
            self.names.add(name)
            if self.wants(name):
                self._add_point(name, step, math.nan if seconds is None else seconds, value)

    def _add_point(self, name: str, step: float, seconds: float, value: Any) -> None:
        if (number := scalar(value)) is not None:
            self._points.setdefault(name, array("d")).extend((step, seconds, number))

    def curve(self, name: str) -> Curve:
        return Curve(*np.array(self._points.get(name, ())).reshape(-1, 3).T)

    @property
    def curve_names(self) -> list[str]:
        return list(self._points)

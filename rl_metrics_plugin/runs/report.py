"""Sums up a stored trial: its return against its baselines, and its health."""

import dataclasses
import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.health.base import HealthFinding
from rl_metrics_plugin.health.history import number
from rl_metrics_plugin.metrics.episodes import is_placeholder
from rl_metrics_plugin.metrics.sources.rllib import layouts

from .readers.trial import TrialReader

_RETURNS = ("random", "untrained", "first", "best", "last")


@dataclass
class TrialReport:
    """What `report` says of one trial. `--json` prints these fields."""

    trial: str
    results: int = 0
    steps: int | None = None
    returns: dict[str, float] = field(default_factory=dict)  # By `_RETURNS`, where there is one.
    has_baseline: bool = False  # Without one, the checks on the return cannot tell.
    findings: list[HealthFinding] = field(default_factory=list)
    rules: dict[str, int] = field(default_factory=dict)  # The firings of those that have fired.
    remarks: list[str] = field(default_factory=list)
    error: str | None = None
    faults: int = 0  # How often a check or the reading of a result has failed.
    other_checks: dict[str, int] = field(default_factory=dict)  # The firings of those not run here.

    def read(self, reader: TrialReader) -> None:
        for result in reader:
            self.results += 1
            if layouts.is_normalized(result):
                self._add(result["rl"])
        self.findings, self.faults = reader.findings, reader.monitor.faults.count
        self.has_baseline = reader.monitor.health.history.baseline is not None
        for check in reader.monitor.options.checks:
            self.other_checks.pop(check.name, None)

    def _add(self, rl: dict[str, Any]) -> None:
        self.steps = count(rl.get("step", self.steps))
        self.rules, self.other_checks = (
            {
                name: n
                for name, value in mapping_at(rl, "health", kind).items()
                if (n := count(value))
            }
            for kind in ("rules", "checks")
        )
        sources = {name: mapping_at(rl, "step_zero", name) for name in ("random", "untrained")}
        for name, metrics in {**sources, "last": rl["sampling"]}.items():
            if "return_mean" in metrics and not is_placeholder(metrics):
                self.returns[name] = number(metrics, "return_mean")
        if (last := self.returns.get("last")) is not None:
            self.returns.setdefault("first", last)
            best = self.returns.get("best", math.nan)
            self.returns["best"] = last if last > best or math.isnan(best) else best

    def plain(self) -> dict[str, Any]:
        """Return the fields for strict JSON: an absent return is null, and a NaN is a string."""
        returns = {k: v if math.isfinite(v) else str(v) for k, v in self.returns.items()}
        return {**dataclasses.asdict(self), "returns": {k: returns.get(k) for k in _RETURNS}}

    def __str__(self) -> str:
        return f"{self.trial}\n" + textwrap.indent("\n".join(self._lines()), "  ")

    def _lines(self) -> list[str]:
        if self.error:
            return ["It cannot be read."]
        if not self.results:
            return ["No results."]
        if self.steps is None and not self.returns:
            return [f"Results: {self.results:,}, with no steps and no return of RL."]
        unchecked = "" if self.has_baseline else " With no baseline, the return is not checked."
        steps = "no count of" if self.steps is None else f"{self.steps:,}"
        returns = [f"{name} {self.returns[name]:.6g}" for name in _RETURNS if name in self.returns]
        unplayed = "" if "random" in self.returns else " (no step zero was played)"
        health = [
            *(str(finding).replace("\n", "\n  ") for finding in self.findings),
            *(
                f"Check {k} fired in {n:,} results of the run."
                for k, n in self.other_checks.items()
            ),
            *(
                f"Rule {k} fired {n:,} times. See rl-metrics explain."
                for k, n in self.rules.items()
            ),
        ]
        return [
            f"Results: {self.results:,}, over {steps} steps",
            f"Return: {', '.join(returns)}{unplayed}" if returns else "No episode has ended.",
            *(health or [f"No check fires.{unchecked}"]),
            *[f"Checking has failed {self.faults:,} times. See the warnings."] * bool(self.faults),
        ]

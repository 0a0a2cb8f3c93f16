"""Sums up a stored trial: its return against its baselines, and its health."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rl_metrics_plugin.common.display import json_ready
from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.common.text import printable
from rl_metrics_plugin.health.base import CannotEvaluateError
from rl_metrics_plugin.health.checks.standing import Standing
from rl_metrics_plugin.health.findings import HealthFinding, by_cause, describe
from rl_metrics_plugin.health.history import number
from rl_metrics_plugin.metrics.episodes import is_placeholder
from rl_metrics_plugin.metrics.sources.rllib import layouts

from .endings import why_unfinished
from .readers.trial import TrialReader

_RETURNS = ("random", "untrained", "first", "best", "last")
_RESULTS_TO_TELL = 3  # That a run has not gained.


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
    evaluation: dict[str, float] = field(default_factory=dict)  # Its first, best and last return.
    not_checked: dict[str, str] = field(default_factory=dict)  # Why each of these could not run.
    rollbacks: int = 0
    stop_reason: str | None = None  # Why a rule or `Rollback` has ended the run.
    crash: str | None = None  # What shows that the run has failed after its last result.
    unfinished: str | None = None  # What shows that it was interrupted, or is still going.
    has_gained: bool | None = None  # Whether the last return is clearly above the baseline.

    def read(self, reader: TrialReader, also: Callable[[Any], None] = lambda result: None) -> None:
        """Read the trial's results. `also` gets each of them too."""
        is_done = False
        for result in reader:
            self.results += 1
            also(result)
            is_done = result.get("done") is True
            self.stop_reason = str(reason) if (reason := result.get("stop_reason")) else None
            if layouts.is_normalized(result):
                self._add(result["rl"])
        health, self.faults = reader.monitor.health, reader.monitor.faults.count
        self.findings, self.not_checked = by_cause(health.log.findings), health.not_checked
        self.has_baseline = health.history.baseline is not None
        with suppress(CannotEvaluateError):
            has_gained = Standing.from_history(health.history).has_gained
            if has_gained or self.results >= _RESULTS_TO_TELL:
                self.has_gained = bool(has_gained) and math.isfinite(self.returns["last"])
        for check in reader.monitor.options.checks:
            self.other_checks.pop(check.name, None)
        if not is_done:
            self.crash = reader.trial.crash(self.steps or 0, self.rules)
            self.unfinished = None if self.crash else why_unfinished(reader.trial.folder)

    def _add(self, rl: dict[str, Any]) -> None:
        self.steps = count(rl.get("step", self.steps))
        self.rollbacks = count(mapping_at(rl, "health").get("rollbacks")) or 0
        self.rules, self.other_checks = (
            {
                name: n
                for name, value in mapping_at(rl, "health", kind).items()
                if (n := count(value))
            }
            for kind in ("rules", "checks")
        )
        for name in ("random", "untrained"):
            if (mean := _return_in(mapping_at(rl, "step_zero", name))) is not None:
                self.returns[name] = mean
        for returns, section in ((self.returns, "sampling"), (self.evaluation, "evaluation")):
            if (last := _return_in(mapping_at(rl, section))) is not None:
                best = returns.get("best", math.nan)
                returns.setdefault("first", last)
                returns.update(best=last if last > best or math.isnan(best) else best, last=last)

    @property
    def severities(self) -> set[str]:
        """Those of its findings. A stop or a crash is an error, and any other check a warning."""
        has_ended = self.stop_reason or self.crash
        others = {"error"} if has_ended else {"warning"} if self.other_checks else set()
        return others | {finding.severity for finding in self.findings}

    def plain(self) -> dict[str, Any]:
        """Return the fields for strict JSON: an absent return is null, and a NaN is a string."""
        return {
            **dataclasses.asdict(self),
            "returns": _plain(self.returns, _RETURNS),
            "evaluation": _plain(self.evaluation, _RETURNS[2:]),
        }

    def __str__(self) -> str:
        return f"{printable(self.trial, keep='')}\n" + textwrap.indent(
            "\n".join(self.lines()), "  "
        )

    def lines(self) -> list[str]:
        if self.error:
            return ["It cannot be read."]
        if not self.results:
            return ["No results.", *filter(None, [self.crash, self.unfinished])]
        if self.steps is None and not self.returns and not self.evaluation:
            return [f"Results: {self.results:,}, with no steps and no return of RL."]
        unchecked = "" if self.has_baseline else " With no baseline, the return is not checked."
        steps = "no count of" if self.steps is None else f"{self.steps:,}"
        unplayed = "" if "random" in self.returns else " (no step zero was played)"
        no_episode = f"No {'training ' * bool(self.evaluation)}episode has ended."
        health = [
            *filter(None, [self.crash]),
            *map(describe, self.findings),
            *(
                f"Check {k} fired in {n:,} results of the run."
                for k, n in self.other_checks.items()
            ),
            *(
                f"Rule {k} fired {n:,} time{'s' * (n > 1)}. See rl-metrics explain."
                for k, n in self.rules.items()
            ),
        ]
        return [
            f"Results: {self.results:,}, over {steps} steps",
            *filter(None, [self.unfinished]),
            f"Return: {_listed(self.returns)}{unplayed}" if self.returns else no_episode,
            *[f"Evaluation: {_listed(self.evaluation)}"] * bool(self.evaluation),
            *(health or [f"No check fires.{unchecked}"]),
            *[f"Rollbacks: {self.rollbacks:,}"] * bool(self.rollbacks),
            *[f"It was stopped: {printable(self.stop_reason or '')}"] * bool(self.stop_reason),
            *self._unchecked_lines(),
            *[f"Checking has failed {self.faults:,} times. See the warnings."] * bool(self.faults),
        ]

    def _unchecked_lines(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for check, reason in self.not_checked.items():
            by_reason.setdefault(reason, []).append(check)
        return [f"Not checked, since {why}: {', '.join(names)}" for why, names in by_reason.items()]


def _return_in(metrics: Mapping[str, Any]) -> float | None:
    has_one = "return_mean" in metrics and not is_placeholder(metrics)
    return number(metrics, "return_mean") if has_one else None


def _listed(returns: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {returns[name]:.6g}" for name in _RETURNS if name in returns)


def _plain(returns: Mapping[str, float], names: Sequence[str]) -> dict[str, float | str | None]:
    return {name: json_ready(returns.get(name)) for name in names}

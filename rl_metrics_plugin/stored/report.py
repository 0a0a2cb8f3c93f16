"""Sums up a stored trial: its return against its baselines, and its health."""

import dataclasses
import math
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_metrics_plugin.common.display import counted, json_ready, printable
from rl_metrics_plugin.common.nested import Array, count, mapping_at
from rl_metrics_plugin.health.checks import BUILT_IN
from rl_metrics_plugin.health.checks.values import NON_FINITE_RULE, NanOrInf
from rl_metrics_plugin.health.findings import HealthFinding, by_cause, describe
from rl_metrics_plugin.health.goal import (
    EVALUATION_RETURN,
    RETURN,
    WIN_RATE,
    at_step_zero,
    noun_for,
)
from rl_metrics_plugin.health.history import CannotEvaluateError, ReturnVsBaseline
from rl_metrics_plugin.health.invariants import INVARIANTS, why_not_checked
from rl_metrics_plugin.metrics.record import Event, Severity
from rl_metrics_plugin.metrics.sources.libraries import Axis
from rl_metrics_plugin.metrics.sources.rllib_layouts import is_normalized
from rl_metrics_plugin.run.stalls.watchdog import STALL
from rl_metrics_plugin.stored.discover import why_unfinished
from rl_metrics_plugin.stored.logs.base import Table
from rl_metrics_plugin.stored.readers.columns import NOTHING, Series
from rl_metrics_plugin.stored.trial_reader import TrialReader
from rl_metrics_plugin.stored.windows import rows_to_check

MARKED_STAGES = "rl/health/marked_stages"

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
    # What the run has recorded of its rules, its rollbacks and the checks that are not run here.
    events: list[Event] = field(default_factory=list)
    judged_by: str = RETURN  # The key of the metric that `has_gained` and the checks go by.
    judged: dict[str, float] = field(default_factory=dict)  # Its first, best and last value.
    stages: list[int] = field(default_factory=list)  # The step at which each later stage began.
    names_its_stage: bool = False  # So that, without a later one, it is known to be in its first.
    has_no_episode: bool = False  # Whether the last result says that none has ended.
    axis: Axis = "steps"  # What the steps of its findings count.
    axis_end: int | None = None  # Where its last result stands on that axis.
    checked_results: int = 0
    is_done: bool = False  # Whether its last result says that it is the last.
    nan_step: int | None = None  # Where the NaN or the infinity began with which the run ends.
    stall: str | None = None  # What the watchdog has said, if the run has not gone on since.
    random: float | None = None  # What a random policy gets in the judged metric.

    def read(self, reader: TrialReader, table: Table) -> None:
        """Take the returns from all results, and check those that `rows_to_check` picks."""
        log = reader.log
        columns = table.columns
        self.results = log.size
        self.axis = log.axis
        self.axis_end = int(table.steps[-1]) if log.size else None
        keys = dict.fromkeys([RETURN, EVALUATION_RETURN, reader.goal.metric or WIN_RATE])
        rows = rows_to_check(
            log.size,
            log.logged,
            returns=[columns.get(key, NOTHING) for key in keys],
            stages=[columns.get(key, NOTHING) for key in (reader.goal.stage, MARKED_STAGES)],
        )
        self.checked_results = len(rows)
        self.names_its_stage = reader.goal.stage in columns

        last_health: Mapping[str, Any] = {}
        for record in reader.records(rows):
            result = record.result
            self.is_done = result.get("done") is True
            self.stop_reason = str(reason) if (reason := result.get("stop_reason")) else None
            if is_normalized(result):
                self._add(result["rl"])
                self.judged_by = reader.goal.metric_for(result)
                self.random = at_step_zero(result, "random", self.judged_by)
                self.stages += [event.step for event in record.events if event.kind == "stage"]
                last_health = mapping_at(result, "rl", "health")
        if self.stages:  # Step zero was played in the first.
            self.random = None
        if log.axis != "steps":
            self.steps = None
        self.returns |= _first_best_last(columns.get(RETURN, NOTHING))
        self.evaluation = _first_best_last(columns.get(EVALUATION_RETURN, NOTHING))
        judged = columns.get(self.judged_by, NOTHING)
        in_stage = table.steps[judged.rows] >= max(self.stages, default=0)
        self.judged = _first_best_last(judged.where(in_stage))

        health = reader.health
        self.faults = reader.faults.count
        self.remarks = reader.remarks
        self.events = reader.events
        self.findings = by_cause(reader.findings(table))
        self.not_checked = _left_unchecked_by_the_run(last_health) | health.not_checked
        for finding in self.findings:
            self.other_checks.pop(finding.check, None)
        self.has_baseline = health.history.baseline is not None
        with suppress(CannotEvaluateError):
            has_gained = ReturnVsBaseline.of(health.history).has_gained
            if has_gained or self.results >= _RESULTS_TO_TELL:
                self.has_gained = bool(has_gained) and math.isfinite(self.judged.get("last", 0))
        for check in reader.checks:
            self.other_checks.pop(check.name, None)
        if not self.is_done:
            self.crash = reader.trial.crash(self.steps or 0, self.rules)
            self.unfinished = None if self.crash else why_unfinished(reader.trial.folder)
        for event in self.events:
            if event.kind == "rule":  # It may have fired after the last result.
                self.rules.setdefault(event.name, 1)
        self.nan_step = self._start_of_nan(table.steps)
        stalls = [event for event in self.events if event.name == STALL]
        if stalls and stalls[-1].kind == STALL and not (self.is_done or self.crash):
            self.stall = stalls[-1].seen

    def _start_of_nan(self, steps: Array) -> int | None:
        """The rule names the very update, whereas the check sees the result that follows it."""
        lasting = [f for f in self.findings if f.check == NanOrInf.name and f.recovered_at is None]
        onset = min((finding.onset for finding in lasting), default=None)
        if onset is None and not (self.crash or self.stop_reason):
            return None
        seen_at = (self.axis_end or 0) if onset is None else onset
        last_fine = max(steps[steps < seen_at].tolist(), default=0)
        fired = [e.step for e in self.events if e.name == NON_FINITE_RULE and e.step >= last_fine]
        return min(fired if onset is None else [onset, *fired], default=None)

    @property
    def problems(self) -> list[str]:
        """Name what is wrong with the run at its end: causes only, and the gravest first."""
        ends = {
            "unreadable": self.error,
            "NaN": self.nan_step is not None,
            "stalled": self.stall,
            "crashed": self.crash,
            "stopped": self.stop_reason,
        }
        lasting = [f for f in self.findings if f.recovered_at is None and f.severity != "info"]
        lasting.sort(key=lambda finding: finding.severity != "error")
        names = [name for name, holds in ends.items() if holds]
        names += [finding.follows_from or finding.check for finding in lasting]
        names += [*self.rules, *self.other_checks]
        told_as_nan = (NanOrInf.name, NON_FINITE_RULE) if ends["NaN"] else ()
        return [name for name in dict.fromkeys(names) if name not in told_as_nan]

    @property
    def nan_onset(self) -> str:
        """Words such as "NaN from step 512", for a run that has a `nan_step`."""
        at = f"{self.nan_step or 0:,}"
        return f"NaN from step {at}" if self.axis == "steps" else f"NaN from {at} {self.axis} on"

    @property
    def has_error(self) -> bool:
        """Whether one of its `problems` is an error."""
        lasting = (f for f in self.findings if f.severity == "error" and f.recovered_at is None)
        return any([self.error, self.stall, self.crash, self.stop_reason, *lasting])

    @property
    def is_mostly_unchecked(self) -> bool:
        return sum(check.name in self.not_checked for check in BUILT_IN) > len(BUILT_IN) / 2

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
            mean = at_step_zero({"rl": rl}, name, RETURN)
            if mean is not None:
                self.returns[name] = mean
        self.has_no_episode = mapping_at(rl, "sampling").get("episodes") == 0

    @property
    def severities(self) -> set[Severity]:
        """Those of its findings. A stop or a crash is an error.

        A check that is not run here has the severity that the run recorded, or else is a warning.
        """
        severities: set[Severity] = {finding.severity for finding in self.findings}
        if self.stop_reason or self.crash or self.stall:
            severities.add("error")
        for check in self.other_checks:
            severities |= {each.severity for each in self._findings_of(check)} or {"warning"}
        return severities

    def plain(self) -> dict[str, Any]:
        """Return the fields for strict JSON: an absent return is null, and a NaN is a string."""
        return {
            **dataclasses.asdict(self),
            "returns": _plain(self.returns, _RETURNS),
            "random": json_ready(self.random),
            "judged": _plain(self.judged, _RETURNS[2:]),
            "evaluation": _plain(self.evaluation, _RETURNS[2:]),
        }

    def __str__(self) -> str:
        return f"{printable(self.trial, keep='')}\n" + textwrap.indent(
            "\n".join(self.lines()), "  "
        )

    def lines(self, *, with_findings: bool = True) -> list[str]:
        if self.error:
            return ["It cannot be read."]
        if not self.results:
            return ["No results.", *self._health_lines(), *filter(None, [self.unfinished])]
        if self.steps is None and not (self.returns or self.evaluation or self.not_checked):
            return [f"Results: {self.results:,}, with no steps and no return of RL."]
        length = f"{self.axis_end or 0:,} {self.axis}"
        lines = [f"Results: {self.results:,}, over {length}"]
        if self.axis != "steps":
            lines[0] += f". It has no count of steps, so a step below is one of its {self.axis}."
        if self.unfinished:
            lines.append(self.unfinished)
        if self.judged_by == WIN_RATE:
            lines.append("It plays against itself, so its return says nothing.")
        elif self.returns:
            has_step_zero = self.returns.keys() & {"random", "untrained"}
            unplayed = "" if has_step_zero else " (no step zero was played)"
            lines.append(f"Return: {_listed(self.returns)}{unplayed}")
        elif self.has_no_episode:
            lines.append(
                "No training episode has ended." if self.evaluation else "No episode has ended."
            )
        else:
            lines.append(
                "The return of training was not logged."
                if self.evaluation
                else "The return was not logged."
            )
        if self.evaluation:
            lines.append(f"Evaluation: {_listed(self.evaluation)}")
        if self.judged_by != RETURN or self.stages:
            stage = f", in its stage from step {self.stages[-1]:,}" if self.stages else ""
            baseline = {} if self.random is None else {"random": self.random}
            values = _listed(baseline | self.judged) if self.judged else "no result has it"
            lines.append(f"Judged by {printable(noun_for(self.judged_by))}{stage}: {values}")

        unchecked = "" if self.has_baseline else " With no baseline, the return is not checked."
        lines += self._health_lines(with_findings)
        if not self._health_lines():
            lines.append(f"No check fires.{unchecked}")
        if self.rollbacks:
            lines.append(f"Rollbacks: {self.rollbacks:,}")
        if self.stop_reason:
            lines.append(f"It was stopped: {printable(self.stop_reason)}")
        lines += self._unchecked_lines()
        if self.checked_results < self.results:
            lines.append(
                f"The checks have seen {self.checked_results:,} of the results. All were searched"
                " for NaN."
            )
        if self.faults:
            lines.append(f"Checking has failed {self.faults:,} times. See the warnings.")
        return lines

    def _health_lines(self, with_findings: bool = True) -> list[str]:
        lines = list(filter(None, [self.crash, self.stall and printable(self.stall)]))
        lines += map(describe, self.findings) if with_findings else ()
        for check, results in self.other_checks.items():
            lines.append(f"Check {check} fired in {results:,} results of the run.")
            lines += [
                textwrap.indent(printable(each.text), "  ") for each in self._findings_of(check)
            ]
        for rule, firings in self.rules.items():
            lines.append(f"Rule {rule} fired {counted(firings, 'time')}. See rl-metrics explain.")
        return lines

    def _findings_of(self, check: str) -> list[Event]:
        return [each for each in self.events if (each.kind, each.name) == ("finding", check)]

    def _unchecked_lines(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for check, reason in self.not_checked.items():
            by_reason.setdefault(reason, []).append(check)
        return [f"Not checked, since {why}: {', '.join(names)}" for why, names in by_reason.items()]


def _first_best_last(series: Series) -> dict[str, float]:
    values = series.values
    if not len(values):
        return {}
    return {
        "first": values[0].item(),
        "best": np.fmax.reduce(values).item(),
        "last": values[-1].item(),
    }


def _left_unchecked_by_the_run(health: Mapping[str, Any]) -> dict[str, str]:
    """Give the reasons of the audit's checks and of the user's own, which do not run here."""
    missing = mapping_at(health, "not_shown").keys()
    return {
        name: why_not_checked(name, missing)
        if name in INVARIANTS
        else "the run could not evaluate them"
        for name, value in mapping_at(health, "not_checked").items()
        if count(value)
    }


def _listed(returns: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {returns[name]:.6g}" for name in _RETURNS if name in returns)


def _plain(returns: Mapping[str, float], names: Sequence[str]) -> dict[str, float | str | None]:
    return {name: json_ready(returns.get(name)) for name in names}

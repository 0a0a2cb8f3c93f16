"""Gives a stored trial's results as the callbacks of a live run would have made them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array, count, mapping_at, with_value
from rl_metrics_plugin.health.check import HealthCheck
from rl_metrics_plugin.health.checks import BUILT_IN, checks_that_run
from rl_metrics_plugin.health.checks.values import NanOrInf
from rl_metrics_plugin.health.findings import HealthCheckRunner, HealthFinding
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, STAGE, Goal
from rl_metrics_plugin.health.invariants import INVARIANTS
from rl_metrics_plugin.loggers.events import EVENTS, StoredEvents
from rl_metrics_plugin.metrics.record import Event, Record
from rl_metrics_plugin.metrics.sources.named import Tag
from rl_metrics_plugin.metrics.sources.rllib_layouts import is_normalized
from rl_metrics_plugin.stored.configs import StoredConfig
from rl_metrics_plugin.stored.discover import StoredTrial
from rl_metrics_plugin.stored.logs.base import LOGGED_SAMPLING, Table
from rl_metrics_plugin.stored.logs.opening import LogOpener
from rl_metrics_plugin.stored.readers.files import WholeFiles
from rl_metrics_plugin.stored.recorded import with_recorded


class ReadOptions(NamedTuple):
    """Says how stored results are read and checked."""

    runs_checks: bool = True
    ignore: Sequence[str] = ()  # Built-in checks to leave out, besides those that the run did.
    own_checks: Sequence[HealthCheck] = ()
    own_tags: Sequence[Tag] = ()
    metric: str | None = None  # These two take the place of what the run has recorded.
    stage: str | None = None
    files: WholeFiles = WholeFiles()


class TrialReader:
    """Opens a stored trial, and checks its results one at a time. Ask for its `records` once.

    The built-in checks run anew, with the options that the run has recorded for each stretch.
    """

    def __init__(
        self,
        trial: StoredTrial,
        config: StoredConfig,
        options: ReadOptions,
        advance: Callable[[int], None],
    ) -> None:
        self.trial = trial
        self.faults = Faults(trial.name)
        self._config = config.for_checks
        self._remarks = list(config.remarks)
        self._opener = LogOpener(trial, options.own_tags, advance, self.faults, options.files)
        self.log = self._opener.open(self._config)
        self.health = HealthCheckRunner(self.faults, {}, {})
        if self.log.axis != "steps":
            self.health.history.axis = self.log.axis
        if self.log.is_resumed:
            self.health.history.is_whole = False
        self._is_checked_whole = True

        recorded = StoredEvents.read(trial.folder)
        self.stop = recorded.starts[-1].stop if recorded.starts else {}
        for line in recorded.damaged_lines[:1]:
            self._remarks.append(
                f"{trial.folder / EVENTS}, line {line}: it is damaged, and left out."
            )
        # The user's own checks may have taken the places of built-in ones.
        replaced = {
            str(name) for start in recorded.starts for name in _listed(start.options.get("checks"))
        }
        self._built_in = {check.name for check in BUILT_IN} - replaced
        self._stretches = deque(
            (start.step, self._checks_for(options, mapping_at(start.options, "health")))
            for start in recorded.starts
        )
        self.checks = (
            self._stretches.popleft()[1] if self._stretches else self._checks_for(options, {})
        )
        goal = Goal.in_options(recorded.starts[-1].options if recorded.starts else {})
        is_evaluated = self.log.library.is_judged_by_evaluation and any(
            row.name == "evaluation/return_mean" and row.tag in self.log.logged
            for row in self.log.library.tags
        )
        usual = goal.metric or (EVALUATION_RETURN if is_evaluated else None)
        self.goal = Goal(options.metric or usual, options.stage or goal.stage)
        was_checked = self.goal == goal and all(
            start.options.get("health") is not None for start in recorded.starts
        )
        self._recorded = recorded.events if recorded.starts and was_checked else None
        self._own_checks = {check.name for check in options.own_checks}
        rerun = self._built_in | {check.name for check in self.checks}
        self._audited: deque[Event] = deque()  # The audit cannot run again, so its findings stand.
        if self.checks:
            rerun |= {*INVARIANTS, STAGE}
            kept = INVARIANTS.keys() - set(options.ignore)
            self._audited.extend(
                e for e in recorded.events if e.kind == "finding" and e.name in kept
            )
        # What no check that runs here would say again.
        self.events = [
            e for e in recorded.events if e.kind in ("rule", "rollback") or e.name not in rerun
        ]
        self._latest_rl: Mapping[str, Any] = {}

    def _checks_for(self, options: ReadOptions, recorded: Mapping[str, Any]) -> list[HealthCheck]:
        if not options.runs_checks:
            return []
        try:
            ignore = [*options.ignore, *recorded.get("ignore", ())]
            thresholds = {name: float(x) for name, x in recorded.get("thresholds", {}).items()}
            built_in = checks_that_run(ignore, thresholds)
        except (TypeError, ValueError, AttributeError) as error:
            self._remarks.append(f"{self.trial.folder / EVENTS}: its options are not used. {error}")
            built_in = checks_that_run(options.ignore, {})
        kept = [check for check in built_in if check.name in self._built_in]
        return list({check.name: check for check in (*kept, *options.own_checks)}.values())

    def _follow_restores(self, step: int) -> None:
        """Go on with the checks that the run had at `step`, as its own monitor did."""
        while self._stretches and self._stretches[0][0] < step:
            _, self.checks = self._stretches.popleft()
            self.health = HealthCheckRunner(self.faults, self._latest_rl, self.health.state_dict())

    @property
    def remarks(self) -> list[str]:
        return [*self._opener.remarks, *self._remarks]

    def records(self, rows: Array | None = None) -> Iterator[Record]:
        """Yield the results in these rows, or else all."""
        rows = np.arange(self.log.size) if rows is None else rows
        self._is_checked_whole = len(rows) == self.log.size
        waiting = deque(self.events)
        for result in self.log.results(rows):
            result.setdefault("config", self._config)
            logged = result.pop(LOGGED_SAMPLING, None)
            record = self._checked(result)
            if logged is not None:
                record.result = with_value(record.result, ("rl", "sampling"), logged)
            step = count(mapping_at(record.result, "rl").get("step")) or 0
            while waiting and waiting[0].step <= step:
                record.events.append(waiting.popleft())
            yield record
        self._audit_findings(math.inf)  # The run may have failed before its next result.

    def findings(self, table: Table) -> list[HealthFinding]:
        """Return the run's findings, once its `records` have been gone through."""
        found = self.health.log.findings
        if self._recorded is not None:
            patience = {
                check.name: check.patience
                for check in self.checks
                if check.name not in self._own_checks
            }
            is_whole = self._is_checked_whole
            found = with_recorded(found, self._recorded, patience, table, is_whole=is_whole)
        stray = self.log.stray_value
        is_wanted = any(check.name == NanOrInf.name for check in self.checks)
        if stray and is_wanted and all(each.check != NanOrInf.name for each in found):
            step = int(table.steps[stray.row]) if self.log.size else 0
            seen = (
                f"The metric {stray.tag} is {stray.value}, at {stray.own_step:,} on its own axis."
            )
            found = [*found, HealthFinding(NanOrInf.name, None, step, seen, "", "error", step)]
        return found

    def _audit_findings(self, step: float) -> list[Event]:
        events = []
        while self._audited and self._audited[0].step <= step:
            each = self._audited.popleft()
            finding = HealthFinding(
                each.name, each.policy, each.step, each.seen, each.advice, each.severity, each.step
            )
            events += self.health.add_finding(finding)
        return events

    def _checked(self, result: dict[str, Any]) -> Record:
        if not (self.checks and is_normalized(result)):
            return Record(result)

        # The counts of a user's own checks stay as they were stored.
        self._follow_restores(count(result["rl"].get("step")) or 0)
        built_in = self._built_in
        own = {check.name for check in self.checks}
        for part, rerun in (
            ("checks", built_in | INVARIANTS.keys()),
            ("not_checked", built_in | own),
        ):
            if counts := mapping_at(result, "rl", "health", part):
                kept = {name: n for name, n in counts.items() if name not in rerun}
                result = with_value(result, ("rl", "health", part), kept)
        events = self._audit_findings(count(result["rl"].get("step")) or 0)
        with self.faults.guard("A result's health is not checked"):
            events += self.health.add(result, self.checks, goal=self.goal)
        rollbacks = count(mapping_at(result, "rl", "health").get("rollbacks"))
        self.health.history.count_rollbacks(rollbacks or 0)
        self._latest_rl = result["rl"]
        return Record(result, events)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []

"""Runs the health checks on a run's results, and keeps what they have found."""

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from rl_metrics_plugin.common.display import counted
from rl_metrics_plugin.common.extension import RunningCopy
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, flatten, mapping_at, with_value
from rl_metrics_plugin.common.validation import spelling_hint
from rl_metrics_plugin.health.check import HealthCheck, ResultView, Role, meaning_of
from rl_metrics_plugin.health.checks.values import NanOrInf
from rl_metrics_plugin.health.goal import STAGE, Goal
from rl_metrics_plugin.health.history import CannotEvaluateError, RunHistory
from rl_metrics_plugin.health.invariants import INVARIANTS, RUINOUS, Violation
from rl_metrics_plugin.metrics.record import Event, Severity
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.metrics.schema import POLICY_SECTIONS, Declared, knows

_DEPTH = {role: depth for depth, role in enumerate(get_args(Role))}

_MUCH_WORSE = 1.5
_MOST_TIMES_OF_AN_ERROR = 3

RESULTS_TO_RECOVER = 3
_RESULTS_FOR_A_METRIC = 20  # After these, the metric by which a run is judged should have come.


@dataclass(frozen=True)
class HealthFinding:
    """What a check has seen, when it first fired. `report --json` prints these fields."""

    check: str
    policy: str | None
    step: int
    seen: str
    advice: str
    severity: Severity = "warning"
    onset: int = 0  # The step of the first of the results in a row that showed the problem.
    recovered_at: int | None = None
    relapses: int = 0
    follows_from: str | None = None  # The check whose finding is the likely cause of this one.

    @property
    def subject(self) -> str:
        whose = "" if self.policy in (None, DEFAULT_POLICY) else f" of policy {self.policy}"
        return f"{self.check}{whose}"

    def __str__(self) -> str:
        cause = [f"It probably follows from {self.follows_from}."] if self.follows_from else []
        # Advice on a consequence would only distract from its cause.
        advice = [self.advice] if not cause or self.severity == "error" else []
        seen = f"Check {self.subject}, at step {self.step:,}: {self.seen}"
        return f"{seen}\n{' '.join(cause + advice)}".rstrip()

    def as_event(self) -> Event:
        return Event(
            "finding",
            self.check,
            self.step,
            str(self),
            self.severity,
            self.policy,
            seen=self.seen,
            advice=self.advice,
            follows_from=self.follows_from,
        )

    def course(self) -> str:
        """Return a sentence on the finding's severity, its onset and its recovery."""
        text = f"Severity: {self.severity}. It began at step {self.onset:,}"
        if self.relapses:
            text += f", came back {counted(self.relapses, 'time')}"
        if self.recovered_at is None:
            return f"{text}, and still holds at the last result."
        return f"{text}, and the run has recovered since step {self.recovered_at:,}."


@dataclass
class _Entry:
    finding: HealthFinding
    role: Role
    size: float  # How bad it has been at its worst, if its check can tell.
    last_fine_step: int = -1  # Before its onset. It cannot explain what had begun by then.


class FindingLog:
    """Holds a run's findings in the order in which they were made."""

    def __init__(self, state: Iterable[Mapping[str, Any]] = ()) -> None:
        self._entries = [
            _Entry(**{**each, "finding": HealthFinding(**each["finding"])}) for each in state
        ]

    def state(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(entry) for entry in self._entries]

    @property
    def findings(self) -> list[HealthFinding]:
        return [entry.finding for entry in self._entries]

    def fire(
        self, finding: HealthFinding, role: Role, size: float, last_fine_step: int = -1
    ) -> HealthFinding | None:
        """Record that a check fires. Return its finding if that is news, and not a repeat."""
        known = self._latest(finding.check, finding.policy)
        if known and known.finding.severity == finding.severity:
            had_ended = known.finding.recovered_at is not None
            is_worse = size > _MUCH_WORSE * known.size
            if not (had_ended and (is_worse or self._is_error_to_repeat(finding))):
                relapses = known.finding.relapses + (1 if had_ended else 0)
                known.size = max(known.size, size)
                self._change(known, recovered_at=None, relapses=relapses)
                return None
        entry = _Entry(finding, role, size, last_fine_step)
        if role != "alone":
            self._link(entry)
        self._entries.append(entry)
        return entry.finding

    def _is_error_to_repeat(self, finding: HealthFinding) -> bool:
        """An error that comes back is news, unless it keeps coming and going."""
        earlier = sum(each.subject == finding.subject for each in self.findings)
        return finding.severity == "error" and earlier < _MOST_TIMES_OF_AN_ERROR

    def recover(self, check: str, policy: str | None, step: int) -> str | None:
        """Record that a problem has been gone since `step`. The first time, return what to say."""
        known = self._latest(check, policy)
        if known is None or known.finding.recovered_at is not None:
            return None
        self._change(known, recovered_at=step)
        lines = [f"The run has recovered from {known.finding.subject}, at step {step:,}."]
        # Symptoms may outlast their cause. A link that does so is a problem of its own.
        effects = [e for e in self._lasting(policy) if e.finding.follows_from == check]
        if lead := next((entry for entry in effects if entry.role == "link"), None):
            self._put_under(lead, effects)
            lines.append(f"{lead.finding.subject} still holds. {lead.finding.advice}")
        return None if known.finding.relapses and not lead else " ".join(lines)

    def _lasting(self, policy: str | None) -> list[_Entry]:
        """Return the findings that still hold, and could be tied to one on `policy`."""
        return [
            entry
            for entry in self._entries
            if entry.role != "alone"
            and entry.finding.recovered_at is None
            and len({entry.finding.policy, policy} - {None}) < 2
        ]

    def _link(self, new: _Entry) -> None:
        """Put a new finding under the one that leads, unless it explains that one."""
        lasting = [
            e for e in self._lasting(new.finding.policy) if e.finding.check != new.finding.check
        ]
        if not lasting:
            return
        first = lasting[0].finding
        lead_name = first.follows_from or first.check
        family = [
            e for e in self._entries if lead_name in (e.finding.check, e.finding.follows_from)
        ]
        if _DEPTH[new.role] < min(_DEPTH[entry.role] for entry in family):
            self._put_under(new, family)
        elif (
            new.role != "cause"
            and lead_name != new.finding.check
            and all(
                e.last_fine_step < new.finding.onset for e in family if e.finding.check == lead_name
            )
        ):
            self._change(new, follows_from=lead_name)

    def _put_under(self, lead: _Entry, entries: Iterable[_Entry]) -> None:
        """A cause never comes after its effect, so what had begun before `lead` stays as it is."""
        for entry in entries:
            if entry is lead:
                self._change(entry, follows_from=None)
            elif entry.finding.onset > lead.last_fine_step:
                self._change(entry, follows_from=lead.finding.check)

    def _latest(self, check: str, policy: str | None) -> _Entry | None:
        entries = reversed(self._entries)
        return next(
            (e for e in entries if (e.finding.check, e.finding.policy) == (check, policy)), None
        )

    @staticmethod
    def _change(entry: _Entry, **changes: Any) -> None:
        entry.finding = dataclasses.replace(entry.finding, **changes)


def by_cause(findings: Sequence[HealthFinding]) -> list[HealthFinding]:
    """Sort findings for a reader: what lasts comes first, and each cause before its effects."""
    leads = [finding for finding in findings if finding.follows_from is None]
    lasting = {each.follows_from for each in findings if each.recovered_at is None}
    leads.sort(
        key=lambda lead: (
            lead.recovered_at is not None and lead.check not in lasting,
            lead.severity == "info",
        )
    )
    ordered: list[HealthFinding] = []
    for lead in leads:
        effects = (each for each in findings if each.follows_from == lead.check)
        ordered += [lead, *(each for each in effects if each not in ordered)]
    return ordered + [finding for finding in findings if finding not in ordered]


def describe(finding: HealthFinding) -> str:
    """Return a finding's lines in a report. A consequence is indented under its cause."""
    first, *advice = str(finding).splitlines()
    text = "\n  ".join([first, *advice, finding.course()])
    return textwrap.indent(text, "    " if finding.follows_from else "")


class Streak(NamedTuple):
    """The latest results in a row that agree on whether there is a problem. Stored as a list."""

    is_bad: bool = False
    results: int = 0
    first_step: int = 0
    last_fine_step: int = -1  # That of the latest result in which there was none.


class HealthCheckRunner:
    """Keeps a copy of each check, and counts for how many results in a row it has seen a problem.

    After a restore, `rl` is from the checkpoint's result and `state` is what `state_dict` returned
    then. If that has no history, it starts from `rl`.
    """

    def __init__(self, faults: Faults, rl: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        self.history = RunHistory(**state.get("history", {}))
        if rl and "history" not in state:
            self.history.add({"rl": rl}, Goal(), is_first=False)
        self.log = FindingLog(state.get("findings", ()))
        # The reason, for each check that has never been able to run.
        self.not_checked: dict[str, str] = {}
        counts = mapping_at(rl, "health", "checks")
        self._faults = faults
        self._counts = Counter({k: count(n) or 0 for k, n in counts.items()})
        # The checks that have told the user of a finding which is not in the log.
        self._announced_earlier = set(state.get("announced", ()))
        # The keys of these are "<check>/<policy>".
        self._streaks = {key: Streak(*each) for key, each in state.get("streaks", {}).items()}
        self._saved = dict(state.get("checks", {}))
        self._copies: dict[str, RunningCopy[HealthCheck]] = {}

    @property
    def results_with_nan(self) -> int:
        """How many results in a row, up to the latest, have had a value that is not finite."""
        streak = self._streaks.get(f"{NanOrInf.name}/", Streak())
        return streak.results if streak.is_bad else 0

    def state_dict(self) -> dict[str, Any]:
        states = self._saved | {key: copy.changed_state() for key, copy in self._copies.items()}
        return {
            "history": vars(self.history).copy(),
            "findings": self.log.state(),
            "announced": sorted(self._announced_earlier),
            "streaks": dict(self._streaks),
            "checks": {key: state for key, state in states.items() if state},
        }

    def add_violations(self, violations: Iterable[Violation], step: int) -> list[Event]:
        """Take in what the audit has found, and return what is news."""
        by_check: dict[tuple[str, str | None], list[Violation]] = {}
        for violation in violations:
            by_check.setdefault((violation.check, violation.policy), []).append(violation)
        events = []
        for (check, policy), alike in by_check.items():
            first = max(alike, key=lambda violation: violation.is_certain)
            parts = [each for each in alike if each.is_certain] if policy is None else []
            seen = " ".join(
                dict.fromkeys(f"{each.seen.rstrip('.')}." for each in [first, *parts[:3]])
            )
            events += self.add_finding(
                HealthFinding(check, policy, step, seen, first.advice, first.severity, step)
            )
        return events

    def add_finding(self, finding: HealthFinding) -> list[Event]:
        """Take in a finding of the audit, live or as it was recorded."""
        is_cause = finding.check in RUINOUS and finding.severity != "info"
        news = self.log.fire(finding, "cause" if is_cause else "alone", 0)
        self._counts[finding.check] = 1
        return [news.as_event()] if news else []

    def add(
        self,
        result: dict[str, Any],
        checks: Sequence[HealthCheck],
        declared: Declared | None = None,
        goal: Goal | None = None,
    ) -> list[Event]:
        """Check a normalized result, add the counts of firings to it, and return what is news."""
        rl = result["rl"]
        events: list[Event] = []
        events += self._add_to_history(result, goal or Goal())
        policies = {policy: None for name in POLICY_SECTIONS for policy in mapping_at(rl, name)}
        for check in checks:
            self.not_checked.setdefault(check.name, "the results have no learner metrics")
            fired = False
            for policy in policies if check.per_policy else [None]:
                self.not_checked[check.name] = "it has failed"
                with self._faults.guard(f"The check {check.name} is left out", is_users=True):
                    view = ResultView(result, self.history, policy)
                    fired |= self._run(check, view, declared, events)
            self._counts[check.name] += fired
        have_run = {key.partition("/")[0] for key in self._streaks} | set(+self._counts)
        self.not_checked = {k: why for k, why in self.not_checked.items() if k not in have_run}

        audited = {name: 1 for name in self._counts if name in INVARIANTS}
        added = {
            "checks": {check.name: self._counts[check.name] for check in checks} | audited,
            "not_checked": dict.fromkeys(self.not_checked, 1),
        }
        for name, values in added.items():
            if values := {**mapping_at(rl, "health", name), **values}:
                result["rl"] = with_value(result["rl"], ("health", name), values)
        return events

    def _add_to_history(self, result: Mapping[str, Any], goal: Goal) -> list[Event]:
        """Return an event if a new stage begins. A mean that marks stages changes for a while."""
        history = self.history
        was_changing = 0 < history.stage_step == history.step
        stage_step = history.stage_step
        history.add(result, goal, is_first=(count(result.get("training_iteration")) or 0) <= 1)
        is_absent = goal.metric and not history.episodes and not goal.metric.startswith("rl/")
        if is_absent and result.get("training_iteration") == _RESULTS_FOR_A_METRIC:
            hint = spelling_hint(history.metric, flatten({**result, "rl": {}, "config": {}}))
            self._faults.warn(f"JudgeBy: no result has had a value of {history.metric} yet.{hint}")
        if history.stage_step == stage_step or was_changing:
            return []
        text = f"A new stage begins at step {history.step:,}."
        return [Event("stage", STAGE, history.step, text, "info")]

    def _run(
        self, check: HealthCheck, view: ResultView, declared: Declared | None, events: list[Event]
    ) -> bool:
        """Evaluate one policy's copy of a check, and return whether it fires."""
        key = f"{check.name}/{view.policy or ''}"
        step = self.history.step
        if key not in self._copies:
            self._copies[key] = RunningCopy(check, self._saved.get(key), self._faults)
        check = self._copies[key].instance
        try:
            seen = check.evaluate(view)
        except CannotEvaluateError as missing:
            for name in missing.args:
                _refuse_misspelt(name, view, declared)
            self.not_checked[check.name] = missing.reason
            return False
        streak = self._streaks.get(key)
        if not seen and streak and self.results_with_nan and check.name != NanOrInf.name:
            return False  # A NaN makes every comparison false, and is no recovery.
        if streak is None or streak.is_bad != bool(seen):
            streak = Streak(bool(seen), 0, step, streak.last_fine_step if streak else -1)
        last_fine_step = streak.last_fine_step if seen else step
        streak = Streak(streak.is_bad, streak.results + 1, streak.first_step, last_fine_step)
        self._streaks[key] = streak

        if not seen:
            if streak.results == RESULTS_TO_RECOVER and (
                message := self.log.recover(check.name, view.policy, streak.first_step)
            ):
                events.append(Event("recovery", check.name, step, message, "info", view.policy))
            return False
        if streak.results < check.patience:
            return False
        sentence = f"{seen.rstrip('.') if isinstance(seen, str) else meaning_of(check)}."
        advice = check.advise(view)
        onset = streak.first_step
        finding = HealthFinding(
            check.name, view.policy, step, sentence, advice, check.severity, onset
        )
        news = self.log.fire(finding, check.causal_role, check.problem_size, streak.last_fine_step)
        if news and check.name not in self._announced_earlier:
            events.append(news.as_event())
        return True


def _refuse_misspelt(key: str, view: ResultView, declared: Declared | None) -> None:
    """Raise if no result can have `key`. Otherwise its check would stay silent for ever.

    `declared` is None for stored results, whose diagnostics are not known.
    """
    if "<policy>" in key and view.policy is None:
        raise ValueError(f"the key {key} needs per_policy = True")
    section, _, name = key.removeprefix("rl/").partition("/")
    if key.startswith("rl/") and (declared is not None or section != "diagnostics"):
        if (
            section in POLICY_SECTIONS
            and section != "towers"
            and name
            and "<" not in name
            and knows(f"{section}/<policy>/{name}", declared or ())
        ):
            raise ValueError(f"the key {key} lacks its policy. Use rl/{section}/<policy>/{name}")
        if not knows(key.removeprefix("rl/"), declared or ()):
            hint = "Is its Diagnostic in the list of callbacks?" if section == "diagnostics" else ""
            raise ValueError(f"there is no metric {key}. {hint or 'The manual lists the metrics.'}")
    if f"rl/{key}" in view and not key.startswith("evaluation"):  # RLlib has that key too.
        raise ValueError(f"the result has no {key}, but it has rl/{key}")

"""The findings of one run: when each began and ended, and which follow from which."""

import dataclasses
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)

# A cause explains other findings, and a symptom is explained by one. A link, such as a spike of the
# KL, can be either. The rest stand alone.
Role = Literal["cause", "link", "symptom", "alone"]
_DEPTH = {role: depth for depth, role in enumerate(get_args(Role))}

_MUCH_WORSE = 1.5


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

    def course(self) -> str:
        """Return a sentence on the finding's severity, its onset and its recovery."""
        text = f"Severity: {self.severity}. It began at step {self.onset:,}"
        text += f", came back {self.relapses:,} time{'s' * (self.relapses > 1)}" * bool(
            self.relapses
        )
        if self.recovered_at is None:
            return f"{text}, and still holds at the last result."
        return f"{text}, and the run has recovered since step {self.recovered_at:,}."


@dataclass
class _Entry:
    finding: HealthFinding
    role: Role
    size: float  # How bad it has been at its worst, if its check can tell.


class FindingLog:
    """Holds a run's findings in the order in which they were made."""

    def __init__(self, state: Iterable[Mapping[str, Any]] = ()) -> None:
        self._entries = [
            _Entry(HealthFinding(**each["finding"]), each["role"], each["size"]) for each in state
        ]

    def state(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(entry) for entry in self._entries]

    @property
    def findings(self) -> list[HealthFinding]:
        return [entry.finding for entry in self._entries]

    def fire(self, finding: HealthFinding, role: Role, size: float) -> HealthFinding | None:
        """Record that a check fires. Return its finding if that is news, and not a repeat."""
        if known := self._latest(finding.check, finding.policy):
            had_ended = known.finding.recovered_at is not None
            if not (had_ended and size > _MUCH_WORSE * known.size):
                relapses, known.size = known.finding.relapses + had_ended, max(known.size, size)
                self._change(known, recovered_at=None, relapses=relapses)
                return None
        entry = _Entry(finding, role, size)
        if role != "alone":
            self._link(entry)
        self._entries.append(entry)
        return entry.finding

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
        elif new.role != "cause" and lead_name != new.finding.check:
            self._change(new, follows_from=lead_name)

    def _put_under(self, lead: _Entry, entries: Iterable[_Entry]) -> None:
        for entry in entries:
            self._change(entry, follows_from=None if entry is lead else lead.finding.check)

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

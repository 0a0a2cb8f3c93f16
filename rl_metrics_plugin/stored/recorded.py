"""Gives the findings that a run has recorded, with their course from its stored counts."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from rl_metrics_plugin.health.checks.values import NanOrInf
from rl_metrics_plugin.health.findings import RESULTS_TO_RECOVER, HealthFinding
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.stored.logs.base import Table
from rl_metrics_plugin.stored.readers.columns import NOTHING

COUNTS = "rl/health/checks/"


def with_recorded(
    found: Sequence[HealthFinding],
    events: Sequence[Event],
    patience: Mapping[str, int],
    table: Table,
    *,
    is_whole: bool,
) -> list[HealthFinding]:
    """Put a run's own findings in the place of those that were `found` again.

    `patience` has the checks that the run has made. `is_whole` says that they have seen all of its
    results again, and so know more of each finding than its event does.
    """
    recorded = [each for each in events if each.kind == "finding" and each.name in patience]
    names = {each.name for each in recorded}
    kept = [
        finding
        for finding in found
        if is_whole or finding.check not in patience or finding.check in {NanOrInf.name} - names
    ]
    known = {(finding.check, finding.policy) for finding in kept}
    causes = {(finding.check, finding.policy): finding.follows_from for finding in found}
    for event in (each for each in recorded if (each.name, each.policy) not in known):
        later = [
            each.step for each in recorded if each.name == event.name and each.step > event.step
        ]
        has_recovered = any(
            (each.kind, each.name, each.policy) == ("recovery", event.name, event.policy)
            for each in events
        )
        finding = _with_course(event, patience[event.name], table, min(later, default=np.inf))
        cause = causes.get((event.name, event.policy))
        kept.append(
            dataclasses.replace(
                finding,
                follows_from=cause if cause in names else None,
                recovered_at=finding.recovered_at if has_recovered else None,
            )
        )
    return sorted(kept, key=lambda finding: finding.step)


def _with_course(event: Event, patience: int, table: Table, until: float) -> HealthFinding:
    """A check's count rises in each result in which it fires."""
    steps = table.steps
    rows, totals = table.columns.get(f"{COUNTS}{event.name}", NOTHING)
    fired = rows[np.diff(totals, prepend=0) > 0]
    first = int(steps.searchsorted(event.step))
    fired = np.union1d(fired[(fired >= first) & (steps[fired] < until)], [first])
    is_over = fired[-1] + RESULTS_TO_RECOVER < len(steps)
    return HealthFinding(
        event.name,
        event.policy,
        event.step,
        event.seen,
        event.advice,
        event.severity,
        onset=min(int(steps[max(first - patience + 1, 0) :][:1].sum()) or event.step, event.step),
        recovered_at=int(steps[fired[-1] + 1]) if is_over else None,
        relapses=int((np.diff(fired) >= RESULTS_TO_RECOVER + patience).sum()),
    )

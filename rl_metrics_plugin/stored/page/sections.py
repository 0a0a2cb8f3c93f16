"""Prepares what the page says of a single run: its findings, its dumps and its config."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rl_metrics_plugin.common.display import listed, printable, without_addresses
from rl_metrics_plugin.health.checks.values import NanOrInf
from rl_metrics_plugin.health.findings import HealthFinding
from rl_metrics_plugin.metrics.record import SEVERITIES, Severity
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.stored.page.answers import Tone, is_unchecked
from rl_metrics_plugin.stored.table import RunTable
from rl_metrics_plugin.updates.dumps.names import DUMP_FOLDER

_LONGEST_VALUE = 2000
_MOST_POLICIES = 10


class MergedFinding(NamedTuple):
    """All findings of one check, over the run's policies and relapses."""

    severity: Severity
    onset: int
    check: str
    lines: list[str]


def merged_findings(run: RunTable) -> list[MergedFinding]:
    """Errors come first. Otherwise a cause still stands before its effects."""
    by_check: dict[str, list[HealthFinding]] = {}
    for finding in run.report.findings:
        if finding.check == NanOrInf.name and finding.recovered_at is None:
            finding = replace(finding, onset=run.report.nan_step or finding.onset)
        by_check.setdefault(finding.check, []).append(finding)
    merged = map(_merged, by_check.values())
    return sorted(merged, key=lambda each: each.severity != "error")


def _merged(findings: Sequence[HealthFinding]) -> MergedFinding:
    def weight(finding: HealthFinding) -> tuple[int, bool, int]:
        return SEVERITIES.index(finding.severity), finding.recovered_at is None, -finding.step

    shown = max(findings, key=weight)
    lines = [*printable(str(shown)).splitlines(), shown.course()]
    others = [each for each in findings if each is not shown]
    policies = {each.policy for each in others} - {shown.policy, None, DEFAULT_POLICY}
    if policies:
        lines.append(f"It has also fired for {listed(sorted(map(str, policies)), _MOST_POLICIES)}.")
    if steps := [f"{each.step:,}" for each in others if each.policy == shown.policy]:
        lines.append(f"It has also fired at step {listed(steps)}.")
    return MergedFinding(shown.severity, min(each.onset for each in findings), shown.check, lines)


def badge_of(run: RunTable) -> tuple[str, Tone]:
    report = run.report
    if problems := report.problems:
        text = ", ".join(report.nan_onset if name == "NaN" else name for name in problems)
        return text, "bad" if report.has_error else "open"
    return ("most checks could not run", "open") if is_unchecked(run) else ("no warning", "good")


def explanation_of(run: RunTable) -> str:
    folder = run.trial.folder / DUMP_FOLDER
    if not folder.is_dir():
        return ""
    from rl_metrics_plugin.stored.explain import explain

    try:
        return str(explain(folder.path, filesystem=folder.filesystem))
    except (OSError, ValueError) as error:
        return str(error)


def anchors_of(runs: Sequence[RunTable]) -> dict[RunTable, str]:
    """Name each run's section by the run, so that a link still works when the page is made anew."""
    anchors: dict[RunTable, str] = {}
    taken = set()
    for run in sorted(runs, key=lambda run: run.name):
        anchor = "run-" + re.sub(r"[^A-Za-z0-9_.=]+", "-", run.name)
        while anchor in taken:
            anchor += "-"
        taken.add(anchor)
        anchors[run] = anchor
    return anchors


def differing_settings(runs: Sequence[RunTable]) -> set[str]:
    """Return the settings of which these runs have several values."""
    values: dict[str, set[str]] = {}
    configs = [run.config for run in runs if run.config]
    for key in {key for config in configs for key in config}:
        values[key] = {without_addresses(repr(config.get(key))) for config in configs}
    return {key for key, found in values.items() if len(found) > 1}


def settings_of(run: RunTable, differing: set[str]) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """Return as text the run's settings that are among `differing`, and then the others."""
    texts = {
        key: (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
        for key, value in sorted(run.config.items())
    }
    own = {key: text for key, text in texts.items() if key in differing}
    return own, {key: text for key, text in texts.items() if key not in differing}

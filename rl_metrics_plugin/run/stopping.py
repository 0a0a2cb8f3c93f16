"""Decides whether a run's findings end it, as `HealthChecks(stop_on=...)` asks."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.health.checks.values import NanOrInf
from rl_metrics_plugin.health.findings import HealthCheckRunner, HealthFinding
from rl_metrics_plugin.metrics.record import Severity, is_at_least

_RESULTS_WITH_NAN = 3  # A single NaN may be one episode's, with no harm to the weights.


def fatal_finding(
    health: HealthCheckRunner,
    least: Severity,
    results: Sequence[Mapping[str, Any]],
    *,
    rolls_back: bool,
) -> HealthFinding | None:
    """Return a finding from which the run cannot be expected to recover.

    `results` are the `rl` of the result before and of the latest.
    """
    before, now = (count(mapping_at(rl, "health").get("skipped_updates")) or 0 for rl in results)
    is_healed = rolls_back or now > before
    is_blown_up = health.results_with_nan >= _RESULTS_WITH_NAN and not is_healed
    for finding in health.log.findings:
        if finding.recovered_at is not None or not is_at_least(finding.severity, least):
            continue
        if is_blown_up or finding.check != NanOrInf.name:
            return finding
    return None

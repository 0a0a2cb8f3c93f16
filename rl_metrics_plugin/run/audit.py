"""Audits a run's environment before training, and puts all of the audit's verdicts into results."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.environments import checker
from rl_metrics_plugin.health.invariants import Violation
from rl_metrics_plugin.run.integration import Integration
from rl_metrics_plugin.run.step_zero import run_aside
from rl_metrics_plugin.updates.audit.verdicts import AuditReport

_TIMEOUT_S = 20
# These do no harm to training, or else it fails with an error of its own.
_LEFT_TO_THE_COMMAND = ("env_raises", "seed_ignored", "wider_dtype")


def audit_environment(integration: Integration, ignore: Collection[str]) -> list[Violation]:
    """Play two more environments briefly. Step zero has said so already if that cannot be done."""
    violations: list[Violation] = []

    def play() -> None:
        violations.extend(checker.check(integration.new_env, checker.QUICK).violations)

    with suppress(checker.NoEnvironmentError, TimeoutError):
        run_aside(play, 0, _TIMEOUT_S)
    left_out = {*ignore, *_LEFT_TO_THE_COMMAND}
    return [each for each in violations if each.is_certain and each.check not in left_out]


def with_gaps(rl: dict[str, Any], reports: Sequence[AuditReport]) -> dict[str, Any]:
    """Add what no learner has been able to check, and what it lacks for that."""
    if not reports:
        return rl
    gaps = {
        "not_checked": set.intersection(*(report.not_checked for report in reports)),
        "not_shown": set.intersection(*(report.missing for report in reports)),
    }
    added = {part: dict.fromkeys(sorted(names), 1) for part, names in gaps.items() if names}
    return {**rl, "health": {**mapping_at(rl, "health"), **added}}

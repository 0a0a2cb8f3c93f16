"""Passes a recorded run through today's health checks."""

import gzip
import json
from pathlib import Path
from typing import Any, NamedTuple

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.compat.results import upgrade_result
from rl_metrics_plugin.health.checks import built_in_checks
from rl_metrics_plugin.health.findings import HealthCheckRunner

from .cases import Case

RECORDINGS = Path(__file__).with_name("recordings")


def file_of(case: Case) -> Path:
    return RECORDINGS / f"{case.name}.json.gz"


def results_of(case: Case) -> list[dict[str, Any]]:
    stored = json.loads(gzip.decompress(file_of(case).read_bytes()))
    return [
        upgrade_result({**result, "config": stored["config"], "training_iteration": number})
        for number, result in enumerate(stored["results"], 1)
    ]


class Outcome(NamedTuple):
    case: Case
    checks: list[str]  # In the order in which they fired.
    rules: list[str]
    notes: list[str]  # Those of the checks whose severity is "info".

    @property
    def has_warned(self) -> bool:
        return bool(set(self.checks) - set(self.notes) or self.rules)

    @property
    def names_the_cause(self) -> bool:
        return bool(self.checks) and self.checks[0] in self.case.causes


def replay(case: Case) -> Outcome:
    faults, checks, results = Faults(), built_in_checks((), {}), results_of(case)
    runner = HealthCheckRunner(faults, {}, {})
    for result in results:
        runner.add(dict(result), checks)
    found = runner.log.findings
    if faults.count:
        raise RuntimeError(f"A check has failed on {case.name}.")
    rules = results[-1]["rl"]["health"]["rules"]
    return Outcome(
        case,
        checks=[finding.check for finding in found],
        rules=[name for name, firings in rules.items() if firings],
        notes=[finding.check for finding in found if finding.severity == "info"],
    )

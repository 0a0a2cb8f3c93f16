"""What a run's monitor and its learners send each other. Both may be pickled on the way."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_metrics_plugin.common.nested import KeyPath
from rl_metrics_plugin.metrics.artifacts import Artifacts, Note
from rl_metrics_plugin.metrics.reduce import Reduction

from .base import Diagnostic
from .rules.rule import Rule, RuleLimits

NON_FINITE, SKIPPED = ("non_finite_updates",), ("skipped_updates",)


@dataclass(frozen=True)
class LearnerSetup:
    """Tells a learner what to run on its updates."""

    run_name: str
    storage: tuple[Any, str]  # One of pyarrow's filesystems, and the run's folder on it.
    diagnostics: tuple[Diagnostic, ...] = ()
    rules: tuple[Rule, ...] = ()
    limits: RuleLimits = field(default_factory=RuleLimits)
    states: Mapping[str, Any] = field(default_factory=dict)  # Of the diagnostics, after a restore.
    earlier_updates: int = 0  # After a restore, the updates are numbered on from these.
    driver_host: str = field(default_factory=socket.gethostname)  # Where the user reads messages.

    def may(self, *actions: str) -> bool:
        """Whether any rule can ask for one of these actions."""
        return any(action in rule.do for rule in self.rules for action in actions)

    @property
    def counters(self) -> list[KeyPath]:
        """The paths under `rl/health` of what the learners count."""
        if not self.rules:
            return [NON_FINITE] if self.diagnostics else []
        return [NON_FINITE, SKIPPED, *(("rules", rule.name) for rule in self.rules)]


@dataclass(frozen=True)
class Announcement:
    """What one tower has to say about the rules that fired in one update."""

    number: int
    policy: str
    notes: list[Note]  # One for each rule, all with the same text.
    is_shared: bool  # The tower saw only a bad gradient, which all towers share. It has not warned.
    warns: bool
    stop_reason: str | None


@dataclass
class LearnerReport:
    """What a learner has seen. It hands one over at the end of each iteration."""

    # Of this iteration. The loss's stats are by policy and tower. The diagnostics' metrics are by
    # their path under `rl`, each with its values on this learner's towers and how to combine them.
    tower_stats: dict[str, dict[int, dict[str, float]]] = field(default_factory=dict)
    metrics: dict[KeyPath, tuple[Reduction, list[float]]] = field(default_factory=dict)
    artifacts: Artifacts = field(default_factory=Artifacts)
    announcements: list[Announcement] = field(default_factory=list)

    # Since watching began.
    counts: dict[KeyPath, int] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    faults: int = 0
    updates: int = 0  # With the earlier ones.

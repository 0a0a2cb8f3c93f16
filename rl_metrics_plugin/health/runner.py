"""Runs the checks on the results of one run, in order."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.common.validate import check_number
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY
from rl_metrics_plugin.metrics.sources.rllib.layouts import Result

from .checks import CHECKS, Check
from .conditions import View
from .history import RunHistory


@dataclass(frozen=True)
class HealthOptions:
    thresholds: Mapping[str, float] = field(default_factory=dict)
    ignore: frozenset[str] = frozenset()

    @classmethod
    def checked(cls, ignore: Iterable[str], thresholds: Mapping[str, Any]) -> "HealthOptions":
        if isinstance(ignore, str) or not isinstance(ignore, Iterable):
            raise TypeError(f"HealthChecks: ignore must be a list of names, not {ignore!r}")
        ignore, checks = list(ignore), {check.name: check for check in CHECKS}
        for name in [*ignore, *thresholds]:
            if not isinstance(name, str) or name not in checks:
                raise ValueError(f"HealthChecks: {name!r} is not one of {', '.join(checks)}")
        for name, value in thresholds.items():
            if checks[name].threshold is None or name in ignore:
                raise ValueError(f"HealthChecks: a threshold for {name} would have no effect")
            check_number("HealthChecks", name, value, *checks[name].span)
        return cls({name: float(value) for name, value in thresholds.items()}, frozenset(ignore))

    def merged(self, other: "HealthOptions") -> "HealthOptions":
        return HealthOptions({**self.thresholds, **other.thresholds}, self.ignore | other.ignore)


@dataclass(frozen=True)
class HealthFinding:
    check: str
    policy: str | None
    step: int
    seen: str
    advice: str

    def __str__(self) -> str:
        whose = "" if self.policy in (None, DEFAULT_POLICY) else f" of policy {self.policy}"
        return f"Check {self.check}{whose}, at step {self.step:,}: {self.seen}\n{self.advice}"


class HealthCheckRunner:
    """`previous` is the `rl` of the result from which the run was restored, if it was."""

    def __init__(self, faults: Faults, previous: Mapping[str, Any] | None = None) -> None:
        self._faults, self._past = faults, RunHistory(is_whole=not previous)
        saved = mapping_at(previous, "health", "checks")
        self._counts = Counter({name: count(n) or 0 for name, n in saved.items()})
        self._told_before = set(+self._counts)
        self._told: set[tuple[str, str]] = set()
        self._streaks: Counter[tuple[str, str]] = Counter()
        if previous:
            self._past.add(previous)

    @property
    def has_baseline(self) -> bool:
        return self._past.baseline is not None

    def add(
        self, result: Result, options: HealthOptions
    ) -> tuple[dict[str, int], list[HealthFinding]]:
        """The results so far on which each check has fired, and the new findings."""
        rl, config = result["rl"], mapping_at(result, "config")
        if not self._past.results and (count(result.get("training_iteration")) or 0) > 1:
            self._past = RunHistory(is_whole=False)
        self._past.add(rl)
        whole = [View(rl, config, self._past)]
        policies = {**mapping_at(rl, "learner"), **mapping_at(rl, "gradients")}
        each = [View(rl, config, self._past, policy) for policy in policies]
        counts, findings = {}, []
        for check in CHECKS:
            if check.name not in options.ignore:
                with self._faults.guard(f"The check {check.name} is left out"):
                    threshold = options.thresholds.get(check.name, check.threshold) or 0.0
                    findings += self._run(check, each if check.per_policy else whole, threshold)
                counts[check.name] = self._counts[check.name]
        return counts, findings

    def _run(self, check: Check, views: list[View], threshold: float) -> list[HealthFinding]:
        findings, fires = [], False
        for view in views:
            if (seen := check.look(view, threshold)) is None:
                continue
            key = check.name, view.policy
            self._streaks[key] = self._streaks[key] + 1 if seen else 0
            if self._streaks[key] >= check.patience:
                fires = True
                if key not in self._told and check.name not in self._told_before:
                    self._told.add(key)
                    policy, step = view.policy or None, self._past.step
                    findings.append(
                        HealthFinding(check.name, policy, step, f"{seen}.", check.advice)
                    )
        self._counts[check.name] += fires
        return findings

"""Collects the reports of a run's learners, and turns them into metrics of the result."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import KeyPath, count, mapping_at, with_value
from rl_metrics_plugin.diagnostics.messages import NON_FINITE, SKIPPED, Announcement, LearnerSetup
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.artifacts import Artifacts
from rl_metrics_plugin.metrics.reduce import Reduction, combine
from rl_metrics_plugin.metrics.sources.rllib.tower_stats import with_towers

from .adapter import TrainerAdapter, WatchedLearners

_UNWATCHED = "Updates are not watched, so there are no diagnostics, rules or towers' own stats"
_OVER_TOWERS = {metric.name.partition("/")[0]: metric.over_towers for metric in schema.HEALTH}


class LearnerReports:
    def __init__(self, faults: Faults) -> None:
        self.stop_reason: str | None = None
        self.states: dict[str, Any] = {}  # The latest of each diagnostic's copies.
        self.updates = 0
        self._faults = faults
        self._explained: deque[tuple[int, str]] = deque(maxlen=1000)  # By update and policy.
        self._trainer: Any = None
        self._learners: WatchedLearners | None = None
        # Counts are by their path under `rl/health`. Each learner counts from when it is watched.
        self._counters: list[KeyPath] = []
        self._earlier: Counter[KeyPath] = Counter()
        self._by_learner: dict[int, dict[KeyPath, int]] = {}
        self._learner_faults: Counter[int] = Counter()

    def resume(self, health: Mapping[str, Any], states: Mapping[str, Any], updates: int) -> None:
        """Go on from a checkpoint. Earlier updates say nothing of its weights, so watch anew."""
        self.close()
        self.states, self.updates = dict(states), updates
        self._explained.clear()
        saved: dict[KeyPath, Any] = {path: health.get(*path) for path in (NON_FINITE, SKIPPED)}
        saved |= {("rules", name): n for name, n in mapping_at(health, "rules").items()}
        self._earlier |= Counter({path: count(n) or 0 for path, n in saved.items()})

    def before_iteration(self, adapter: TrainerAdapter, setup: LearnerSetup) -> None:
        """Start to watch the trainer's learners, unless that has been done or tried already."""
        with self._faults.guard(_UNWATCHED):
            if adapter.trainer is not self._trainer:
                self.close()
                self._trainer, self._counters = adapter.trainer, setup.counters
                setup = replace(setup, states=dict(self.states), earlier_updates=self.updates)
                self._learners = adapter.watch(setup)
            if self._learners:
                self._learners.refresh()

    def close(self) -> None:
        learners, self._learners, self._trainer, self.stop_reason = self._learners, None, None, None
        self._earlier, self._by_learner, self._learner_faults = self._totals(), {}, Counter()
        if learners:
            with self._faults.guard("The learners are still watched"):
                learners.close()

    def add_metrics(self, trainer: Any, result: dict[str, Any], artifacts: Artifacts) -> None:
        """Add tower stats, diagnostics and counts to a normalized result of `trainer`, in place."""
        if self._learners is None or trainer is not self._trainer:
            return
        towers: dict[str, dict[int, dict[str, float]]] = {}
        metrics: dict[KeyPath, tuple[Reduction, list[float]]] = {}
        reports = list(self._learners.reports())
        self._announce([each for _, report in reports for each in report.announcements], artifacts)
        for learner, report in reports:
            for policy, stats in report.tower_stats.items():
                towers[policy] = dict(sorted({**towers.get(policy, {}), **stats}.items()))
            for path, (how, values) in report.metrics.items():
                metrics.setdefault(path, (how, []))[1].extend(values)
            artifacts.extend(report.artifacts)
            self.states |= report.states
            self.updates = max(self.updates, report.updates)
            self._by_learner[learner] = report.counts
            self._faults.count += report.faults - self._learner_faults[learner]
            self._learner_faults[learner] = report.faults

        result.update(with_towers(result, towers))
        totals = self._totals()
        added = {path: combine(how, values) for path, (how, values) in metrics.items()}
        for path, value in (added | {("health", *c): totals[c] for c in self._counters}).items():
            result["rl"] = with_value(result["rl"], path, value)

    def _announce(self, announcements: list[Announcement], artifacts: Artifacts) -> None:
        """Keep the towers' notes. One that only shares a bad gradient is heard if no other was."""
        for each in sorted(announcements, key=lambda each: (each.number, each.is_shared)):
            if not each.is_shared or (each.number, each.policy) not in self._explained:
                self._explained.append((each.number, each.policy))
                artifacts.notes += each.notes
                if each.is_shared and each.warns:
                    self._faults.tell(each.notes[0].text)
            self.stop_reason = self.stop_reason or each.stop_reason

    def _totals(self) -> Counter[KeyPath]:
        totals = self._earlier.copy()
        for path in self._counters if self._by_learner else ():
            counts = [counted.get(path, 0) for counted in self._by_learner.values()]
            totals[path] += int(combine(_OVER_TOWERS[path[0]] or "sum", counts))
        return totals

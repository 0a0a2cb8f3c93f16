"""Adds up the reports of a run's learners, and turns them into metrics of the result."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import KeyPath, count, mapping_at, with_value
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.metrics.reduce import Reduction, combine
from rl_metrics_plugin.metrics.sources.rllib_learners import with_towers
from rl_metrics_plugin.updates.watcher import NON_FINITE, SKIPPED, LearnerReport

_OVER_TOWERS = {metric.name.partition("/")[0]: metric.over_towers for metric in schema.HEALTH}


class LearnerTotals:
    """What a run's learners have reported so far, over restores and changes of trainer.

    After a restore, `health` is from the checkpoint's result.
    """

    def __init__(
        self,
        faults: Faults,
        health: Mapping[str, Any] | None = None,
        states: Mapping[str, Any] | None = None,
        updates: int = 0,
    ) -> None:
        self.stop_reason: str | None = None
        self.states = dict(states or {})  # The latest of each diagnostic's copies.
        self.updates = updates
        self._faults = faults
        self._explained: deque[tuple[int, str]] = deque(maxlen=1000)  # By update and policy.

        # Counts are by their path under `rl/health`. Each learner counts from when it is watched.
        saved = {path: mapping_at(health).get(*path) for path in (NON_FINITE, SKIPPED)}
        rules = {("rules", name): n for name, n in mapping_at(health, "rules").items()}
        self._earlier: Counter[KeyPath] = Counter(
            {path: count(n) or 0 for path, n in (*saved.items(), *rules.items())}
        )
        self._counters: list[KeyPath] = []
        self._by_learner: dict[int, dict[KeyPath, int]] = {}
        self._learner_faults: Counter[int] = Counter()

    def start_counting(self, counters: list[KeyPath]) -> None:
        """Say that learners are watched anew, and so count these paths from 0."""
        self._earlier = self._totals()
        self._counters = counters
        self._by_learner = {}
        self._learner_faults = Counter()
        self.stop_reason = None

    def add_metrics(
        self, reports: Sequence[tuple[int, LearnerReport]], result: dict[str, Any]
    ) -> None:
        """Add tower stats, diagnostics and counts to a normalized result, in place."""
        towers: dict[str, dict[int, dict[str, float]]] = {}
        metrics: dict[KeyPath, tuple[Reduction, list[float]]] = {}
        for learner, report in reports:
            for policy, stats in report.tower_stats.items():
                towers[policy] = dict(sorted({**towers.get(policy, {}), **stats}.items()))
            for path, (how, values) in report.diagnostics.metrics.items():
                _, gathered = metrics.setdefault(path, (how, []))
                gathered.extend(values)
            self.states |= report.diagnostics.states
            self.updates = max(self.updates, report.updates)
            self._by_learner[learner] = report.counts
            self._faults.count += report.faults - self._learner_faults[learner]
            self._learner_faults[learner] = report.faults

        result.update(with_towers(result, towers))
        totals = self._totals()
        added = {path: combine(how, values) for path, (how, values) in metrics.items()}
        added |= {("health", *path): totals[path] for path in self._counters}
        for path, value in added.items():
            result["rl"] = with_value(result["rl"], path, value)

    def events_in(self, reports: Sequence[tuple[int, LearnerReport]]) -> list[Event]:
        """Report each bad update once.

        All-reduce copies a NaN gradient to every learner, so prefer the one that saw the bad input.
        """
        events = []
        firings = [firing for _, report in reports for firing in report.firings]
        for firing in sorted(firings, key=lambda firing: (firing.number, firing.is_shared)):
            update = firing.number, firing.policy
            if not firing.is_shared or update not in self._explained:
                self._explained.append(update)
                events += firing.events
                if firing.is_shared and firing.warns:
                    self._faults.warn(firing.events[0].text)
            self.stop_reason = self.stop_reason or firing.stop_reason
        return events + [event for _, report in reports for event in report.events]

    def _totals(self) -> Counter[KeyPath]:
        totals = self._earlier.copy()
        for path in self._counters if self._by_learner else ():
            counts = [counted.get(path, 0) for counted in self._by_learner.values()]
            totals[path] += int(combine(_OVER_TOWERS[path[0]] or "sum", counts))
        return totals

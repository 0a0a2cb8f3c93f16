"""Keeps probes in a run's trainer, and turns their reports into result keys."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.diagnostics.options import Options
from rl_metrics_plugin.integrations.detect import adapter_for
from rl_metrics_plugin.metrics.artifacts import Artifacts, Histogram, Note
from rl_metrics_plugin.metrics.sources.rllib.tower_stats import with_towers

from .adapter import WatchedLearners

_UNWATCHED = (
    "Updates are not watched, so there are no gradient snapshots, debug hooks or towers' own stats"
)
_COUNTS = ("non_finite_updates", "skipped_updates")
_MAX_NOTES = 1000  # A function trainable may train many times before it reports.


class LearnerReports:
    def __init__(self, name: str, faults: Faults) -> None:
        self.options = Options()
        self.storage: tuple[Any, str] | None = None  # A filesystem, and the run's folder on it.
        self.stop_reason: str | None = None
        self._name, self._faults = name, faults
        self._trainer: Any = None
        self._probes: WatchedLearners | None = None
        self._counts: Counter[tuple[str, ...]] = Counter()  # By path under `rl/health`.
        self._seen: dict[int, Counter[tuple[str, ...]]] = {}  # By learner: its own counts.
        self._faults_seen: Counter[int] = Counter()
        self._histograms: dict[tuple[str, ...], Histogram] = {}
        self._notes: deque[Note] = deque(maxlen=_MAX_NOTES)

    def resume(self, health: Mapping[str, Any]) -> None:
        """Go on from a checkpoint with these counts. Its weights make the probes' history void."""
        self.close()
        saved: dict[tuple[str, ...], Any] = {(name,): health.get(name) for name in _COUNTS}
        saved |= {("rules", name): n for name, n in mapping_at(health, "rules").items()}
        self._counts |= Counter({path: count(n) or 0 for path, n in saved.items()})

    def before_iteration(self, trainer: Any) -> None:
        if self.storage is None:
            return
        with self._faults.guard(_UNWATCHED):
            if trainer is not self._trainer and (adapter := adapter_for(trainer)):
                from rl_metrics_plugin.diagnostics.setup import LearnerSetup
                from rl_metrics_plugin.dumps.store import FOLDER, DumpStore

                self.close()
                self._trainer = trainer
                folder = DumpStore(self.storage[0], f"{self.storage[1]}/{FOLDER}")
                self._probes = adapter.watch(LearnerSetup(self._name, self.options, folder))
            if trainer is self._trainer and self._probes:
                self._probes.refresh()

    def close(self) -> None:
        probes, self._probes, self._trainer, self.stop_reason = self._probes, None, None, None
        self._counts, self._seen = self._totals(), {}
        self._faults_seen.clear()
        if probes:
            with self._faults.guard("The probes are still in the learners"):
                probes.close()

    def detach(self) -> None:
        self.close()
        self.options, self.storage = Options(), None

    def add_keys(self, trainer: Any, result: dict[str, Any]) -> None:
        """To a normalized result of `trainer`."""
        if self._probes is None or trainer is not self._trainer:
            return
        towers: dict[str, dict[int, dict[str, float]]] = {}
        gradients: dict[str, dict[str, Any]] = {}
        for learner, report in self._probes.reports():
            for policy, own in report.towers.items():
                towers[policy] = dict(sorted({**towers.get(policy, {}), **own}.items()))
            for policy, figures in report.gradients.items():  # All learners share gradients.
                gradients[policy] = {**gradients.get(policy, {}), **figures}
            self._histograms |= report.histograms
            self._notes += report.notes
            self.stop_reason = self.stop_reason or report.stop_reason
            self._seen[learner] = Counter(
                {(name,): getattr(report, name) for name in _COUNTS}
                | {("rules", name): firings for name, firings in report.firings.items()}
            )
            self._faults.count += report.faults - self._faults_seen[learner]
            self._faults_seen[learner] = report.faults

        result.update(with_towers(result, towers))
        rl = result["rl"] = dict(result["rl"])
        if gradients:
            rl["gradients"] = {**mapping_at(rl, "gradients"), **gradients}
        if health := self._health():
            rl["health"] = {**mapping_at(rl, "health"), **health}

    def _totals(self) -> Counter[tuple[str, ...]]:
        """An update is one on all learners, whereas a rule fires on each by itself."""
        totals = self._counts.copy()
        for path in set().union(*self._seen.values()):
            own = [seen[path] for seen in self._seen.values()]
            totals[path] += sum(own) if path[0] == "rules" else max(own)
        return totals

    def _health(self) -> dict[str, Any]:
        totals, options = self._totals(), self.options
        if not options.rules:
            return {_COUNTS[0]: totals[_COUNTS[:1]]} if options.gradients else {}
        rules = {rule.name: totals["rules", rule.name] for rule in options.rules}
        return {**{name: totals[name,] for name in _COUNTS}, "rules": rules}

    def add_note(self, note: Note) -> None:
        self._notes.append(note)

    def take_artifacts(self) -> Artifacts:
        artifacts, self._histograms = Artifacts(self._histograms, list(self._notes)), {}
        self._notes.clear()
        return artifacts

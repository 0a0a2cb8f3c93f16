"""The one pipeline per run, through which each result passes once, in the trainer's process."""

from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.health.runner import HealthCheckRunner, HealthOptions
from rl_metrics_plugin.integrations.detect import adapter_for
from rl_metrics_plugin.metrics.artifacts import Note
from rl_metrics_plugin.metrics.sources.rllib import layouts
from rl_metrics_plugin.metrics.sources.rllib.history import RunNormalizer

from .learners import LearnerReports
from .step_zero import StepZeroOptions, measure_baselines

_ATTRIBUTE = "_rl_metrics_pipeline"
_FAULTS = "plugin_faults"


class RunMonitor:
    """Callbacks set its options; it decides what runs, and in which order."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.faults = Faults(name)
        self.has_run = False
        self.step_zero: StepZeroOptions | None = None
        self.health: HealthOptions | None = None
        self.probing = LearnerReports(name, self.faults)
        self._monitor = HealthCheckRunner(self.faults)
        self._history = RunNormalizer(self.faults)
        self._baselines: Mapping[str, Any] | None = None
        self._earlier_faults = 0

    def resume(self, previous: Mapping[str, Any]) -> None:
        """Go on from a checkpoint whose result had `previous` as its `rl`."""
        self._history = RunNormalizer(self.faults, previous)
        self._monitor = HealthCheckRunner(self.faults, previous)
        self._baselines = mapping_at(previous, "step_zero") or self._baselines or {}
        faults = count(mapping_at(previous, "health").get(_FAULTS)) or 0
        self._earlier_faults = max(self._earlier_faults, faults - self.faults.count)
        self.probing.resume(mapping_at(previous, "health"))

    def before_training(self, trainer: Any) -> None:
        """Play step zero, if it is wanted and `trainer` is about to make its first update."""
        if self.step_zero is None or self._baselines is not None:
            return
        with self.faults.guard("Step zero is left out"):
            if adapter := adapter_for(trainer):
                self._baselines = {}
                if trainer.iteration == 0:
                    self._baselines = measure_baselines(adapter, self.step_zero, self.faults)

    def before_iteration(self, trainer: Any) -> None:
        """By now each callback has set its options, and any checkpoint is restored."""
        self.before_training(trainer)
        self.probing.before_iteration(trainer)

    def process(self, trainer: Any, result: dict[str, Any]) -> None:
        """Add the result keys in place. A result that has been here before keeps its own."""
        self.has_run = True
        if _FAULTS not in mapping_at(result, "rl", "health"):
            with self.faults.guard("A result is not normalized"):
                self._add_keys(trainer, result)
        if self.probing.stop_reason is not None:
            result.update(done=True, stop_reason=self.probing.stop_reason)

    def _add_keys(self, trainer: Any, result: dict[str, Any]) -> None:
        result.update(self._history.added_keys(result))
        if layouts.is_normalized(result):
            with self.faults.guard("A result lacks what the probes have seen"):
                self.probing.add_keys(trainer, result)
            rl = result["rl"] = dict(result["rl"])
            health = rl["health"] = dict(mapping_at(rl, "health"))
            if self._baselines:
                rl["step_zero"] = self._baselines
            if self.health is not None:
                with self.faults.guard("A result's health is not checked"):
                    health["checks"] = self._check(result, self.health)
            health[_FAULTS] = self._earlier_faults + self.faults.count

    def _check(self, result: dict[str, Any], options: HealthOptions) -> dict[str, int]:
        counts, findings = self._monitor.add(result, options)
        for finding in findings:
            self.faults.tell(str(finding))
            self.probing.add_note(Note(finding.check, finding.step, str(finding)))
        return counts


def monitor_of(trainer: Any) -> RunMonitor | None:
    pipeline: RunMonitor | None = getattr(trainer, "__dict__", {}).get(_ATTRIBUTE)
    return pipeline


def set_monitor(trainer: Any, pipeline: RunMonitor) -> RunMonitor:
    """Kept on the object and not in its config, so that checkpoints never refer to us."""
    vars(trainer)[_ATTRIBUTE] = pipeline
    return pipeline

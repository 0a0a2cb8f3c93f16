"""The one object per run that holds its diagnostics, health checks and loggers."""

import math
import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at, scalar, with_value
from rl_metrics_plugin.diagnostics.messages import LearnerSetup
from rl_metrics_plugin.health.findings import HealthFinding
from rl_metrics_plugin.health.runner import HealthCheckRunner
from rl_metrics_plugin.metrics.artifacts import Artifacts, Note
from rl_metrics_plugin.metrics.sources.rllib.history import RunNormalizer
from rl_metrics_plugin.metrics.sources.rllib.layouts import is_normalized

from .adapter import TrainerAdapter
from .learners import LearnerReports
from .options import Options
from .rollback import RollbackKeeper
from .step_zero import measure_baselines

BEST_RETURN = "best_return"  # In the state, it is the highest mean training return so far.
_PLUGIN_FAULTS = "plugin_faults"
_NO_ROLLBACK = "Rollback is turned off"
_RESUMED_SECTIONS = ("step", "sampling", "evaluation", "step_zero", "health")


def best_return(so_far: float | None, rl: Mapping[str, Any]) -> float | None:
    """Return the higher of `so_far` and a result's mean training return, leaving out a NaN."""
    means = so_far, scalar(mapping_at(rl, "sampling").get("return_mean"))
    return max((mean for mean in means if mean is not None and not math.isnan(mean)), default=None)


class Logger(Protocol):
    name: str

    def write(self, result: Mapping[str, Any], artifacts: Artifacts) -> None: ...


class RunMonitor:
    """Watches one run. Each result passes through `process` once, and then through `log`.

    The Tune callbacks, the RLlib hook, `attach` and the readers of stored runs only feed it, so the
    same results give the same findings whichever way they arrive. No method raises an error of its
    own.

    Args:
        name: Names the run in warnings.
        is_with_trainer: False for a monitor that gets results from elsewhere: on Tune's driver, or
            from a file. Its own faults are then not the run's, and are not counted in results.
        on_finding: Gets each new finding. By default that is printed as a warning.
    """

    def __init__(
        self,
        name: str = "",
        *,
        is_with_trainer: bool = True,
        on_finding: Callable[[HealthFinding], None] | None = None,
    ) -> None:
        self.name, self.faults, self.options = name, Faults(name), Options()
        # Where dumps go. Learners are watched once it is set.
        self.storage: tuple[Any, str] | None = None
        self.driver_host = socket.gethostname()
        self.loggers: list[Logger] = []
        self.learners = LearnerReports(self.faults)
        self.health = HealthCheckRunner(self.faults, {}, {})
        self._is_with_trainer = is_with_trainer
        self._on_finding = on_finding or (lambda finding: self.faults.tell(str(finding)))
        self._normalizer = RunNormalizer(self.faults)
        self._artifacts = Artifacts()
        self._latest: Mapping[str, Any] = {}  # The `rl` of the latest result.
        self._baselines: Mapping[str, Any] | None = None
        self.iteration, self.seconds = 0, 0.0  # Those of the latest result.
        self._best_return: float | None = None
        self._earlier_faults = 0
        self._rollbacks = RollbackKeeper({})
        self._adapter: TrainerAdapter | None = None  # Set while the run can be rolled back.
        self._may_roll_back = True

    @property
    def stop_reason(self) -> str | None:
        return self.learners.stop_reason or self._rollbacks.stop_reason

    def state_dict(self) -> dict[str, Any]:
        """Return all that a restored run needs to go on as this one would, as plain data."""
        rl = {name: self._latest[name] for name in _RESUMED_SECTIONS if name in self._latest}
        learners = {"diagnostics": self.learners.states, "updates": self.learners.updates}
        parts = {"health": self.health.state_dict(), "rollbacks": self._rollbacks.state_dict()}
        clock = {"iteration": self.iteration, "seconds": self.seconds}
        return {"rl": rl, BEST_RETURN: self._best_return, **clock, **parts, **learners}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. One of release 0.1.0 has only the `rl` of its result."""
        with self.faults.guard("A restored run goes on without its history"):
            self._latest = rl = mapping_at(state, "rl")
            self.iteration, self.seconds = state.get("iteration", 0), state.get("seconds", 0.0)
            self._best_return = best_return(state.get(BEST_RETURN), rl)
            self._baselines = mapping_at(rl, "step_zero") or self._baselines or {}
            faults = count(mapping_at(rl, "health").get(_PLUGIN_FAULTS)) or 0
            self._earlier_faults = max(self._earlier_faults, faults - self.faults.count)
            self._normalizer = RunNormalizer(self.faults, rl)
            self.learners.resume(
                mapping_at(rl, "health"), mapping_at(state, "diagnostics"), state.get("updates", 0)
            )
            self.health = HealthCheckRunner(self.faults, rl, mapping_at(state, "health"))
            self._rollbacks = RollbackKeeper(mapping_at(state, "rollbacks"))

    def before_iteration(self, adapter: TrainerAdapter | None) -> None:
        """Measure step zero if the trainer is about to make its first update, and watch it."""
        options = self.options
        if adapter and options.step_zero and self._baselines is None:
            self._baselines = measure_baselines(
                adapter, options.step_zero, self.faults, extends=self._follows_the_return
            )
        if adapter and self.storage:
            setup = LearnerSetup(
                self.name,
                self.storage,
                options.diagnostics,
                options.rules,
                options.limits,
                driver_host=self.driver_host,
            )
            self.learners.before_iteration(adapter, setup)
        self._adapter = None
        if adapter and options.rollback and self._may_roll_back:
            self._may_roll_back = False
            with self.faults.guard(_NO_ROLLBACK):
                self._rollbacks.before_iteration(adapter)
                self._adapter, self._may_roll_back = adapter, True

    @property
    def _follows_the_return(self) -> bool:
        return bool(self.options.checks or self.options.rollback)

    def run_iteration(self, train: Callable[[], Any]) -> Any:
        """Call `train`. If it raises because of its weights, and rollbacks are on, try again."""
        while True:
            try:
                return train()
            except Exception as error:
                if reason := self._rollbacks.stop_reason:
                    raise RuntimeError(reason) from error
                message = None
                if self._adapter and self.options.rollback:
                    with self.faults.guard("The run is not rolled back"):
                        message = self._rollbacks.after_error(self._adapter, self.options.rollback)
                if message is None:
                    raise
                self._announce("rollback", (count(self._latest.get("step")) or 0) + 1, message)

    def process(self, result: dict[str, Any], trainer: Any = None) -> None:
        """Add our metrics to a result, in place. One that has passed through before keeps its own.

        That happens when the hook is used beside a callback, or when a function trainable
        passes its algorithm's result to `tune.report`.
        """
        if not self._is_with_trainer or _PLUGIN_FAULTS not in mapping_at(result, "rl", "health"):
            with self.faults.guard("A result is not normalized"):
                result.update(self._normalizer.added_keys(result))
                if is_normalized(result):
                    self._add_metrics(result, trainer)
        if self.stop_reason is not None:
            result.update(done=True, stop_reason=self.stop_reason)

    def _add_metrics(self, result: dict[str, Any], trainer: Any) -> None:
        with self.faults.guard("A result lacks what its learners have seen"):
            self.learners.add_metrics(trainer, result, self._artifacts)
        if self._baselines:
            result["rl"] = {**result["rl"], "step_zero": self._baselines}
        if self._follows_the_return:
            with self.faults.guard("A result's health is not checked"):
                self._check_health(result)
        if self._adapter and (options := self.options.rollback):
            history, notes = self.health.history, self._artifacts.notes
            with self.faults.guard("The run is not rolled back"):
                rollbacks, rl = self._rollbacks, result["rl"]
                if message := rollbacks.after_result(self._adapter, options, rl, history, notes):
                    self._announce("rollback", history.step, message)
        if self.options.rollback and self._is_with_trainer:
            result["rl"] = with_value(result["rl"], ("health", "rollbacks"), self._rollbacks.count)
        rollbacks_so_far = count(mapping_at(result, "rl", "health").get("rollbacks"))
        self.health.history.count_rollbacks(rollbacks_so_far or 0)
        if self._is_with_trainer:
            faults = self._earlier_faults + self.faults.count
            result["rl"] = with_value(result["rl"], ("health", _PLUGIN_FAULTS), faults)
        self._latest = result["rl"]
        self._best_return = best_return(self._best_return, self._latest)
        self.iteration = count(result.get("training_iteration")) or 0
        self.seconds = scalar(result.get("time_total_s")) or 0.0

    def _check_health(self, result: dict[str, Any]) -> None:
        declared = self.options.declared if self._is_with_trainer else None
        checked = self.health.add(result, self.options.checks, declared)
        added = {"checks": checked.counts, "not_checked": dict.fromkeys(self.health.not_checked, 1)}
        for name, values in added.items():
            if values := {**mapping_at(result, "rl", "health", name), **values}:
                result["rl"] = with_value(result["rl"], ("health", name), values)
        for finding in checked.findings:
            self._artifacts.notes.append(Note(finding.check, finding.step, str(finding)))
            self._on_finding(finding)
        for check, message in checked.recoveries:
            self._announce(check, self.health.history.step, message)

    def _announce(self, name: str, step: int, message: str) -> None:
        self._artifacts.notes.append(Note(name, step, message))
        if self._is_with_trainer:
            self.faults.tell(message)

    def take_artifacts(self) -> Artifacts:
        """Return the histograms and notes since the last call."""
        artifacts, self._artifacts = self._artifacts, Artifacts()
        return artifacts

    def log(
        self, result: Mapping[str, Any], artifacts: Artifacts, only: Iterable[Logger] | None = None
    ) -> None:
        """Write a result with each logger. Tune calls its loggers one by one, hence `only`."""
        for logger in self.loggers if only is None else only:
            with self.faults.guard(f"A result is missing from {logger.name}"):
                logger.write(result, artifacts)

"""The one object per run through which each of its results passes."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, mapping_at, scalar, with_value
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.compat.results import STATE_VERSION, upgrade_state
from rl_metrics_plugin.health.findings import HealthCheckRunner
from rl_metrics_plugin.health.goal import STAGE, STAGE_BEGAN_AT
from rl_metrics_plugin.health.invariants import INVARIANTS
from rl_metrics_plugin.metrics.episodes import best_return
from rl_metrics_plugin.metrics.record import Event, Record
from rl_metrics_plugin.metrics.sources.rllib import RunNormalizer
from rl_metrics_plugin.metrics.sources.rllib_layouts import is_normalized
from rl_metrics_plugin.run.audit import audit_environment, with_gaps
from rl_metrics_plugin.run.integration import Integration
from rl_metrics_plugin.run.learners import LearnerTotals
from rl_metrics_plugin.run.normalizers import NormalizerTracker
from rl_metrics_plugin.run.options import Options, StepZeroOptions
from rl_metrics_plugin.run.rollback import RollbackKeeper, RollbackState
from rl_metrics_plugin.run.step_zero import measure_baselines
from rl_metrics_plugin.run.stopping import fatal_finding
from rl_metrics_plugin.updates.dumps.store import DumpStore
from rl_metrics_plugin.updates.watcher import LearnerSetup

BEST_RETURN = "best_return"  # In the state, it is the highest mean training return so far.
_PLUGIN_FAULTS = "plugin_faults"
_RESUMED_SECTIONS = ("step", "sampling", "evaluation", "step_zero", "health")
_MAX_PENDING_EVENTS = 1000  # A function trainable may train many times before it reports.
_SLOW_STEP_ZERO_S = 20  # After a step zero this long, no more environments are built.
_UNWATCHED = "Updates are not watched, so there are no diagnostics, rules or towers' own stats"
_NO_ROLLBACK = "Rollback is turned off"


def is_processed(result: Mapping[str, Any]) -> bool:
    """Whether a result has passed through a monitor, each of which adds its count of faults."""
    return _PLUGIN_FAULTS in mapping_at(result, "rl", "health")


class RunState:
    """All that a run remembers. It outlives a monitor, which serves one trainer and its options."""

    def __init__(self, name: str = "") -> None:
        self.name = name  # Names the run in warnings.
        self.faults = Faults(name)
        self.earlier_faults = 0  # From before a restore.
        self.pending = Record()  # What goes with the next result.
        self.latest: Mapping[str, Any] = {}  # The `rl` of the latest result.
        self.iteration = 0
        self.seconds = 0.0
        self.best_return: float | None = None
        self.baselines: Mapping[str, Any] | None = None  # None until step zero has been tried.
        self.stages = 0  # How often the user has called `new_stage`.
        self.recent_episodes: list[Any] = []  # Returns and lengths, if we average them ourselves.
        self.normalizer = RunNormalizer(self.faults)
        self.learners = LearnerTotals(self.faults)
        self.health = HealthCheckRunner(self.faults, {}, {})
        self.rollbacks = RollbackState()
        self.normalizers = NormalizerTracker()

    def saved(self) -> dict[str, Any]:
        """Return all that a restored run needs to go on as this one would, as plain data."""
        return {
            "version": STATE_VERSION,
            "rl": {name: self.latest[name] for name in _RESUMED_SECTIONS if name in self.latest},
            BEST_RETURN: self.best_return,
            "iteration": self.iteration,
            "seconds": self.seconds,
            "stages": self.stages,
            "recent_episodes": self.recent_episodes,
            "health": self.health.state_dict(),
            "rollbacks": {"count": self.rollbacks.count, "lr_scale": self.rollbacks.lr_scale},
            "diagnostics": self.learners.states,
            "updates": self.learners.updates,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Go on from what `saved` returned at a checkpoint, or from only the `rl` of its result."""
        with self.faults.guard("A restored run goes on without its history"):
            saved = upgrade_state(saved)
            rl = mapping_at(saved, "rl")
            health = mapping_at(rl, "health")
            self.latest = rl
            self.iteration = saved.get("iteration", 0)
            self.seconds = saved.get("seconds", 0.0)
            self.stages = saved.get("stages", 0)
            self.recent_episodes = saved.get("recent_episodes", [])
            self.best_return = best_return(saved.get(BEST_RETURN), rl)
            self.baselines = mapping_at(rl, "step_zero") or self.baselines or {}
            faults_by_then = count(health.get(_PLUGIN_FAULTS)) or 0
            self.earlier_faults = max(self.earlier_faults, faults_by_then - self.faults.count)
            self.normalizer = RunNormalizer(self.faults, rl)
            self.learners = LearnerTotals(
                self.faults, health, mapping_at(saved, "diagnostics"), saved.get("updates", 0)
            )
            self.health = HealthCheckRunner(self.faults, rl, mapping_at(saved, "health"))
            self.rollbacks = RollbackState(**mapping_at(saved, "rollbacks"))


class RunMonitor:
    """Watches one run, and turns each of its results into a `Record`. It holds no loggers.

    No method raises an error of its own.

    Args:
        options: What is switched on.
        integration: The hold on the trainer. Without one, results are only normalized and checked.
        state: That of the run so far, if it has been watched or restored before.
        folder: The run's folder, for its dumps. Without one, updates are not watched.
        users_host: The host on which the user reads warnings, if that is not this one.
    """

    def __init__(
        self,
        options: Options | None = None,
        integration: Integration | None = None,
        *,
        state: RunState | None = None,
        folder: StoragePath | None = None,
        users_host: str | None = None,
    ) -> None:
        self.options = options or Options()
        self.integration = integration
        self.state = state or RunState()
        self.faults = self.state.faults
        self._folder = folder
        self._users_host = users_host or socket.gethostname()
        self._has_tried_to_watch = False
        self._is_watching = False
        self._rollbacks = self._new_rollback_keeper()
        self._fatal_finding: str | None = None

    def _new_rollback_keeper(self) -> RollbackKeeper | None:
        if self.options.rollback is None or self.integration is None:
            return None
        if "roll_back" not in self.integration.capabilities:
            needs = "it does not work on RLlib's old API stack"
            self.faults.report(f"{_NO_ROLLBACK}: {needs}.")
            return None
        return RollbackKeeper(self.integration, self.options.rollback, self.state.rollbacks)

    @property
    def stop_reason(self) -> str | None:
        return next(filter(None, self._stop_reasons.values()), None)

    @property
    def stopped_by(self) -> str | None:
        return next((who for who, reason in self._stop_reasons.items() if reason), None)

    @property
    def _stop_reasons(self) -> dict[str, str | None]:
        return {
            "A rule": self.state.learners.stop_reason,
            "Rollback": self.state.rollbacks.stop_reason,
            "HealthChecks": self._fatal_finding,
        }

    @property
    def _follows_the_return(self) -> bool:
        return bool(self.options.checks or self.options.rollback)

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. Earlier updates say nothing of its weights, so watch anew."""
        self.close()
        self.state.load(saved)
        if self._rollbacks:
            self._rollbacks = self._new_rollback_keeper()

    def before_iteration(self) -> None:
        """Measure step zero if the trainer is about to make its first update, and watch it."""
        integration = self.integration
        if integration is None:
            return
        if self.options.step_zero and self.state.baselines is None:
            self._play_step_zero(integration, self.options.step_zero)
        with self.faults.guard(_UNWATCHED):
            if self._folder and not self._has_tried_to_watch:
                self._watch(integration, self._folder)
            if self._is_watching:
                integration.refresh()
                stages = self.state.stages
                integration.judge_by(self.options.judged_by, str(stages) if stages else None)
        if self._rollbacks:
            try:
                self._rollbacks.before_iteration()
            except Exception as error:
                self._rollbacks = None
                self.faults.report_error(_NO_ROLLBACK, error)

    def _play_step_zero(self, integration: Integration, options: StepZeroOptions) -> None:
        started = time.monotonic()
        self.state.baselines = measure_baselines(
            integration, options, self.faults, extends=self._follows_the_return
        )
        ignore = self.options.audit_ignores
        is_fast = time.monotonic() - started < min(options.timeout_s, _SLOW_STEP_ZERO_S)
        if ignore is not None and integration.baselines and is_fast:
            with self.faults.guard("The environment is not audited"):
                # At once, since such a bug may make the first iteration fail.
                self._announce(
                    self.state.health.add_violations(audit_environment(integration, ignore), 0)
                )

    def _watch(self, integration: Integration, folder: StoragePath) -> None:
        self._has_tried_to_watch = True
        options = self.options
        limits = options.limits
        totals = self.state.learners
        setup = LearnerSetup(
            run_name=self.state.name,
            dumps=DumpStore(folder, limits.max_dumps, limits.max_dump_bytes, self._users_host),
            diagnostics=options.diagnostics,
            rules=options.rules,
            limits=limits,
            states=dict(totals.states),
            audit_ignores=options.audit_ignores,
            rolls_back=self._rollbacks is not None,
            earlier_updates=totals.updates,
        )
        totals.start_counting(setup.counters)
        integration.watch(setup)
        self._is_watching = True

    def run_iteration(
        self, train: Callable[[], Any], on_error: Callable[[Exception], None] | None = None
    ) -> Any:
        """Call `train`. If it raises because of its weights, and rollbacks are on, try again."""
        while True:
            try:
                return train()
            except Exception as error:
                if on_error:
                    with self.faults.guard("The trainer's error is not explained"):
                        on_error(error)
                if reason := self.state.rollbacks.stop_reason:
                    raise RuntimeError(reason) from error
                event = None
                if self._rollbacks:
                    with self.faults.guard("The run is not rolled back"):
                        last_step = count(self.state.latest.get("step")) or 0
                        event = self._rollbacks.after_error(last_step + 1)
                if event is None:
                    raise
                self._announce([event])

    def process(self, result: dict[str, Any], *, is_trainers: bool = True) -> Record:
        """Do what `add_metrics` does, and return the result with all that goes with it."""
        self.add_metrics(result, is_trainers=is_trainers)
        record = self.state.pending
        self.state.pending = Record()
        record.result = result
        return record

    def add_metrics(self, result: dict[str, Any], *, is_trainers: bool = True) -> None:
        """Add our metrics to a result, in place. Its events wait for the next call of `process`.

        A result that has passed through before keeps its metrics. That happens when the hook is
        used beside a callback, or when a function trainable passes its algorithm's result on.
        `is_trainers` is false for a result that such a function has made by itself.
        """
        if not is_processed(result):
            with self.faults.guard("A result is not normalized"):
                result.update(self.state.normalizer.added_keys(result))
                if is_normalized(result):
                    self._add_to_normalized(result, is_trainers)
        if self.stop_reason is not None:
            result.update(done=True, stop_reason=self.stop_reason)

    def _add_to_normalized(self, result: dict[str, Any], is_trainers: bool) -> None:
        state = self.state
        events: list[Event] = []
        if is_trainers:
            with self.faults.guard("A result lacks what its learners have seen"):
                events = self._hear_learners(result)
        if state.baselines:
            result["rl"] = {**result["rl"], "step_zero": state.baselines}
        if state.stages:
            result["rl"] = with_value(result["rl"], ("health", "marked_stages"), state.stages)
        options = self.options
        if self._follows_the_return or options.audit:
            with self.faults.guard("A result's health is not checked"):
                self._announce(
                    state.health.add(result, options.checks, options.declared, options.judged_by)
                )
        if self._rollbacks and is_trainers:
            with self.faults.guard("The run is not rolled back"):
                event = self._rollbacks.after_result(result["rl"], state.health.history, events)
                self._announce([event] if event else [])
        with self.faults.guard("A finding does not stop the run"):
            self._stop_if_hopeless(result["rl"])

        counts = {"rollbacks": state.rollbacks.count} if self.options.rollback else {}
        if stage_step := state.health.history.stage_step:
            counts[STAGE_BEGAN_AT] = stage_step
        counts[_PLUGIN_FAULTS] = state.earlier_faults + self.faults.count
        result["rl"] = {**result["rl"], "health": {**mapping_at(result, "rl", "health"), **counts}}
        state.health.history.count_rollbacks(state.rollbacks.count)
        state.latest = result["rl"]
        state.best_return = best_return(state.best_return, state.latest)
        state.iteration = count(result.get("training_iteration")) or 0
        state.seconds = scalar(result.get("time_total_s")) or 0.0

    def _stop_if_hopeless(self, rl: Mapping[str, Any]) -> None:
        stop_on = self.options.health.stop_on if self.options.health else None
        if stop_on is None or self.stop_reason:
            return
        results = self.state.latest, rl
        rolls_back = self._rollbacks is not None
        if finding := fatal_finding(self.state.health, stop_on, results, rolls_back=rolls_back):
            self._fatal_finding = str(finding)
            step = count(rl.get("step")) or 0
            text = f"The run stops at step {step:,}, because of {finding.subject}."
            self._announce([Event("stop", "stop", step, text, "info", follows_from=finding.check)])

    def _hear_learners(self, result: dict[str, Any]) -> list[Event]:
        """Add the learners' metrics to a result, and return the events that they warned of."""
        if self.integration is None or not self._is_watching:
            return []
        reports = self.integration.reports()
        events = self.state.learners.events_in(reports)
        self._keep(events)
        for _, report in reports:
            self.state.pending.histograms |= report.diagnostics.histograms
            self.state.pending.videos += report.videos
        self.state.learners.add_metrics(reports, result)
        audits = [report.audit for _, report in reports if report.audit]
        result["rl"] = with_gaps(result["rl"], audits)
        violations = [violation for audit in audits for violation in audit.violations]
        step = count(result["rl"].get("step")) or 0
        self._announce(self.state.health.add_violations(violations, step))
        if self.options.health:
            with self.faults.guard("No normalizer is checked"):
                if inflation := self.state.normalizers.inflation(self.integration.normalizers()):
                    path = "health", "normalizer_inflation"
                    result["rl"] = with_value(result["rl"], path, inflation)
        return events

    def _announce(self, events: Sequence[Event]) -> None:
        self._keep(events)
        for event in events:
            # What the audit only advises may well be right, and the user knows of a new stage.
            if event.severity != "info" or event.name not in (*INVARIANTS, STAGE):
                self.faults.warn(event.text)

    def _keep(self, events: Sequence[Event]) -> None:
        pending = self.state.pending
        pending.events = [*pending.events, *events][-_MAX_PENDING_EVENTS:]

    def last_events(self) -> list[Event]:
        """Return the events that no result will bring, since an error has ended the iteration."""
        events = self.state.pending.events
        self.state.pending = Record()
        if self.integration and self._is_watching:
            with suppress(Exception):  # The learners may have ended with that error.
                events += self.state.learners.events_in(self.integration.reports())
        return events

    def close(self) -> None:
        """Stop watching the trainer's updates."""
        was_watching = self._is_watching
        self._has_tried_to_watch = False
        self._is_watching = False
        self.state.learners.stop_reason = None
        self._fatal_finding = None
        if self.integration and was_watching:
            with self.faults.guard("The learners are still watched"):
                self.integration.close()

"""What this package's Tune callbacks do on the driver: reach each trial, and run its loggers."""

import fnmatch
import functools
import json
import math
import socket
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ray.exceptions import RayActorError
from ray.tune.experiment import Trial
from ray.tune.logger import LoggerCallback
from ray.tune.schedulers import TrialScheduler

from rl_metrics_plugin.common.extension import Listable
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import count, is_nan, mapping_at, unflatten, with_value
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.integrations.patches import Call, Patches, kept
from rl_metrics_plugin.integrations.ray_processes import RayProcesses
from rl_metrics_plugin.integrations.tune import internals
from rl_metrics_plugin.integrations.tune.trial import STATE, Start, receive, register
from rl_metrics_plugin.loggers.base import LoggedRun, Logger, LoggerRunner, finish
from rl_metrics_plugin.loggers.diagnosis import RepeatedDiagnosis
from rl_metrics_plugin.loggers.endings import cause_in, crash_event, experiment_end_event
from rl_metrics_plugin.loggers.events import EventLog
from rl_metrics_plugin.loggers.run_folder import State
from rl_metrics_plugin.metrics.record import Event, Record
from rl_metrics_plugin.metrics.sources.rllib import normalize
from rl_metrics_plugin.metrics.sources.rllib_layouts import is_normalized
from rl_metrics_plugin.run.monitor import RunMonitor, RunState, is_processed
from rl_metrics_plugin.run.options import Options, listed_options, merged, options_of
from rl_metrics_plugin.run.stalls.watchdog import Watchdog

_NOT_REACHED = (
    "The trial cannot be reached, so it has no step zero, and stop conditions and schedulers will"
    " not see the rl/ keys. Install this package on every node, or use the on_train_result hook"
)


_faults = Faults()  # One warning serves all trials: they fail for the same reason.


_LOGGER_FAULTS = "logger_faults"

_ENDED = object()
_EVENT_LOG = EventLog()
_logs: "WeakKeyDictionary[Trial, TrialLogs]" = WeakKeyDictionary()

UNPROTECTED = (
    "The scheduler may misjudge a trial whose first episode ends late. Set its grace period past"
    " the end of that episode"
)


_WRAPPED = "_rl_metrics_hides_placeholders"


_STOCK_NAMES = {  # The bundled trainer's own copies of our metrics.
    "episode_reward_mean": "rl/sampling/return_mean",
    "episode_len_mean": "rl/sampling/length_mean",
}


class OptionsCallback(LoggerCallback):
    """Adds `requested_options` to those of each trial, and runs the loggers among them.

    Whichever of these callbacks comes first in the list does what all of them need.
    """

    requested_options: Options

    def log_trial_start(self, trial: Trial) -> None:
        options = self.requested_options
        with _faults.guard("A trial is not logged"):
            logs_of(trial).add_options(trial, options)
        if not options.watches_trainer:
            return
        with _faults.guard(_NOT_REACHED):
            state = state_at_checkpoint(trial)
            logs = logs_of(trial)
            start = Start(
                str(trial), socket.gethostname(), state, logs.dump_folder, logs.processes.key
            )
            call = functools.partial(register, start, options.model_copy(update={"loggers": ()}))
            # Waiting here would hold up every other trial.
            internals.call_in_trial(trial, call).future().add_done_callback(_check)
        with _faults.guard(UNPROTECTED):
            hide_placeholders(internals.running_controller())

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        options = self.requested_options
        with _faults.guard("A result is not normalized, or not logged"):
            logs = logs_of(trial)
            added = logs.receive(trial, result)
            if options.watches_trainer:  # If it was not reached, later callbacks get the keys.
                result.update(added)
            for logger in options.loggers:
                logs.write(logger, result)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Tune calls this several times a second, also while no trial reports."""
        if self.requested_options.watchdog:
            with _faults.guard("A stall may go unnoticed"):
                for trial in trials:
                    if trial.status == Trial.RUNNING and trial in _logs:
                        _logs[trial].check_for_stall(trial)

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with _faults.guard("A trial's crash is not logged"):
            logs_of(trial).note_end(trial, failed=True, is_retried=True)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        with _faults.guard("A trial's crash is not logged"):
            logs_of(trial).note_end(trial, failed=failed)
        with _faults.guard("The end of a trial is not logged"):
            for logger in self.requested_options.loggers:
                logs_of(trial).end(trial, logger, failed=failed)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        with _faults.guard("The diagnosis of a blow-up is not repeated"):
            for trial in trials:
                if trial in _logs:
                    _logs[trial].diagnosis.repeat()
        with _faults.guard("The end of the experiment is not logged"):
            for logger in self.requested_options.loggers if trials else ():
                finish(logger, _end_of(trials), _faults)


def _end_of(trials: list[Trial]) -> Event:
    states = {_name_of(trial): _state_of(trial) for trial in trials}
    folder = internals.storage_of_trial(trials[0]).parent
    return experiment_end_event(folder, states, max(map(_last_step, trials)))


def _state_of(trial: Trial) -> State:
    if trial.status == Trial.TERMINATED:
        return "diverged" if trial.last_result.get("stop_reason") else "done"
    return "failed" if trial.status == Trial.ERROR else "interrupted"


def _name_of(trial: Trial) -> str:
    return str(getattr(trial, "custom_trial_name", None) or trial.experiment_tag or trial)


def _last_step(trial: Trial) -> int:
    return count(mapping_at(trial.last_result, "rl").get("step")) or 0


def _check(registered: "Future[None]") -> None:
    with _faults.guard(_NOT_REACHED), suppress(RayActorError):  # Tune reports a dead actor.
        registered.result()


class ListedCallback(OptionsCallback):
    """Answers Tune's calls for a `Diagnostic`, a `HealthCheck` or a `Logger` of the user's."""

    def __init__(self, listed: Listable) -> None:
        self._listed = listed

    @functools.cached_property
    def requested_options(self) -> Options:  # type: ignore[override]
        return listed_options(self._listed)

    def setup(self, *args: Any, **info: Any) -> None:
        """Raise before any trial starts if the object could never work."""
        options_of(self._listed)


class TrialLogs:
    """What the callbacks share about one trial. It is not kept on them, since Tune pickles those.

    It feeds the trial's loggers, and processes the results that the trial itself has not.
    """

    def __init__(self, trial: Trial) -> None:
        # `rl-metrics train` has folders of its own. Without these, the trial's files go to Tune's.
        self.log_folder: Path | None = None
        self.dump_folder: StoragePath | None = None
        self.diagnosis = RepeatedDiagnosis()
        self._faults = Faults(str(trial))
        health = mapping_at(trial.last_result, "rl", "health")
        self._earlier_faults = count(health.get(_LOGGER_FAULTS)) or 0

        # Each callback gives its options as the trial starts. They are merged at its next result.
        self._parts: list[Options] = []
        self._restored: Mapping[str, Any] = {}
        self._state = RunState(str(trial))
        self._monitor = RunMonitor(state=self._state)
        self._runner: LoggerRunner | None = None

        self._latest: tuple[object, object] = None, None  # A result, and its iteration.
        self._record = Record()
        self._added: dict[str, Any] = {}
        self._served: list[Logger] = []  # Since that result. A logger may be listed twice.

        self.processes = RayProcesses()
        self._watchdog: Watchdog | None = None
        self._noted_end: tuple[bool, bool] | None = None

    def add_options(self, trial: Trial, options: Options) -> None:
        """Take one callback's options as the trial starts, or starts again."""
        self._parts.append(options)
        if len(self._parts) > 1:
            return
        self._restored = {}
        self._noted_end = None
        self._forget_processes()
        with self._faults.guard("If this trial was restored, some steps may show twice"):
            self._restored = result_at_checkpoint(trial) or {}
            self._state.load(state_at_checkpoint(trial) or {})

    def _runner_for(self, trial: Trial) -> LoggerRunner:
        if self._parts or self._runner is None:
            options = merged(self._parts)
            self._parts = []
            self._monitor = RunMonitor(options, state=self._state)
            if options.watchdog:
                step = count(mapping_at(self._restored, "rl").get("step")) or 0
                self._watchdog = Watchdog(options.watchdog.timeout_s, self.processes, step)
            run = LoggedRun(
                name=_name_of(trial),
                folder=self.log_folder or Path(str(trial.local_path)),
                faults=self._faults,
                options=options.plain(),
                declared=options.declared,
                searched=trial.evaluated_params or {},
                stop=trial.stopping_criterion,
                restored=self._restored,
                best_return=self._state.best_return,
            )
            self._runner = LoggerRunner(
                run, functools.partial(_fetch_files, weakref.proxy(trial), run)
            )
        return self._runner

    def receive(self, trial: Trial, result: dict[str, Any]) -> dict[str, Any]:
        """Take in a result once, however many callbacks pass it. Return the keys that it lacks."""
        runner = self._runner_for(trial)
        latest, iteration = self._latest
        if result is latest and iteration == result.get("training_iteration"):
            return self._added
        self._latest = result, result.get("training_iteration")
        self._served = []
        self._added = {}
        record = receive(result)
        if record is None:
            record = self._process_here(result)
            self._added = {
                key: record.result[key] for key in ("rl", "info") if key in record.result
            }
        self._record = record
        if self._watchdog:
            self._watchdog.note_result(count(mapping_at(record.result, "rl").get("step")))
        runner.write_events(_EVENT_LOG, record.events)
        runner.write_events(self.diagnosis, record.events)
        return self._added

    def check_for_stall(self, trial: Trial) -> None:
        self._runner_for(trial)
        if self._watchdog and (event := self._watchdog.check()):
            self._faults.warn(event.text)
            self._tell(trial, event)

    def note_end(self, trial: Trial, *, failed: bool, is_retried: bool = False) -> None:
        """Tell of a crash once, however many callbacks pass it."""
        if self._noted_end == (failed, is_retried):
            return
        self._noted_end = failed, is_retried
        if failed:
            cause = cause_in(internals.traceback_of(trial))
            folder = self.dump_folder or internals.storage_of_trial(trial)
            self._tell(trial, crash_event(cause, _last_step(trial), folder, is_retried=is_retried))
        self._runner_for(trial)
        self._forget_processes()

    def _forget_processes(self) -> None:
        """A trial that starts again has new processes, and its pause was no stall."""
        if self._watchdog:
            with self._faults.guard("The watchdog's records stay in Ray's store"):
                self.processes.close()
            self.processes = RayProcesses()
        self._watchdog = None

    def _tell(self, trial: Trial, event: Event) -> None:
        """Pass on an event that has no result to come with."""
        runner = self._runner_for(trial)
        for logger in (_EVENT_LOG, *self._monitor.options.loggers):
            runner.write_events(logger, [event])

    def _process_here(self, result: Mapping[str, Any]) -> Record:
        result = dict(result)
        if is_processed(result) and self._monitor.options.checks:  # The hook has run no check.
            health = dict(result["rl"]["health"])
            self._state.earlier_faults = health.pop("plugin_faults")
            result["rl"] = {**result["rl"], "health": health}
        return self._monitor.process(result)

    def write(self, logger: Logger, result: dict[str, Any]) -> None:
        """Log the result that was received, with what other callbacks have added to it since."""
        if self._runner is None or not self._takes_its_turn(logger):
            return
        if faults := self._earlier_faults + self._faults.count:
            for holder in filter(is_normalized, (result, self._added)):
                holder["rl"] = with_value(holder["rl"], ("health", _LOGGER_FAULTS), faults)
        self._runner.write(logger, replace(self._record, result={**result, **self._added}))

    def end(self, trial: Trial, logger: Logger, *, failed: bool) -> None:
        runner = self._runner_for(trial)
        if self._latest[0] is not _ENDED:
            self._latest = _ENDED, None
            self._served = []
        if self._takes_its_turn(logger):
            runner.end(logger, failed=failed)

    def _takes_its_turn(self, logger: Logger) -> bool:
        """Whether `logger` is in use, and has not been served yet."""
        is_in_use = any(other is logger for other in self._monitor.options.loggers)
        if not is_in_use or any(other is logger for other in self._served):
            return False
        self._served.append(logger)
        return True


def logs_of(trial: Trial) -> TrialLogs:
    if trial not in _logs:
        _logs[trial] = TrialLogs(trial)
    return _logs[trial]


def _fetch_files(trial: Trial, run: LoggedRun, logger: Logger) -> None:
    """Bring back the files that a logger goes on with, if only the trial's storage has them."""

    def is_wanted(name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in logger.files)

    if not logger.files:
        return
    try:
        internals.fetch_from_storage(trial, is_wanted)
    except Exception as error:
        if any("*" not in pattern for pattern in logger.files):
            raise  # A new file of that name would replace the stored one.
        run.faults.report_error("If this trial was restored, some steps may show twice", error)


def result_at_checkpoint(trial: Trial) -> dict[str, Any] | None:
    """Return the normalized result of the checkpoint that a trial starts from, if there is one."""
    saved = internals.checkpoint_result(trial)
    return None if saved is None else normalize(unflatten(saved))


def state_at_checkpoint(trial: Trial) -> dict[str, Any] | None:
    """Return the run's state at that checkpoint. Where none is saved, its result stands in."""
    result = result_at_checkpoint(trial)
    if result is None:
        return None
    return {"rl": mapping_at(result, "rl"), **json.loads(result.get(STATE, "{}"))}


def hide_placeholders(controller: Any) -> None:
    """Have the scheduler and the searcher of `controller` skip results with no score yet.

    Until a first episode has ended, its metrics are NaN, since Tune aborts on a missing one.
    Schedulers take that NaN for a score: one stops the best trial, another lets the worst through,
    and a third cannot sort.
    """
    if controller is None or kept(scheduler := controller.scheduler_alg, _WRAPPED):
        return
    patches = Patches()
    patches.keep(scheduler, _WRAPPED, True)
    patches.wrap(scheduler, {"on_trial_result": functools.partial(_schedule, scheduler)})
    if searcher := getattr(controller.search_alg, "searcher", None):
        patches.wrap(searcher, {"on_trial_result": functools.partial(_search, searcher, scheduler)})


def _schedule(scheduler: Any, call: Call) -> Any:
    result = call.argument(2, "result")
    if not _has_no_score(result, scheduler.metric):
        return call.run()
    # ASHA and HyperBand also end trials by their time alone, and may be all that does.
    longest = getattr(scheduler, "_max_t", getattr(scheduler, "_max_t_attr", math.inf))
    is_over = result.get(getattr(scheduler, "_time_attr", None), 0) >= longest
    return TrialScheduler.STOP if is_over else TrialScheduler.CONTINUE


def _search(searcher: Any, scheduler: Any, call: Call) -> Any:
    metric = searcher.metric or scheduler.metric  # A `ConcurrencyLimiter` lacks `TuneConfig`'s.
    return None if _has_no_score(call.argument(1, "result"), metric) else call.run()


def _has_no_score(result: Mapping[str, Any], metric: object) -> bool:
    """Return whether `metric` in a flat result is the NaN that means "no episode yet"."""
    if not isinstance(metric, str) or not is_nan(result.get(metric)):
        return False
    parts = _STOCK_NAMES.get(metric, metric).split("/")
    return any(
        result.get("/".join([*parts[:depth], "episodes"])) == 0 for depth in range(2, len(parts))
    )

"""Runs inside a trial's actor, and passes each of the trial's results through its monitor.

Stoppers, schedulers and searchers see a result before any Tune callback does, so the keys that
they need have to be added here.

A record's events and the run's state travel to the driver in the result, under keys that no log
sees. Tune keeps a result with each checkpoint, in the experiment's own state. That is how the state
gets back to a restored trial, or to a PBT clone, without being in the user's checkpoint.
"""

import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from ray import tune
from ray.tune import Trainable

from rl_metrics_plugin.common.secrets import remember_secrets
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.integrations.attachment import ACTORS_UNSEEN, integration_for
from rl_metrics_plugin.integrations.destination import Destination
from rl_metrics_plugin.integrations.patches import Call, Patches
from rl_metrics_plugin.integrations.ray_processes import RayProcesses, post_sightings, stop_posting
from rl_metrics_plugin.integrations.tune import internals
from rl_metrics_plugin.loggers.csv import ProgressOutput
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardOutput
from rl_metrics_plugin.metrics.record import Record
from rl_metrics_plugin.run.integration import Integration
from rl_metrics_plugin.run.monitor import RunMonitor, RunState
from rl_metrics_plugin.run.options import Options, WatchdogOptions, default_options, merged
from rl_metrics_plugin.run.stalls.watchdog import sampling_period_s

STATE = "_rl_metrics_state"
_EXTRAS = "_rl_metrics_extras"
_FILLED_BY_TUNE = ("config", "training_iteration", "time_total_s", "time_this_iter_s", "timestamp")


class Start(NamedTuple):
    """What the driver tells a trial that is about to start."""

    name: str
    driver_host: str
    state: Mapping[str, Any] | None  # The run's, at the checkpoint that the trial starts from.
    dump_folder: StoragePath | None  # None is the trial's folder in Tune's storage.
    sightings_key: str  # Under which the trial's processes post what they are doing.


class _WatchedTrial:
    """Collects the callbacks' options, and starts to watch once the trial makes its first step."""

    def __init__(self, trainable: Trainable, start: Start) -> None:
        self.trainable = trainable
        self.state = RunState(start.name)
        self.parts: list[Options] = []
        self.has_started = False
        self._monitor: RunMonitor | None = None
        self._driver_host = start.driver_host
        self._folder = None
        self._sightings_key = start.sightings_key
        self._processes: RayProcesses | None = None
        self._sampling_period_s = 0.0
        self._patches = Patches()
        if start.state is not None:
            self.state.load(start.state)
        with self.state.faults.guard("Updates are not watched"):
            remember_secrets(getattr(trainable.config, "env_config", trainable.config))
            self._folder = start.dump_folder or internals.storage_of(trainable)
        self.wrap(trainable, self._patches)

    def add_options(self, options: Options) -> None:
        self.parts.append(options)
        if options.watchdog and (watchdog := merged(self.parts).watchdog):
            with self.state.faults.guard("A stall may go unnoticed"):
                self._processes = RayProcesses(self._sightings_key)
                self._sampling_period_s = sampling_period_s(watchdog.timeout_s)
                stop_posting()
                post_sightings(self._sightings_key, "the trial", self._sampling_period_s)

    def new_monitor(
        self, integration: Integration | None, parts: Sequence[Options] = ()
    ) -> RunMonitor:
        """Watch another trainer from now on, with the trial's options and then `parts`."""
        if self._monitor:
            self._monitor.close()
        self._monitor = RunMonitor(
            merged([*self.parts, *parts], self.state.faults),
            integration,
            state=self.state,
            folder=self._folder,
            users_host=self._driver_host,
        )
        return self._monitor

    def _monitor_watching(self, trainer: Trainable) -> RunMonitor | None:
        """Return the monitor that has a hold on `trainer`, or None for a function or a wrapper."""
        if self._is_watching(trainer):
            return self._monitor
        integration = integration_for(trainer)
        return self.new_monitor(integration) if integration else None

    def _is_watching(self, trainer: Trainable) -> bool:
        integration = self._monitor.integration if self._monitor else None
        return integration is not None and integration.trainer is trainer

    def wrap(self, trainer: Trainable, patches: Patches) -> None:
        """Watch the trial's trainable, or an algorithm that the trainable trains."""
        wrappers = {"step": self._step, "log_result": self._log_result}
        patches.wrap(trainer, {name: functools.partial(w, trainer) for name, w in wrappers.items()})

    def _step(self, trainer: Trainable, call: Call) -> Any:
        self.has_started = True
        monitor = None
        with self.state.faults.guard("Results are only normalized"):
            monitor = self._monitor_watching(trainer)
        if monitor is None:
            return call.run()
        with self.state.faults.guard(ACTORS_UNSEEN):
            if self._processes and monitor.integration:
                self._processes.enrol(monitor.integration.actors(), self._sampling_period_s)
        monitor.before_iteration()
        start = time.time()
        result = monitor.run_iteration(call.run)
        if isinstance(result, dict):  # Tune would count step zero as training time.
            result.setdefault("time_this_iter_s", time.time() - start)
        return result

    def _log_result(self, trainer: Trainable, call: Call) -> None:
        """Process a finished result. RLlib's `log_result` then runs the user's callbacks on it."""
        result = call.argument(0, "result")
        monitor = self._monitor or self.new_monitor(None)
        if trainer is not self.trainable:
            monitor.add_metrics(result)
            call.run()
            return
        record = monitor.process(result, is_trainers=self._is_watching(trainer))
        call.run()
        send(result, record, self.state)

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()
        self._patches.close()
        stop_posting()


_trial: _WatchedTrial | None = None  # An actor's process hosts one trial at a time.


def register(start: Start, options: Options, trainable: Trainable) -> None:
    """Add one callback's options to the trial. The first callback starts to watch it."""
    global _trial
    if _trial is None or _trial.has_started or _trial.state.name != start.name:
        if _trial is not None:  # Tune is reusing this actor.
            _trial.close()
        _trial = _WatchedTrial(trainable, start)
        if integration_for(trainable) is None:
            _watch_inner_trainers()
    _trial.add_options(options)


@functools.cache
def _watch_inner_trainers() -> None:
    """Watch any algorithm that a function or a wrapper class builds, whenever it trains.

    Such an algorithm does not exist yet, so this one class has to be patched, in this actor alone.
    """
    train: Callable[..., Any] = Trainable.train

    @functools.wraps(train)
    def watched_train(trainer: Trainable, *args: Any, **kwargs: Any) -> Any:
        with closing(Patches()) as patches:
            if _trial is not None and trainer is not _trial.trainable:
                with _trial.state.faults.guard("The trial's inner trainer is not watched"):
                    if integration_for(trainer) is not None:
                        _trial.wrap(trainer, patches)
            return train(trainer, *args, **kwargs)

    Trainable.train = watched_train  # type: ignore[method-assign,assignment]


class TrialDestination(Destination):
    """Sends the results of `attach` to Tune, from inside a function trainable.

    It adds to the options of the Tuner's callbacks, or takes the defaults if there are none at all.
    The function runs in a thread of its own, but never while the trial processes a result.
    """

    def __init__(self, integration: Integration | None, parts: Sequence[Options] | None) -> None:
        if not _only_default_loggers(parts or ()):
            raise TypeError(
                "Under Tune, loggers run on the driver. List yours in the Tuner's callbacks."
            )
        if _trial:
            self.monitor = _trial.new_monitor(integration, parts or ())
            self.config = _trial.trainable.config
        else:
            self.monitor = RunMonitor(
                default_options() if parts is None else merged(parts),
                integration,
                state=RunState(tune.get_context().get_trial_name()),
                folder=internals.storage_of_session(),
            )

    @property
    def watchdog_options(self) -> WatchdogOptions | None:
        """If the Tuner has a watchdog, that one serves."""
        has_one = _trial is not None and any(part.watchdog for part in _trial.parts)
        return None if has_one else super().watchdog_options

    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None:
        """Report a result. If Tune stops the trial here, it raises `SystemExit` in this thread."""
        self.monitor.add_metrics(result)
        for key in _FILLED_BY_TUNE:  # In place, since the user may report this result again.
            result.pop(key, None)
        tune.report(dict(result), checkpoint=checkpoint)


def _only_default_loggers(parts: Sequence[Options]) -> bool:
    """Those of `default_callbacks()` may be listed, since the Tuner writes their files anyway."""
    loggers = (logger for part in parts for logger in part.loggers)
    return all(isinstance(logger, TensorBoardOutput | ProgressOutput) for logger in loggers)


def send(result: dict[str, Any], record: Record, state: RunState) -> None:
    """Put into a result what the driver needs besides it."""
    result[STATE] = "{}"
    with state.faults.guard("A result's events and histograms are not logged"):
        if extras := record.extras():
            result[_EXTRAS] = [extras]
    with state.faults.guard("If this run is restored, it will go on without its history"):
        result[STATE] = json.dumps(state.saved(), default=float)  # PBT flattens dicts.


def receive(result: dict[str, Any]) -> Record | None:
    """Take those keys out of a result. Return its record, or None if no monitor has sent it."""
    if result.pop(STATE, None) is None:
        return None
    holder = result.pop(_EXTRAS, None)
    # The list is emptied, since Ray 2.44 gives callbacks a shallow copy and keeps the original.
    return Record.with_extras(result, holder.pop() if holder else "")

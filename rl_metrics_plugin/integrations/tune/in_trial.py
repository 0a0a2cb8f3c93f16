"""Runs inside a trial's actor, and passes each of the trial's results through its monitor.

Stoppers, schedulers and searchers see a result before any Tune callback does, so the keys that
they need have to be added here.
"""

import functools
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from ray.tune import Trainable

from rl_metrics_plugin.common.secrets import remember_secrets
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.core.requests import Request, resolve

from ..detect import adapter_for
from ..patches import Call, Patches
from . import internals, side_channel


class Start(NamedTuple):
    """What the driver tells a trial that is about to start."""

    name: str
    driver_host: str
    state: Mapping[str, Any] | None  # The monitor's, at the checkpoint that the trial starts from.
    dump_folder: Place | None  # None is the trial's folder in Tune's storage.


class _WatchedTrial:
    """Collects the callbacks' requests, and starts to watch once the trial makes its first step."""

    def __init__(self, trainable: Trainable, start: Start) -> None:
        self.trainable, self.monitor, self.patches = trainable, RunMonitor(start.name), Patches()
        self.monitor.driver_host = start.driver_host
        self.requests: list[Request] = []
        self.has_started = False
        if start.state is not None:
            self.monitor.load_state_dict(start.state)
        with self.monitor.faults.guard("Updates are not watched"):
            remember_secrets(getattr(trainable.config, "env_config", trainable.config))
            if folder := start.dump_folder:
                self.monitor.storage = folder.filesystem, folder.path
            else:
                self.monitor.storage = internals.storage_of(trainable)
        self.wrap(trainable, self.patches)

    def wrap(self, trainer: Trainable, patches: Patches) -> None:
        """Watch the trial's trainable, or an algorithm that the trainable trains."""
        wrappers = {"step": self._step, "log_result": self._log_result}
        patches.wrap(trainer, {name: functools.partial(w, trainer) for name, w in wrappers.items()})

    def _step(self, trainer: Trainable, call: Call) -> Any:
        adapter = None
        with self.monitor.faults.guard("Results are only normalized"):
            if not self.has_started:
                self.has_started = True
                self.monitor.options = resolve(self.requests, self.monitor.faults)
            self.monitor.before_iteration(adapter := adapter_for(trainer))
        start, result = time.time(), self.monitor.run_iteration(call.run)
        if adapter and isinstance(result, dict):  # Tune would count step zero as training time.
            result.setdefault("time_this_iter_s", time.time() - start)
        return result

    def _log_result(self, trainer: Trainable, call: Call) -> None:
        """Process a finished result. RLlib's `log_result` then runs the user's callbacks on it."""
        self.monitor.process(result := call.argument(0, "result"), trainer)
        call.run()
        if trainer is self.trainable:
            side_channel.send(result, self.monitor)


_trial: _WatchedTrial | None = None  # An actor's process hosts one trial at a time.


def watched_trial() -> _WatchedTrial | None:
    """Return the trial that runs in this process, if our callbacks have reached it."""
    return _trial


def register(start: Start, request: Request, trainable: Trainable) -> None:
    """Add one callback's request to the trial's monitor, which the first callback creates."""
    global _trial
    if _trial is None or _trial.has_started or _trial.monitor.name != start.name:
        if _trial is not None:  # Tune is reusing this actor.
            _trial.monitor.learners.close()
            _trial.patches.close()
        _trial = _WatchedTrial(trainable, start)
        if adapter_for(trainable) is None:
            _watch_inner_trainers()
    _trial.requests.append(request)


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
                with _trial.monitor.faults.guard("The trial's inner trainer is not watched"):
                    if adapter_for(trainer) is not None:
                        _trial.wrap(trainer, patches)
            return train(trainer, *args, **kwargs)

    Trainable.train = watched_train  # type: ignore[method-assign,assignment]

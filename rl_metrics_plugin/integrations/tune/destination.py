"""Sends the results of `attach` to Tune, from inside a function trainable."""

from typing import Any

from ray import tune

from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.core.requests import DEFAULT_REQUESTS, Request, resolve

from ..destination import Choices, Destination
from . import in_trial, internals

_FILLED_BY_TUNE = ("config", "training_iteration", "time_total_s", "time_this_iter_s", "timestamp")


class Trial(Destination):
    """Uses the monitor that the Tuner's callbacks have set up, or the defaults if it has none.

    The function runs in a thread of its own, but never while the trial processes a result.
    """

    def __init__(self, choices: Choices | None) -> None:
        requests: list[Request] = [*(choices.requests if choices else ())]
        if watched := in_trial.watched_trial():
            self.monitor, self.config = watched.monitor, watched.trainable.config
            requests = [*watched.requests, *requests]
        else:
            self.monitor = RunMonitor(tune.get_context().get_trial_name())
            self.monitor.storage = internals.storage_of_session()
        is_default = not watched and choices is None
        self.monitor.options = resolve(DEFAULT_REQUESTS if is_default else requests)

    def deliver(self, result: dict[str, Any], checkpoint: Any = None) -> None:
        """Report a result. If Tune stops the trial here, it raises `SystemExit` in this thread."""
        for key in _FILLED_BY_TUNE:  # In place, since the user may report this result again.
            result.pop(key, None)
        tune.report(dict(result), checkpoint=checkpoint)

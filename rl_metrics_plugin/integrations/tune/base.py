"""What this package's Tune callbacks share. Each one only makes a request of the run's monitor."""

import functools
import inspect
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, ClassVar, TypeVar, cast

from ray.exceptions import RayActorError
from ray.tune import Callback
from ray.tune.experiment import Trial

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.old_pickles import upgrade_callback
from rl_metrics_plugin.core.requests import Feature, Request, validate

from . import in_trial, internals, ranking, side_channel
from .on_driver import logs_of

Init = TypeVar("Init", bound=Callable[..., None])

_NOT_REACHED = (
    "The trial cannot be reached, so it has no step zero, and stop conditions and schedulers will"
    " not see the rl/ keys. Install this package on every node, or use the on_train_result hook"
)
_KEPT_APART = ("self", "rules", "baseline_run")  # These arguments are no options of a monitor.
_faults = Faults()  # One warning serves all trials: they fail for the same reason.


class FeatureCallback(Callback):
    """Switches one feature on, with the options that the user passed to the constructor."""

    _feature: ClassVar[str] = "normalize"
    _given: Mapping[str, Any] = {}

    def _request(self) -> Request:
        return Feature(self._feature, self._given)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_callback(state))


def records_options(init: Init) -> Init:
    """Make a constructor record the options that it was passed, which then win over defaults."""

    @functools.wraps(init)
    def recording(self: FeatureCallback, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        passed = inspect.signature(init).bind(self, *args, **kwargs).arguments
        self._given = {name: passed[name] for name in passed if name not in _KEPT_APART}

    return cast(Init, recording)


class TrialCallback(FeatureCallback):
    """Sends its request into each trial's own process, where the monitor sees results first."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with _faults.guard(_NOT_REACHED):
            logs_of(trial).start(trial, request := self._request())
            state = side_channel.state_at_checkpoint(trial)
            start = in_trial.Start(
                str(trial), socket.gethostname(), state, logs_of(trial).dump_folder
            )
            register = functools.partial(in_trial.register, start, request)
            # Waiting here would hold up every other trial.
            internals.call_in_trial(trial, register).future().add_done_callback(_check)
        with _faults.guard(ranking.UNPROTECTED):
            ranking.hide_placeholders(internals.running_controller())

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        with _faults.guard("A result is not normalized"):
            # If the trial was not reached, at least the later callbacks get the keys.
            result.update(logs_of(trial).receive(result))


def _check(registered: "Future[None]") -> None:
    with _faults.guard(_NOT_REACHED), suppress(RayActorError):  # Tune reports a dead actor.
        registered.result()


class ExtensionCallback(TrialCallback):
    """Answers Tune's calls for a `Diagnostic` or a `HealthCheck` in the list of callbacks."""

    def __init__(self, extension: Request) -> None:
        self._extension = extension

    def _request(self) -> Request:
        return self._extension

    def setup(self, *args: Any, **info: Any) -> None:
        """Raise before any trial starts if the extension could never work."""
        validate(self._extension)

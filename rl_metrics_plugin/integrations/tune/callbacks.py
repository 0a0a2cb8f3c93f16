"""The Tune callbacks that work inside the trial. Each only hands its options to the pipeline."""

import functools
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError
from ray.tune import Callback
from ray.tune.experiment import Trial

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import mapping_at, unflatten
from rl_metrics_plugin.core.monitor import RunMonitor
from rl_metrics_plugin.core.step_zero import StepZeroOptions
from rl_metrics_plugin.diagnostics.options import GradientOptions, RuleLimits
from rl_metrics_plugin.diagnostics.rules.rule import DEFAULT_RULES, Rule
from rl_metrics_plugin.health.runner import HealthOptions
from rl_metrics_plugin.metrics.sources.rllib.normalize import added_keys

from . import in_trial, internals, side_channel

_NOT_REACHED = (
    "The trial cannot be reached, so it has no step zero, and stop conditions and schedulers will"
    " not see the rl/ keys. Install this package on every node, or use the on_train_result hook"
)
_faults = Faults()  # One warning serves all trials: they fail for the same reason.


class TrialCallback(Callback):
    def _configure(self, pipeline: RunMonitor) -> None:
        """Set this callback's options. Runs in the trial's process."""

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with _faults.guard(_NOT_REACHED):
            saved = internals.checkpoint_result(trial)
            register = functools.partial(
                in_trial.register,
                name=str(trial),
                previous=None if saved is None else mapping_at(unflatten(saved), "rl"),
                configure=self._configure,
            )
            # Waiting here would hold up every other trial.
            internals.call_in_trial(trial, register).future().add_done_callback(_check)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        side_channel.receive(trial, result)
        if "rl" not in result:  # The trial was not reached. Later callbacks still get the keys.
            with _faults.guard("A result is not normalized"):
                result.update(added_keys(result, _faults))


def _check(registered: "Future[None]") -> None:
    with _faults.guard(_NOT_REACHED), suppress(RayActorError):  # Tune reports a dead actor.
        registered.result()


class NormalizeStats(TrialCallback):
    """Adds the result keys inside the trial, so that `stop` and schedulers see them."""


class StepZero(TrialCallback):
    """Plays the untrained policy, and a uniformly random one, before the first update.

    Each plays until `episodes` have ended, or for `max_steps` or `timeout_s` seconds if that
    comes first. `seed` seeds the environment and the actions; the run's own seed is untouched.
    """

    def __init__(
        self, episodes: int = 10, *, max_steps: int = 20_000, timeout_s: float = 30, seed: int = 0
    ) -> None:
        self._options = StepZeroOptions(episodes, max_steps, timeout_s, seed)

    def _configure(self, pipeline: RunMonitor) -> None:
        pipeline.step_zero = pipeline.step_zero or self._options


class GradientSnapshots(TrialCallback):
    """Gradient norms and clipping, over every update of an iteration.

    Each layer's figures and histograms come from the first update of every `layer_interval`-th
    iteration, the first included. `None` leaves them out.
    """

    def __init__(self, layer_interval: int | None = GradientOptions.layer_interval) -> None:
        self._options = GradientOptions(layer_interval)

    def _configure(self, pipeline: RunMonitor) -> None:
        pipeline.probing.options = pipeline.probing.options.with_gradients(self._options)


class DebugHooks(TrialCallback):
    """Runs `rules` in each learner, on each update, before the optimizers step.

    A rule warns, dumps or debugs at most once in `cooldown_s` seconds. A trial keeps at most
    `max_dumps` dumps and `max_dump_bytes`, and always its first. A debugger that is left alone
    for `debug_timeout_s` seconds lets training go on.
    """

    def __init__(
        self,
        rules: Iterable[Rule] = DEFAULT_RULES,
        *,
        cooldown_s: float = RuleLimits.cooldown_s,
        max_dumps: int = RuleLimits.max_dumps,
        max_dump_bytes: int = RuleLimits.max_dump_bytes,
        debug_timeout_s: float = RuleLimits.debug_timeout_s,
    ) -> None:
        if not isinstance(rules, Iterable) or isinstance(rules, str):
            raise TypeError(f"rules must be a list of Rule objects, not {rules!r}")
        self._rules = tuple(rules)
        names: set[str] = set()
        for rule in self._rules:
            if not isinstance(rule, Rule):
                raise TypeError(f"rules must be Rule(name, when, do) objects, not {rule!r}")
            if rule.name in names:
                raise ValueError(f"Two rules are named {rule.name!r}, and would share one count")
            names.add(rule.name)
        self._limits = RuleLimits(cooldown_s, max_dumps, max_dump_bytes, debug_timeout_s)

    def _configure(self, pipeline: RunMonitor) -> None:
        pipeline.probing.options = pipeline.probing.options.with_rules(self._rules, self._limits)


class HealthChecks(TrialCallback):
    """Diagnoses trends across iterations, and says once what it saw and what to try.

    Each keyword names a check and sets its threshold: `HealthChecks(kl_spike=1.0)`. The checks in
    `ignore` do not run.
    """

    def __init__(self, *, ignore: Iterable[str] = (), **thresholds: float) -> None:
        self._options = HealthOptions.checked(ignore, thresholds)

    def _configure(self, pipeline: RunMonitor) -> None:
        pipeline.health = (pipeline.health or self._options).merged(self._options)

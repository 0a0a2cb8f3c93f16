"""The callbacks that users list. Each one only says which options it was given."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Literal, TypeVar, cast

from ray.tune import Callback
from ray.tune.experiment import Trial
from ray.tune.logger import CSVLoggerCallback, TBXLoggerCallback

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.validation import (
    TEXT,
    check_arguments,
    one_of,
    spelling_hint,
    validated,
)
from rl_metrics_plugin.compat.pickles import callback_arguments
from rl_metrics_plugin.health.checks import built_in_checks
from rl_metrics_plugin.health.goal import STAGE, full_key
from rl_metrics_plugin.health.invariants import INVARIANTS
from rl_metrics_plugin.integrations.tune import internals
from rl_metrics_plugin.integrations.tune.driver import OptionsCallback
from rl_metrics_plugin.loggers.console import ConsoleOutput
from rl_metrics_plugin.loggers.csv import ProgressOutput
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardOutput
from rl_metrics_plugin.run.options import (
    AuditOptions,
    GoalOptions,
    GradientOptions,
    HealthOptions,
    Options,
    RollbackOptions,
    StepZeroOptions,
    TensorBoardOptions,
    WatchdogOptions,
)
from rl_metrics_plugin.updates.rules import DEFAULT_RULES, Rule, RuleLimits

Init = TypeVar("Init", bound=Callable[..., None])

_STEP_ZERO = StepZeroOptions()
_LIMITS = RuleLimits()
_ROLLBACK = RollbackOptions()

_WHILE_RUNNING = ("_writers", "_baselines", "_runs")  # The loggers' open files, by run.

_faults = Faults()


class _BuiltInCallback(OptionsCallback):
    """Builds its options from the arguments that the user passed, and pickles as those."""

    _arguments: Mapping[str, Any] = MappingProxyType({})

    def _options_for(self, given: dict[str, Any]) -> Options:
        return Options(watches_trainer=True)

    @functools.cached_property
    def requested_options(self) -> Options:  # type: ignore[override]
        return self._options_for(dict(self._arguments))

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_arguments", "requested_options", *_WHILE_RUNNING)
        of_subclass = {name: value for name, value in vars(self).items() if name not in ours}
        return {"arguments": dict(self._arguments), "attributes": of_subclass}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._arguments = callback_arguments(state)
        vars(self).update(state.get("attributes", {}))


def _records_arguments(init: Init) -> Init:
    """Make a constructor validate and keep the arguments that it was passed, and no defaults."""

    @functools.wraps(init)
    def recording(self: _BuiltInCallback, *args: Any, **kwargs: Any) -> None:
        signature = inspect.signature(init)
        names = list(signature.parameters)[1:]
        signature.bind(self, *args, **kwargs)  # This raises for an argument that it does not take.
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        self._arguments = {
            name: tuple(value) if isinstance(value, Iterator) else value
            for name, value in given.items()
        }
        self.requested_options = self._options_for(dict(self._arguments))

    return cast(Init, recording)


@public
class NormalizeStats(_BuiltInCallback):
    """Adds the `rl/` keys to each result inside the trial, so that `stop` and schedulers see them.

    Every other callback that works inside the trial does this too.

    Example:
        >>> from ray import tune
        >>> run = tune.RunConfig(stop={"rl/step": 100_000}, callbacks=[NormalizeStats()])
    """


@public
class StepZero(_BuiltInCallback):
    """Evaluates the untrained policy, and a uniformly random one, before the first update.

    Args:
        episodes: How many episodes each of the two policies plays.
        max_steps: Each policy stops after this many steps, even if it has fewer episodes.
        timeout_s: Each policy stops after this many seconds, even if it has fewer episodes.
        seed: Seeds the environment and the actions. The run's own seed is untouched.

    Example:
        >>> callbacks = [*default_callbacks(), StepZero(episodes=3)]
    """

    @_records_arguments
    def __init__(
        self,
        episodes: int = _STEP_ZERO.episodes,
        *,
        max_steps: int = _STEP_ZERO.max_steps,
        timeout_s: float = _STEP_ZERO.timeout_s,
        seed: int = _STEP_ZERO.seed,
    ) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        step_zero = validated(StepZeroOptions, "StepZero", given)
        return Options(watches_trainer=True, step_zero=step_zero)


@public
class GradientSnapshots(_BuiltInCallback):
    """Measures gradient norms and clipping on every update, and each layer now and then.

    Args:
        layer_interval: Each layer's metrics and histograms come from the first update of one
            iteration in this many, starting with the first. None leaves them out.

    Example:
        >>> callbacks = [*default_callbacks(), GradientSnapshots(layer_interval=1)]
    """

    @_records_arguments
    def __init__(self, layer_interval: int | None = 10) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        gradients = validated(GradientOptions, "GradientSnapshots", given)
        return Options(watches_trainer=True, gradients=gradients)


@public
class DebugHooks(_BuiltInCallback):
    """Runs rules in each learner, on each update, before the optimizers step.

    Args:
        rules: The rules. They join those of other `DebugHooks` in the list, and a rule with the
            name of a default one takes its place.
        cooldown_s: A rule warns, dumps or opens a debugger at most once in this many seconds.
        max_dumps: The most dumps that a trial keeps. The first of each rule is always kept.
        max_dump_bytes: The most bytes that a trial's dumps take. A first dump is cut to fit.
        debug_timeout_s: A debugger that is left alone for this many seconds lets training go on.

    Example:
        >>> stop = Rule("huge_loss", when=lambda update: update.loss > 1e6, do=("dump", "stop"))
        >>> callbacks = [*default_callbacks(), DebugHooks([stop], max_dumps=3)]
    """

    @_records_arguments
    def __init__(
        self,
        rules: Iterable[Rule] = DEFAULT_RULES,
        *,
        cooldown_s: float = _LIMITS.cooldown_s,
        max_dumps: int = _LIMITS.max_dumps,
        max_dump_bytes: int = _LIMITS.max_dump_bytes,
        debug_timeout_s: float = _LIMITS.debug_timeout_s,
    ) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        rules = given.pop("rules", DEFAULT_RULES)
        if not isinstance(rules, Iterable) or isinstance(rules, str):
            raise TypeError(f"rules must be a list of Rule objects, not {rules!r}")
        rules = tuple(rules)
        for index, rule in enumerate(rules):
            if not isinstance(rule, Rule):
                raise TypeError(f"rules must be Rule(name, when, do) objects, not {rule!r}")
            if any(earlier.name == rule.name for earlier in rules[:index]):
                raise ValueError(f"Two rules are named {rule.name!r}, and would share one count")
        limits = validated(RuleLimits, "DebugHooks", given)
        return Options(watches_trainer=True, rules=rules, limits=limits)


@public
class HealthChecks(_BuiltInCallback):
    """Runs the built-in health checks on each result. Each says once what it saw and what to try.

    Args:
        ignore: The names of the checks to leave out.
        stop_on: With `"error"`, a finding of that severity ends the run. With `"warning"`, both
            kinds do. A NaN has to last for three results, with no skip or rollback to heal it.
        **thresholds: Each keyword names a check, and sets its threshold.

    Example:
        >>> callbacks = [*default_callbacks(), HealthChecks(ignore=["frozen_layer"], kl_spike=1.0)]
    """

    @_records_arguments
    def __init__(
        self,
        *,
        ignore: Iterable[str] = (),
        stop_on: Literal["warning", "error"] | None = None,
        **thresholds: float,
    ) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        ignore = _names_to_ignore("HealthChecks", given)
        stop_on = given.pop("stop_on", None)
        severities = one_of("warning", "error", None)
        check_arguments("HealthChecks", {"stop_on": stop_on}, stop_on=severities)
        built_in_checks(ignore, given)  # It raises if a name or a threshold is not valid.
        thresholds = {name: float(value) for name, value in given.items()}
        health = HealthOptions(ignore=ignore, thresholds=thresholds, stop_on=stop_on)
        return Options(watches_trainer=True, health=health)


@public
class Audit(_BuiltInCallback):
    """Looks for bugs that raise no error, in the first batches and then rarely. It changes nothing.

    It checks invariants of the optimizer, the loss's graph, the policy, the batch and the targets.
    With `StepZero` it also plays the environment briefly, as `check_env` does.

    Args:
        ignore: The names of the checks to leave out.

    Example:
        >>> callbacks = [*default_callbacks(), Audit(ignore=["weight_not_in_optimizer"])]
    """

    @_records_arguments
    def __init__(self, *, ignore: Iterable[str] = ()) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        ignore = _names_to_ignore("Audit", given)
        for name in ignore:
            if name not in INVARIANTS:
                hint = spelling_hint(str(name), INVARIANTS) or " The manual lists them."
                raise ValueError(f"Audit: {name!r} is none of its checks.{hint}")
        return Options(watches_trainer=True, audit=AuditOptions(ignore=ignore))


def _names_to_ignore(owner: str, given: dict[str, Any]) -> tuple[str, ...]:
    ignore = given.pop("ignore", ())
    if not isinstance(ignore, Iterable) or isinstance(ignore, str):
        raise TypeError(f"{owner}: ignore must be a list of names, not {ignore!r}")
    return tuple(ignore)


@public
class JudgeBy(_BuiltInCallback):
    """Names the metric by which a run is judged, and the key that marks a curriculum's stages.

    Health checks, `Rollback`, the best checkpoint, the console, `report` and its page follow both.

    Args:
        metric: A key of the result for which higher is better, such as `"success_rate"`,
            `"evaluation/return_mean"`, `"policies/main/return_mean"` or a metric of your own. The
            default is the training return, and for an offline run that of its evaluations.
        stage: A key of the result, such as `"info/level"`. Whenever its value changes, a new stage
            begins, and is not compared with earlier ones.

    Example:
        >>> callbacks = [*default_callbacks(), JudgeBy("success_rate", stage="info/level")]
    """

    @_records_arguments
    def __init__(self, metric: str | None = None, *, stage: str = STAGE) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        keys = {name: key for name, key in given.items() if key is not None}
        check_arguments("JudgeBy", keys, **dict.fromkeys(keys, TEXT))
        try:
            goal = GoalOptions(**{name: full_key(key) for name, key in keys.items()})
        except ValueError as error:
            raise ValueError(f"JudgeBy: {error}") from None
        return Options(watches_trainer=True, goal=goal)


@public
class Rollback(_BuiltInCallback):
    """Puts back a healthy snapshot of the learner when its weights blow up or its return collapses.

    Unlike the default callbacks, this one changes the run. It works everywhere but on RLlib's old
    API stack.

    Args:
        max_rollbacks: A fault after this many rollbacks stops the trial.
        lr_factor: Multiplies the learning rate after a collapse, and after each repeated fault.
        snapshots: How many snapshots are kept in the trial's memory: the best, and the latest.

    Example:
        >>> callbacks = [*default_callbacks(), Rollback(max_rollbacks=5)]
    """

    @_records_arguments
    def __init__(
        self,
        max_rollbacks: int = _ROLLBACK.max_rollbacks,
        *,
        lr_factor: float = _ROLLBACK.lr_factor,
        snapshots: int = _ROLLBACK.snapshots,
    ) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        return Options(watches_trainer=True, rollback=validated(RollbackOptions, "Rollback", given))


@public
class StallWatchdog(_BuiltInCallback):
    """Notices that a run has stopped making progress, and says where its threads and actors wait.

    Progress is a result, a step of an environment or a forward pass. An evaluation, a compilation
    or a debugger is no stall. The watchdog ends nothing.

    Args:
        timeout_s: The seconds without progress that make a stall. By default that is five times
            the longest pause that the run has come back from, and at least a minute.

    Example:
        >>> callbacks = [*default_callbacks(), StallWatchdog(timeout_s=600)]
    """

    @_records_arguments
    def __init__(self, timeout_s: float | None = None) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        watchdog = validated(WatchdogOptions, "StallWatchdog", given)
        return Options(watches_trainer=True, watchdog=watchdog)


# Tune adds its own loggers to a list that has no instance of their classes.


@public
class TensorBoardLogger(_BuiltInCallback, TensorBoardOutput, TBXLoggerCallback):
    """Writes the `rl/` metrics against environment steps, with a dashboard and HParams.

    Args:
        stock_tags: If false, the `ray/tune/...` tags of RL results are left out.
        baseline_run: If true, the experiment gets one more run, `random_policy`, which draws the
            random policy's return as a line in the first chart.

    Example:
        >>> callbacks = [*default_callbacks(), TensorBoardLogger(stock_tags=False)]
    """

    @_records_arguments
    def __init__(self, *, stock_tags: bool = True, baseline_run: bool = False) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        tensorboard = validated(TensorBoardOptions, "TensorBoardLogger", given)
        return Options(tensorboard=tensorboard, loggers=(self,))


@public
class CSVLogger(_BuiltInCallback, ProgressOutput, CSVLoggerCallback):
    """Writes Tune's `progress.csv`. Unlike in Tune's, a key that appears late gets its column.

    Example:
        >>> callbacks = [NormalizeStats(), CSVLogger()]
    """

    @_records_arguments
    def __init__(self) -> None: ...

    def _options_for(self, given: dict[str, Any]) -> Options:
        return Options(loggers=(self,))


@public
class ConsoleLogger(_BuiltInCallback, ConsoleOutput):
    """Prints each trial's progress every few seconds, as `rl-metrics train` does.

    A line has the step, the return with the best so far and a random policy's, the speed, the time
    spent training, and how far the stop is. It suits a log file as well as a terminal. It turns
    off INFO messages inside the trials, where Ray would log each checkpoint.

    Example:
        >>> from ray import tune
        >>> run = tune.RunConfig(callbacks=[*default_callbacks(), ConsoleLogger()], verbose=0)
    """

    def _options_for(self, given: dict[str, Any]) -> Options:
        return Options(loggers=(self,))

    def log_trial_start(self, trial: Trial) -> None:
        super().log_trial_start(trial)
        with _faults.guard("Ray's notes on each checkpoint cannot be hidden"):
            internals.call_in_trial(trial, lambda _: logging.disable(logging.INFO))


@public
def default_callbacks(
    *,
    step_zero: bool = True,
    gradients: bool = True,
    health: bool = True,
    rules: Iterable[Rule] = DEFAULT_RULES,
    audit: bool | None = None,
    watchdog: bool = True,
) -> list[Callback]:
    """Return the recommended callbacks, for `tune.RunConfig(callbacks=...)` or for `attach`.

    To change an option, add your own instance of that callback anywhere in the list: an option that
    you give wins over a default. Put the loggers of other packages after these.

    Args:
        step_zero: Whether to include `StepZero`.
        gradients: Whether to include `GradientSnapshots`.
        health: Whether to include `HealthChecks`.
        rules: The rules of `DebugHooks`. With `()`, no rule runs.
        audit: Whether to include `Audit`. By default it goes with `health`.
        watchdog: Whether to include `StallWatchdog`.

    Example:
        >>> callbacks = [*default_callbacks(gradients=False), StepZero(episodes=3)]
    """
    hooks = DebugHooks(rules)
    return [
        NormalizeStats(),
        *_if("step_zero", step_zero, StepZero),
        *_if("gradients", gradients, GradientSnapshots),
        *([hooks] if hooks.requested_options.rules else []),
        *_if("health", health, HealthChecks),
        *_if("audit", health if audit is None else audit, Audit),
        *_if("watchdog", watchdog, StallWatchdog),
        TensorBoardLogger(),
        CSVLogger(),
    ]


def _if(name: str, wanted: bool, callback: type[Callback]) -> list[Callback]:
    if not isinstance(wanted, bool):
        raise TypeError(
            f"{name} must be True or False, not {wanted!r}. To set its options,"
            f" add your own {callback.__name__}(...) to the list."
        )
    return [callback()] if wanted else []

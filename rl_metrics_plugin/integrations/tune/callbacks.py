"""The Tune callbacks that work inside the trial."""

from collections.abc import Iterable

from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.common.validate import check_arguments, optional, whole
from rl_metrics_plugin.core.options import RollbackOptions, StepZeroOptions
from rl_metrics_plugin.core.requests import Feature
from rl_metrics_plugin.diagnostics.rules.rule import DEFAULT_RULES, Rule, RuleLimits
from rl_metrics_plugin.health.checks import built_in_checks

from .base import TrialCallback, records_options


@public
class NormalizeStats(TrialCallback):
    """Adds the `rl/` keys to each result inside the trial, so that `stop` and schedulers see them.

    Every other callback that works inside the trial does this too.

    Example:
        >>> from ray import tune
        >>> run = tune.RunConfig(stop={"rl/step": 100_000}, callbacks=[NormalizeStats()])
    """


@public
class StepZero(TrialCallback):
    """Evaluates the untrained policy, and a uniformly random one, before the first update.

    Args:
        episodes: How many episodes each of the two policies plays.
        max_steps: Each policy stops after this many steps, even if it has fewer episodes.
        timeout_s: Each policy stops after this many seconds, even if it has fewer episodes.
        seed: Seeds the environment and the actions. The run's own seed is untouched.

    Example:
        >>> callbacks = [*default_callbacks(), StepZero(episodes=3)]
    """

    _feature = "step_zero"

    @records_options
    def __init__(
        self,
        episodes: int = StepZeroOptions.episodes,
        *,
        max_steps: int = StepZeroOptions.max_steps,
        timeout_s: float = StepZeroOptions.timeout_s,
        seed: int = StepZeroOptions.seed,
    ) -> None:
        StepZeroOptions(episodes, max_steps, timeout_s, seed)  # It raises if one is not valid.


@public
class GradientSnapshots(TrialCallback):
    """Measures gradient norms and clipping on every update, and each layer now and then.

    Args:
        layer_interval: Each layer's metrics and histograms come from the first update of one
            iteration in this many, starting with the first. None leaves them out.

    Example:
        >>> callbacks = [*default_callbacks(), GradientSnapshots(layer_interval=1)]
    """

    _feature = "gradients"

    @records_options
    def __init__(self, layer_interval: int | None = 10) -> None:
        check_arguments("GradientSnapshots", locals(), layer_interval=optional(whole(1)))


@public
class DebugHooks(TrialCallback):
    """Runs rules in each learner, on each update, before the optimizers step.

    Args:
        rules: The rules. They join those of other `DebugHooks` in the list, and a rule with the
            name of a default one takes its place.
        cooldown_s: A rule warns, dumps or opens a debugger at most once in this many seconds.
        max_dumps: The most dumps that a trial keeps. The first of each rule is always kept.
        max_dump_bytes: The most bytes that a trial's dumps take, with the same exception.
        debug_timeout_s: A debugger that is left alone for this many seconds lets training go on.

    Example:
        >>> stop = Rule("huge_loss", when=lambda update: update.loss > 1e6, do=("dump", "stop"))
        >>> callbacks = [*default_callbacks(), DebugHooks([stop], max_dumps=3)]
    """

    @records_options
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
        for index, rule in enumerate(self._rules):
            if not isinstance(rule, Rule):
                raise TypeError(f"rules must be Rule(name, when, do) objects, not {rule!r}")
            if any(earlier.name == rule.name for earlier in self._rules[:index]):
                raise ValueError(f"Two rules are named {rule.name!r}, and would share one count")
        RuleLimits(cooldown_s, max_dumps, max_dump_bytes, debug_timeout_s)  # It validates them.

    def _request(self) -> Feature:
        return Feature("rules", self._given, rules=self._rules)


@public
class HealthChecks(TrialCallback):
    """Runs the built-in health checks on each result. Each says once what it saw and what to try.

    Args:
        ignore: The names of the checks to leave out.
        **thresholds: Each keyword names a check, and sets its threshold.

    Example:
        >>> callbacks = [*default_callbacks(), HealthChecks(ignore=["frozen_layer"], kl_spike=1.0)]
    """

    def __init__(self, *, ignore: Iterable[str] = (), **thresholds: float) -> None:
        if not isinstance(ignore, Iterable) or isinstance(ignore, str):
            raise TypeError(f"HealthChecks: ignore must be a list of names, not {ignore!r}")
        self._ignored, self._given = tuple(ignore), thresholds
        built_in_checks(self._ignored, thresholds)  # It raises if one is not valid.

    def _request(self) -> Feature:
        return Feature("health", self._given, ignored_checks=self._ignored)


@public
class Rollback(TrialCallback):
    """Puts back a healthy snapshot of the learner when its weights blow up or its return collapses.

    Unlike the default callbacks, this one changes the run. It works on the bundled trainer and on
    RLlib's new API stack.

    Args:
        max_rollbacks: A fault after this many rollbacks stops the trial.
        lr_factor: Multiplies the learning rate after a collapse, and after each repeated fault.
        snapshots: How many snapshots are kept in the trial's memory: the best, and the latest.

    Example:
        >>> callbacks = [*default_callbacks(), Rollback(max_rollbacks=5)]
    """

    _feature = "rollback"

    @records_options
    def __init__(
        self,
        max_rollbacks: int = RollbackOptions.max_rollbacks,
        *,
        lr_factor: float = RollbackOptions.lr_factor,
        snapshots: int = RollbackOptions.snapshots,
    ) -> None:
        RollbackOptions(max_rollbacks, lr_factor, snapshots)  # It raises if one is not valid.

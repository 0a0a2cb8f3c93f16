"""What is switched on for one run. Each callback gives a part of it, and `merged` joins the parts.

There is one rule: an option that the user gave wins over a default, wherever it stands in the list.
Of two that the user gave, the later wins.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, InstanceOf

from rl_metrics_plugin.common.codec import as_plain
from rl_metrics_plugin.common.extension import Extension
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.validation import Count, Flag, Validated, seconds, whole, within
from rl_metrics_plugin.health.check import HealthCheck, declared_counts, validate_check
from rl_metrics_plugin.health.checks import checks_that_run
from rl_metrics_plugin.health.goal import STAGE, Goal
from rl_metrics_plugin.loggers.base import Logger, validate_logger
from rl_metrics_plugin.loggers.csv import ProgressOutput
from rl_metrics_plugin.loggers.tensorboard.writer import TensorBoardOutput
from rl_metrics_plugin.metrics.schema import Declared, Group
from rl_metrics_plugin.updates.batches import BatchStatsCollector
from rl_metrics_plugin.updates.diagnostic import Diagnostic, clash, validate_diagnostic
from rl_metrics_plugin.updates.gradients import GradientStatsCollector
from rl_metrics_plugin.updates.rules import DEFAULT_RULES, Rule, RuleLimits

E = TypeVar("E", Diagnostic, HealthCheck)

_SECTIONS = (
    "step_zero",
    "gradients",
    "health",
    "audit",
    "goal",
    "limits",
    "rollback",
    "watchdog",
    "tensorboard",
)


class StepZeroOptions(Validated):
    """The options of `StepZero`, which documents them."""

    episodes: Count = 10
    max_steps: Count = 20_000
    timeout_s: Annotated[float, seconds()] = 30
    seed: Annotated[int, whole(0, 2**31)] = 0


class GradientOptions(Validated):
    """The options of `GradientSnapshots`."""

    layer_interval: Count | None = 10


class HealthOptions(Validated):
    """The options of `HealthChecks`. `built_in_checks` validates the names in them."""

    ignore: tuple[str, ...] = ()
    thresholds: dict[str, float] = Field(default_factory=dict)
    stop_on: Literal["warning", "error"] | None = None


class AuditOptions(Validated):
    """The options of `Audit`."""

    ignore: tuple[str, ...] = ()


class GoalOptions(Validated):
    """The options of `JudgeBy`, with their keys in full."""

    metric: str | None = None
    stage: str = STAGE


class RollbackOptions(Validated):
    """The options of `Rollback`."""

    max_rollbacks: Count = 3
    lr_factor: Annotated[float, within(1e-3, 1)] = 0.3
    snapshots: Annotated[int, whole(2)] = 3


class WatchdogOptions(Validated):
    """The options of `StallWatchdog`."""

    timeout_s: Annotated[float, seconds()] | None = None


class TensorBoardOptions(Validated):
    """The options of `TensorBoardLogger`."""

    stock_tags: Flag = True
    baseline_run: Flag = False


class Options(Validated):
    """A section that is None is switched off. With the defaults, results are only normalized."""

    step_zero: StepZeroOptions | None = None
    gradients: GradientOptions | None = None
    health: HealthOptions | None = None
    audit: AuditOptions | None = None
    goal: GoalOptions | None = None
    limits: RuleLimits = RuleLimits()
    rollback: RollbackOptions | None = None
    watchdog: WatchdogOptions | None = None
    tensorboard: TensorBoardOptions = TensorBoardOptions()
    watches_trainer: bool = False  # False if only loggers are listed.
    rules: tuple[InstanceOf[Rule], ...] = ()
    own_diagnostics: tuple[Diagnostic, ...] = ()
    own_checks: tuple[HealthCheck, ...] = ()
    loggers: tuple[Logger, ...] = ()

    @functools.cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The built-in diagnostics that are on, and then the user's own."""
        built_in: list[Diagnostic] = []
        if self.gradients:
            built_in.append(GradientStatsCollector(self.gradients.layer_interval))
        if self.gradients and self.health:
            built_in.append(BatchStatsCollector())
        return (*built_in, *self.own_diagnostics)

    @functools.cached_property
    def checks(self) -> tuple[HealthCheck, ...]:
        """The built-in checks that are on, and the user's own, which may take their places."""
        built_in = (
            checks_that_run(self.health.ignore, self.health.thresholds) if self.health else ()
        )
        return tuple({check.name: check for check in (*built_in, *self.own_checks)}.values())

    @functools.cached_property
    def declared(self) -> Declared:
        """The rows that these diagnostics and checks add to the table of metrics."""
        own = [each for each in self.diagnostics if each.result_section == "diagnostics"]
        metrics = tuple(metric for diagnostic in own for metric in diagnostic.metrics)
        return Group("diagnostics/<policy>", metrics), declared_counts(self.checks)

    @property
    def judged_by(self) -> Goal:
        return Goal(self.goal.metric, self.goal.stage) if self.goal else Goal()

    @property
    def audit_ignores(self) -> tuple[str, ...] | None:
        """The audit's checks that either callback leaves out, or None if there is no audit."""
        if self.audit is None:
            return None
        return (*self.audit.ignore, *(self.health.ignore if self.health else ()))

    def plain(self) -> dict[str, Any]:
        """Describe the options as plain data, for loggers and for `events.jsonl`."""
        return {
            **self.model_dump(mode="json", include=set(_SECTIONS)),
            "rules": {rule.name: as_plain(rule.do) for rule in self.rules},
            "diagnostics": [type(each).__name__ for each in self.own_diagnostics],
            "checks": [check.name for check in self.own_checks],
            "loggers": [type(logger).__name__ for logger in self.loggers],
        }


def default_options() -> Options:
    """Return what `default_callbacks()` asks for. Building those callbacks would import Ray."""
    return Options(
        step_zero=StepZeroOptions(),
        gradients=GradientOptions(),
        health=HealthOptions(),
        audit=AuditOptions(),
        watchdog=WatchdogOptions(),
        watches_trainer=True,
        rules=DEFAULT_RULES,
        loggers=(TensorBoardOutput(), ProgressOutput()),
    )


def options_of(callback: object) -> Options:
    """Return what one callback asks for. Raise if it is none of ours, or could never work."""
    options = getattr(callback, "requested_options", None)
    if isinstance(options, Options):
        return options
    if isinstance(callback, Logger):
        validate_logger(callback)
    elif isinstance(callback, Diagnostic):
        validate_diagnostic(callback)
        _check_copying(callback)
    elif isinstance(callback, HealthCheck):
        validate_check(callback)
        _check_copying(callback)
    else:
        raise TypeError(
            f"attach takes instances of this package's callbacks, not {callback!r}. They are those"
            " of default_callbacks(), diagnostics, health checks and loggers."
        )
    return listed_options(callback)


def listed_options(listed: Any) -> Options:
    """Return the options that hold nothing but a user's logger, diagnostic or health check."""
    if isinstance(listed, Logger):
        return Options(loggers=(listed,))
    if isinstance(listed, Diagnostic):
        return Options(watches_trainer=True, own_diagnostics=(listed,))
    return Options(watches_trainer=True, own_checks=(listed,))


def _check_copying(extension: Extension) -> None:
    try:
        copy.deepcopy(extension)
    except Exception as error:
        hint = "Create that attribute in a hook, under a name that starts with an underscore"
        message = f"Each run needs its own copy of {type(extension).__name__} ({error}). {hint}"
        raise TypeError(message) from error


def merged(parts: Sequence[Options], faults: Faults | None = None) -> Options:
    """Join the parts. `faults` hears of an extension that is left out because of its names."""
    sections: dict[str, Any] = {}
    for name in _SECTIONS:
        given = [getattr(part, name) for part in parts if getattr(part, name) is not None]
        if given:
            sections[name] = functools.reduce(_merged_sections, given)

    rules: dict[str, Rule] = {}
    for rule in (rule for part in parts for rule in part.rules):
        if not (rule.is_default and rule.name in rules):
            rules[rule.name] = rule
    diagnostics = [each for part in parts for each in part.own_diagnostics]
    checks = [each for part in parts for each in part.own_checks]
    loggers = {each.output or id(each): each for part in parts for each in part.loggers}
    return Options(
        **sections,
        watches_trainer=any(part.watches_trainer for part in parts),
        rules=tuple(rules.values()),
        own_diagnostics=_distinct(diagnostics, _shared_metric_names, faults),
        own_checks=_distinct(checks, _shared_check_names, faults),
        loggers=tuple(loggers.values()),
    )


def _merged_sections(earlier: BaseModel, later: BaseModel) -> BaseModel:
    if isinstance(earlier, HealthOptions) and isinstance(later, HealthOptions):
        ignore = tuple(dict.fromkeys(earlier.ignore + later.ignore))
        thresholds = earlier.thresholds | later.thresholds
        stop_on = later.stop_on or earlier.stop_on
        return HealthOptions(ignore=ignore, thresholds=thresholds, stop_on=stop_on)
    if isinstance(earlier, AuditOptions) and isinstance(later, AuditOptions):
        return AuditOptions(ignore=tuple(dict.fromkeys(earlier.ignore + later.ignore)))
    return earlier.model_copy(update=later.model_dump(exclude_unset=True))


def _shared_metric_names(old: Diagnostic, new: Diagnostic) -> list[str]:
    return [a.name for a in old.metrics for b in new.metrics if clash(a, b)]


def _shared_check_names(old: HealthCheck, new: HealthCheck) -> list[str]:
    return [old.name] if old.name == new.name else []


def _distinct(
    extensions: list[E], shared: Callable[[E, E], list[str]], faults: Faults | None
) -> tuple[E, ...]:
    """Two quantities never share a name, so an extension replaces earlier ones with its names."""
    kept: list[E] = []
    for new in extensions:
        for old in [old for old in kept if shared(old, new)]:
            kept = [other for other in kept if other is not old]
            old_name = type(old).__name__
            new_name = type(new).__name__
            if faults and (old_name, repr(vars(old))) != (new_name, repr(vars(new))):
                faults.report(
                    f"{old_name} is left out: a later {new_name} also has {shared(old, new)[0]!r}."
                )
        kept.append(new)
    return tuple(kept)

"""What the callbacks ask of a probe."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

from rl_metrics_plugin.common.validate import check_seconds, check_whole

from .rules.rule import DEFAULT_RULES, Rule


@dataclass(frozen=True)
class GradientOptions:
    layer_interval: int | None = 10

    def __post_init__(self) -> None:
        if self.layer_interval is not None:
            check_whole("GradientSnapshots", "layer_interval", self.layer_interval, 1)


@dataclass(frozen=True)
class RuleLimits:
    cooldown_s: float = 60
    max_dumps: int = 10
    max_dump_bytes: int = 2**30
    debug_timeout_s: float = 300

    def __post_init__(self) -> None:
        check_seconds("DebugHooks", "cooldown_s", self.cooldown_s, allow_zero=True)
        check_whole("DebugHooks", "max_dumps", self.max_dumps, 1)
        check_whole("DebugHooks", "max_dump_bytes", self.max_dump_bytes, 0)
        check_seconds("DebugHooks", "debug_timeout_s", self.debug_timeout_s)


@dataclass(frozen=True)
class Options:
    """The `with_` methods let what a user has set win over a default, in any order."""

    gradients: GradientOptions | None = None
    rules: tuple[Rule, ...] = ()
    limits: RuleLimits = dataclasses.field(default_factory=RuleLimits)

    def with_gradients(self, asked: GradientOptions) -> "Options":
        return dataclasses.replace(self, gradients=_overlaid(self.gradients or asked, asked))

    def with_rules(self, asked: tuple[Rule, ...], limits: RuleLimits) -> "Options":
        rules = {rule.name: rule for rule in self.rules}
        for rule in asked:
            if rule.name not in rules or rule not in DEFAULT_RULES:
                rules[rule.name] = rule
        return Options(self.gradients, tuple(rules.values()), _overlaid(self.limits, limits))

    def may(self, *actions: str) -> bool:
        return any(action in rule.do for rule in self.rules for action in actions)


_Settings = TypeVar("_Settings", GradientOptions, RuleLimits)


def _overlaid(settings: _Settings, asked: _Settings) -> _Settings:
    default = type(asked)()
    changed = {key: value for key, value in vars(asked).items() if value != getattr(default, key)}
    return dataclasses.replace(settings, **changed)

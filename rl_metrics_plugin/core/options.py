"""What is switched on for one run."""

import functools
from dataclasses import dataclass, field

from rl_metrics_plugin.common.validate import check_arguments, seconds, whole, within
from rl_metrics_plugin.diagnostics.base import Diagnostic
from rl_metrics_plugin.diagnostics.rules.rule import Rule, RuleLimits
from rl_metrics_plugin.health.base import HealthCheck, meaning_of
from rl_metrics_plugin.metrics.schema import Declared, Group, Metric


@dataclass(frozen=True)
class StepZeroOptions:
    """The options of `StepZero`, which documents them."""

    episodes: int = 10
    max_steps: int = 20_000
    timeout_s: float = 30
    seed: int = 0

    def __post_init__(self) -> None:
        counts = {"episodes": whole(1), "max_steps": whole(1), "seed": whole(0, 2**31)}
        check_arguments("StepZero", vars(self), timeout_s=seconds(), **counts)


@dataclass(frozen=True)
class RollbackOptions:
    """The options of `Rollback`, which documents them."""

    max_rollbacks: int = 3
    lr_factor: float = 0.3
    snapshots: int = 3

    def __post_init__(self) -> None:
        counts = {"max_rollbacks": whole(1), "snapshots": whole(2)}
        check_arguments("Rollback", vars(self), lr_factor=within(1e-3, 1), **counts)


@dataclass(frozen=True)
class Options:
    """With the defaults, a monitor only normalizes results."""

    step_zero: StepZeroOptions | None = None
    diagnostics: tuple[Diagnostic, ...] = ()
    rules: tuple[Rule, ...] = ()
    limits: RuleLimits = field(default_factory=RuleLimits)
    checks: tuple[HealthCheck, ...] = ()
    stock_tags: bool = True
    rollback: RollbackOptions | None = None

    @functools.cached_property
    def declared(self) -> Declared:
        """The rows that these diagnostics and checks add to the table of metrics."""
        metrics = [m for d in self.diagnostics if d._section == "diagnostics" for m in d.metrics]
        counts = [Metric(check.name, _describe(check)) for check in self.checks]
        return Group("diagnostics/<policy>", tuple(metrics)), Group("health/checks", tuple(counts))


def _describe(check: HealthCheck) -> str:
    threshold = getattr(check, "threshold", None)
    text = f"{meaning_of(check)}. This counts the results in which that has held {check.patience}"
    text += " or more times in a row"
    return text if threshold is None else f"{text}. Threshold: {threshold}"

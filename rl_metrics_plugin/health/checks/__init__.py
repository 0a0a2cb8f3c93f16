"""The built-in health checks. `docs/health.md` lists them, with the reason for each threshold."""

from collections.abc import Collection, Mapping
from typing import Any

from rl_metrics_plugin.common.validate import check_arguments, within

from ..base import HealthCheck
from . import data_flow, returns, updates
from .base import ThresholdCheck

BUILT_IN: tuple[type[HealthCheck], ...] = (
    returns.NanOrInf,
    returns.EntropyCollapsed,
    updates.KlSpike,
    returns.CriticNotLearning,
    updates.AlwaysClipped,
    updates.VanishingGradients,
    updates.FrozenLayer,
    data_flow.PolicyLagHigh,
    data_flow.PolicyLagGrowing,
    data_flow.LearnerStarved,
    data_flow.LearnerSilent,
    returns.ReturnFell,
    returns.NoBetterThanRandom,
    updates.TowersDisagree,
    updates.SkipNanGradients,
    updates.OneTowerClipped,
)


def built_in_checks(
    ignore: Collection[str], thresholds: Mapping[str, Any], owner: str = "HealthChecks"
) -> tuple[HealthCheck, ...]:
    """Validate both options, and build every check. An error names `owner` as its place."""
    checks = {kind.name: kind() for kind in BUILT_IN}
    for name in [*ignore, *thresholds]:
        if not isinstance(name, str) or name not in checks:
            raise ValueError(f"{owner}: {name!r} is not one of {', '.join(checks)}")
    for name, value in thresholds.items():
        if not isinstance(check := checks[name], ThresholdCheck) or name in ignore:
            raise ValueError(f"{owner}: a threshold for {name} would have no effect")
        check_arguments(owner, thresholds, **{name: within(*check.span)})
        check.threshold = float(value)
    return tuple(checks.values())

"""The built-in health checks. `docs/health.md` lists them, with the reason for each threshold."""

from collections.abc import Collection, Mapping
from typing import Any

from rl_metrics_plugin.common.validate import check_arguments, within

from ..base import HealthCheck
from . import data_flow, environment, returns, settings, updates
from .base import ThresholdCheck

# Of several that first fire on one result, the earliest here is taken for the cause of the others.
BUILT_IN: tuple[type[HealthCheck], ...] = (
    settings.LearningRateTooHigh,
    returns.NanOrInf,
    data_flow.LearnerSilent,
    environment.EpisodesNeverEnd,
    environment.NoReward,
    environment.ObservationsConstant,
    environment.ObservationsStale,
    environment.ObservationsBadlyScaled,
    settings.LearningRateTooLow,
    settings.HorizonTooShort,
    settings.EntropyBonusTooHigh,
    settings.ValueLossClipped,
    data_flow.PolicyLagHigh,
    data_flow.PolicyLagGrowing,
    updates.TowersDisagree,
    updates.KlSpike,
    returns.PolicyIgnoresObservations,
    returns.EntropyCollapsed,
    updates.VanishingGradients,
    updates.FrozenLayer,
    returns.ReturnFell,
    returns.PolicyStillUniform,
    returns.CriticNotLearning,
    returns.NoBetterThanRandom,
    updates.AlwaysClipped,
    data_flow.LearnerStarved,
    settings.SkipNanGradients,
    settings.OneTowerClipped,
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

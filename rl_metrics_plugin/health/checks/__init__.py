"""The built-in health checks. The manual lists them, with the reason for each threshold."""

from collections.abc import Collection, Mapping
from typing import Any

from rl_metrics_plugin.common.validation import check_arguments, spelling_hint, within
from rl_metrics_plugin.health.check import HealthCheck
from rl_metrics_plugin.health.checks.advice import ThresholdCheck
from rl_metrics_plugin.health.checks.environment import (
    EpisodesNeverEnd,
    NoReward,
    ObservationsBadlyScaled,
    ObservationsConstant,
    ObservationsStale,
)
from rl_metrics_plugin.health.checks.returns import (
    CriticNotLearning,
    EntropyCollapsed,
    EvaluationFarBelow,
    NoBetterThanRandom,
    PolicyIgnoresObservations,
    PolicyStillUniform,
    ReturnFell,
    SuccessFalls,
    WorseThanRandom,
)
from rl_metrics_plugin.health.checks.settings import (
    EntropyBonusTooHigh,
    HorizonTooShort,
    LearningRateTooHigh,
    LearningRateTooLow,
    OneTowerClipped,
    SkipNanGradients,
    ValueLossClipped,
)
from rl_metrics_plugin.health.checks.updates import (
    AlwaysClipped,
    FrozenLayer,
    KlSpike,
    LearnerSilent,
    LearnerStarved,
    PolicyLagGrowing,
    PolicyLagHigh,
    ReplicasDiffer,
    TowersDisagree,
    VanishingGradients,
)
from rl_metrics_plugin.health.checks.values import NanOrInf, NormalizerPoisoned, ValueBeyondReturns
from rl_metrics_plugin.health.invariants import INVARIANTS

# Of several that first fire on one result, the earliest here is taken for the cause of the others.
BUILT_IN: tuple[type[HealthCheck], ...] = (
    LearningRateTooHigh,
    NanOrInf,
    LearnerSilent,
    NormalizerPoisoned,
    ValueBeyondReturns,
    EpisodesNeverEnd,
    NoReward,
    ObservationsConstant,
    ObservationsStale,
    ObservationsBadlyScaled,
    LearningRateTooLow,
    HorizonTooShort,
    EntropyBonusTooHigh,
    ValueLossClipped,
    PolicyLagHigh,
    PolicyLagGrowing,
    ReplicasDiffer,
    TowersDisagree,
    KlSpike,
    WorseThanRandom,
    PolicyIgnoresObservations,
    EntropyCollapsed,
    VanishingGradients,
    FrozenLayer,
    ReturnFell,
    PolicyStillUniform,
    CriticNotLearning,
    NoBetterThanRandom,
    SuccessFalls,
    EvaluationFarBelow,
    AlwaysClipped,
    LearnerStarved,
    SkipNanGradients,
    OneTowerClipped,
)


def built_in_checks(
    ignore: Collection[str], thresholds: Mapping[str, Any], owner: str = "HealthChecks"
) -> tuple[HealthCheck, ...]:
    """Validate both options, and build every check. An error names `owner` as its place."""
    checks = {kind.name: kind() for kind in BUILT_IN}
    unknown = [name for name in ignore if str(name) not in checks and str(name) not in INVARIANTS]
    unknown += [name for name in thresholds if str(name) not in checks]
    if unknown:
        listed = ", ".join(checks)
        problems = [
            f"{owner}: {name!r} is not one of {listed}.{spelling_hint(str(name), checks)}"
            for name in unknown
        ]
        raise ValueError("\n".join(problems))
    for name, value in thresholds.items():
        check = checks[name]
        if not isinstance(check, ThresholdCheck) or name in ignore:
            raise ValueError(f"{owner}: a threshold for {name} would have no effect")
        check_arguments(owner, thresholds, **{name: within(*check.span)})
        check.threshold = float(value)
    return tuple(checks.values())


def checks_that_run(
    ignore: Collection[str], thresholds: Mapping[str, Any]
) -> tuple[HealthCheck, ...]:
    """Return the built-in checks that are not ignored, with these thresholds."""
    return tuple(each for each in built_in_checks((), thresholds) if each.name not in ignore)

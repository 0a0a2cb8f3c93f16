"""Turns what the callbacks of a run ask for into its options.

There is one rule: an option that the user gave wins over a default, wherever it stands in the list.
Of two that the user gave, the later wins.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.diagnostics.base import Diagnostic, clash, validate_diagnostic
from rl_metrics_plugin.diagnostics.gradients.collector import GradientStatsCollector
from rl_metrics_plugin.diagnostics.rules.rule import DEFAULT_RULES, Rule, RuleLimits
from rl_metrics_plugin.health.base import HealthCheck, validate_check
from rl_metrics_plugin.health.checks import built_in_checks

from .options import Options, StepZeroOptions


class Feature(NamedTuple):
    """What one of our callbacks asks for. `given` holds only the arguments that the user passed."""

    name: str
    given: Mapping[str, Any]
    rules: Sequence[Rule] = ()
    ignored_checks: Collection[str] = ()


Request = Feature | Diagnostic | HealthCheck


def validate(request: Request) -> None:
    """Raise if a user's diagnostic or health check is not complete."""
    if isinstance(request, Diagnostic):
        validate_diagnostic(request)
    elif isinstance(request, HealthCheck):
        validate_check(request)


def resolve(requests: Sequence[Request], faults: Faults | None = None) -> Options:
    """Merge the requests. `faults` hears of a diagnostic that is left out because of its names."""
    features = [request for request in requests if isinstance(request, Feature)]
    given: dict[str, dict[str, Any]] = {}
    for feature in features:
        given.setdefault(feature.name, {}).update(feature.given)

    rules: dict[str, Rule] = {}
    for rule in (rule for feature in features for rule in feature.rules):
        # A default rule that has been pickled is no longer equal to itself, but it prints the same.
        if rule.name not in rules or repr(rule) not in map(repr, DEFAULT_RULES):
            rules[rule.name] = rule

    ignored = {name for feature in features for name in feature.ignored_checks}
    built_in = built_in_checks((), given["health"]) if "health" in given else ()
    checks = {check.name: check for check in built_in if check.name not in ignored}
    checks |= {check.name: check for check in requests if isinstance(check, HealthCheck)}

    gradients = [GradientStatsCollector(**given["gradients"])] if "gradients" in given else []
    return Options(
        step_zero=StepZeroOptions(**given["step_zero"]) if "step_zero" in given else None,
        diagnostics=(*gradients, *_distinct_diagnostics(requests, faults)),
        rules=tuple(rules.values()),
        limits=RuleLimits(**given.get("rules", {})),
        checks=tuple(checks.values()),
        **given.get("tensorboard", {}),
    )


def _distinct_diagnostics(requests: Sequence[Request], faults: Faults | None) -> list[Diagnostic]:
    """Two quantities never share a name, so a diagnostic replaces earlier ones with its names."""
    kept: list[Diagnostic] = []
    for new in (request for request in requests if isinstance(request, Diagnostic)):
        for old in list(kept):
            if names := [a.name for a in old.metrics for b in new.metrics if clash(a, b)]:
                kept = [each for each in kept if each is not old]
                if faults and type(old) is not type(new):
                    old_name, new_name = type(old).__name__, type(new).__name__
                    faults.report(f"{old_name} is left out: {new_name} also has {names[0]!r}.")
        kept.append(new)
    return kept

"""Turns what the callbacks of a run ask for into its options.

There is one rule: an option that the user gave wins over a default, wherever it stands in the list.
Of two that the user gave, the later wins.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.diagnostics.base import Diagnostic, clash, validate_diagnostic
from rl_metrics_plugin.diagnostics.rules.rule import DEFAULT_RULES, Rule, RuleLimits
from rl_metrics_plugin.health.base import HealthCheck, validate_check
from rl_metrics_plugin.health.checks import built_in_checks

from .options import Options, RollbackOptions, StepZeroOptions


class Feature(NamedTuple):
    """What one of our callbacks asks for. `given` holds only the arguments that the user passed."""

    name: str
    given: Mapping[str, Any]
    rules: Sequence[Rule] = ()
    ignored_checks: Collection[str] = ()


Request = Feature | Diagnostic | HealthCheck
E = TypeVar("E", Diagnostic, HealthCheck)

# What `default_callbacks()` asks for. `attach` uses these, since the callbacks would import Ray.
DEFAULT_REQUESTS = (
    *(Feature(name, {}) for name in ("step_zero", "gradients", "health")),
    Feature("rules", {}, rules=DEFAULT_RULES),
)


def validate(request: Request) -> None:
    """Raise if a user's diagnostic or health check is not complete."""
    if isinstance(request, Diagnostic):
        validate_diagnostic(request)
    elif isinstance(request, HealthCheck):
        validate_check(request)
    else:
        return
    try:
        copy.deepcopy(request)
    except Exception as error:
        hint = "Create that attribute in a hook, under a name that starts with an underscore"
        message = f"Each run needs its own copy of {type(request).__name__} ({error}). {hint}"
        raise TypeError(message) from error


def resolve(requests: Sequence[Request], faults: Faults | None = None) -> Options:
    """Merge the requests. `faults` hears of an extension that is left out because of its names."""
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
    own = _distinct(
        [r for r in requests if isinstance(r, HealthCheck)], _shared_check_names, faults
    )
    checks |= {check.name: check for check in own}
    diagnostics = [request for request in requests if isinstance(request, Diagnostic)]

    return Options(
        step_zero=StepZeroOptions(**given["step_zero"]) if "step_zero" in given else None,
        diagnostics=(
            *_built_in_diagnostics(given),
            *_distinct(diagnostics, _shared_metric_names, faults),
        ),
        rules=tuple(rules.values()),
        limits=RuleLimits(**given.get("rules", {})),
        checks=tuple(checks.values()),
        rollback=RollbackOptions(**given["rollback"]) if "rollback" in given else None,
        **given.get("tensorboard", {}),
    )


def _built_in_diagnostics(given: Mapping[str, Mapping[str, Any]]) -> Iterator[Diagnostic]:
    """Only these need PyTorch, which `report` starts without."""
    if "gradients" in given:
        from rl_metrics_plugin.diagnostics.gradients.collector import GradientStatsCollector

        yield GradientStatsCollector(**given["gradients"])
    if "gradients" in given and "health" in given:
        from rl_metrics_plugin.diagnostics.batches import BatchStatsCollector

        yield BatchStatsCollector()


def _shared_metric_names(old: Diagnostic, new: Diagnostic) -> list[str]:
    return [a.name for a in old.metrics for b in new.metrics if clash(a, b)]


def _shared_check_names(old: HealthCheck, new: HealthCheck) -> list[str]:
    return [old.name] if old.name == new.name else []


def _distinct(
    extensions: list[E], shared: Callable[[E, E], list[str]], faults: Faults | None
) -> list[E]:
    """Two quantities never share a name, so an extension replaces earlier ones with its names."""
    kept: list[E] = []
    for new in extensions:
        for old in [old for old in kept if shared(old, new)]:
            kept = [other for other in kept if other is not old]
            old_name, new_name = type(old).__name__, type(new).__name__
            if faults and (old_name, repr(vars(old))) != (new_name, repr(vars(new))):
                faults.report(
                    f"{old_name} is left out: a later {new_name} also has {shared(old, new)[0]!r}."
                )
        kept.append(new)
    return kept

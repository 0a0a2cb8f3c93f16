"""The base class of health checks, what a check reads, and what it finds."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from rl_metrics_plugin.common.extension import Extension, public
from rl_metrics_plugin.common.nested import KeyPath, is_nan, mapping_at
from rl_metrics_plugin.common.validation import FLAG, TEXT, check_arguments, one_of, whole
from rl_metrics_plugin.health.history import CannotEvaluateError, RunHistory
from rl_metrics_plugin.metrics.episodes import is_placeholder
from rl_metrics_plugin.metrics.record import SEVERITIES, Severity
from rl_metrics_plugin.metrics.schema import Group, Metric

Role = Literal["cause", "link", "symptom", "alone"]

_EXPECTED_OF_A_CHECK = {
    "name": TEXT,
    "advice": TEXT,
    "patience": whole(1),
    "per_policy": FLAG,
    "severity": one_of(*SEVERITIES),
    "causal_role": one_of(*get_args(Role)),
}


@dataclass(frozen=True)
class ResultView:
    """One result, as a health check reads it: `result["rl/sampling/return_mean"]`.

    The keys are those of Tune's stop conditions. In a key, `<policy>` stands for `policy`.
    """

    _result: Mapping[str, Any]
    history: RunHistory  # What is remembered of the run's return, including this result.
    policy: str | None = None

    @property
    def whole(self) -> Mapping[str, Any]:
        """The nested result itself."""
        return self._result

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value at `key`, or `default` if it is absent or no episode has ended yet."""
        parents, name = _path_of(key, self.policy)
        holder = mapping_at(self._result, *parents)
        value = holder.get(name, self._result.get(key))
        return default if value is None or (is_nan(value) and is_placeholder(holder)) else value

    def __getitem__(self, key: str) -> Any:
        """Return the value at `key`. If it is absent, the check is left out for this result."""
        value = self.get(key)
        if value is None:
            section = "/".join(key.split("/")[:2])
            missing = key if section in self else section
            raise CannotEvaluateError(key, reason=f"the results have no {missing}")
        return value

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None


@functools.lru_cache(maxsize=4096)
def _path_of(key: str, policy: str | None) -> tuple[KeyPath, str | None]:
    *parents, name = (policy if part == "<policy>" else part for part in key.split("/"))
    return tuple(parents), name


@public
class HealthCheck(Extension):
    """Reads each result of a run, and says when something is wrong. Subclass it to add a check.

    Put an instance into the list of callbacks. The first time that the check fires, its finding
    goes to the log and to TensorBoard, which also shows the first paragraph of the subclass's
    docstring. `rl/health/checks/<name>` counts the results in which it fires. Each run works on its
    own copy, whose attributes survive a restore (see `state_dict`).

    Attributes:
        name: The name in messages and keys. The default is the class's name in snake case. A check
            with the name of a built-in one takes its place.
        advice: What to try, as a sentence. It is printed under the finding.
        severity: `"info"`, `"warning"` or `"error"`, for `rl-metrics report --fail-on`.
        patience: The check fires once this many results in a row have shown the problem.
        per_policy: If true, each policy gets its own copy, and `result.policy` is its id.
        causal_role: A `"cause"` explains other findings, a `"symptom"` is explained by one, and a
            `"link"` can be either. By default the check stands `"alone"`.
        problem_size: How bad the latest problem is, if `evaluate` sets it. A relapse that is much
            worse is a finding of its own.

    Example:
        >>> class EpisodesTooLong(HealthCheck):
        ...     advice = "Check that the goal can be reached."
        ...     def evaluate(self, result):
        ...         length = result["rl/sampling/length_mean"]
        ...         return f"Episodes last {length:.0f} steps" if length > 990 else None
        >>> callbacks = [*default_callbacks(), EpisodesTooLong()]
    """

    name: str = ""
    advice: str = ""
    patience: int = 1
    per_policy: bool = False
    severity: Severity = "warning"

    causal_role: Role = "alone"
    problem_size = 0.0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        snake_case = re.sub("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__)
        cls.name = vars(cls).get("name", snake_case.lower())

    def evaluate(self, result: ResultView) -> str | None:
        """Return a sentence that says what is wrong in `result`, or None if nothing is.

        Args:
            result: `result[key]` gives the value under one of Tune's keys. If the result lacks it,
                as before the first episode has ended, this result counts neither for the check nor
                against it. `result.get(key, default)` gives a default instead.
        """
        raise NotImplementedError

    def advise(self, result: ResultView) -> str:
        """Return what to try about the problem in `result`. By default that is `advice`."""
        return self.advice


def validate_check(check: HealthCheck) -> None:
    """Raise if a check could never work, so that the mistake shows before training starts."""
    label = type(check).__name__
    values = {name: getattr(check, name) for name in _EXPECTED_OF_A_CHECK}
    check_arguments(label, values, **_EXPECTED_OF_A_CHECK)
    if type(check).evaluate is HealthCheck.evaluate:
        raise TypeError(f"{label} needs a method evaluate(self, result)")
    if not check.name or "/" in check.name:
        raise ValueError(f"{label}: the name {check.name!r} cannot be one part of a result key")


def meaning_of(check: HealthCheck) -> str:
    """Return the first paragraph of a check's docstring, which says what the check looks for."""
    return " ".join((type(check).__doc__ or check.name).partition("\n\n")[0].split()).rstrip(".")


def declared_counts(checks: Iterable[HealthCheck]) -> Group:
    """Return the rows that these checks add to the table of metrics."""
    metrics = []
    for check in checks:
        meaning = (
            f"{meaning_of(check)}. This counts the results in which that has held"
            f" {check.patience} or more times in a row"
        )
        threshold = getattr(check, "threshold", None)
        if threshold is not None:
            meaning += f". Threshold: {threshold}"
        metrics.append(Metric(check.name, meaning))
    return Group("health/checks", tuple(metrics))

"""Checks on numbers that have run away: losses, values and the scales of normalizers."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import NUMBERS, flatten, mapping_at, scalar
from rl_metrics_plugin.health.check import ResultView
from rl_metrics_plugin.health.checks.advice import BuiltInCheck, ThresholdCheck
from rl_metrics_plugin.health.history import CannotEvaluateError, number
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY

NON_FINITE_RULE = (
    "non_finite"  # The default rule that sees in an update what `NanOrInf` sees later.
)

# A mean of no episodes is NaN in a sound run, and so is a share of a variance of 0.
_MAY_BE_NAN = re.compile(
    r"episod|(^|[^a-z])ep_|return|rew|len|success|score|eval|expl.*var", re.IGNORECASE
)
_LOSS = re.compile(r"loss", re.IGNORECASE)
_NOT_METRICS = ("rl", "config", "info")
# RLlib fills its own sections with NaNs as placeholders. What they mean is under `rl`.
_OF_RLLIB = ("env_runners", "learners", "sampler_results", "hist_stats", "timers", "perf")
_VALUES = ("q_mean", "q_max", "q_min")
_SQUARED_ERRORS = (
    "value_loss_unclipped",
    "value_loss",
    "q_loss",
    "critic_loss",
    "critic_loss_total",
)
_LONGEST_HORIZON = 1000
_GROWTH = 10
_ENTROPY_PER_STEP = 10  # In nats, for some 15 dimensions at a temperature of 1.


class NanOrInf(BuiltInCheck):
    """A loss or the return is NaN or infinite, or any other metric that was finite before."""

    tips = ("rl-metrics explain finds its origin in the run's first dump.",)
    severity = "error"
    causal_role = "link"
    bad_names: tuple[str, ...] = ()
    finite_names: tuple[str, ...] = ()

    def evaluate(self, result: ResultView) -> str | None:
        values = _metrics_in(result)
        were_finite = set(self.finite_names)
        bad = [name for name, value in values.items() if _is_bad(name, value, name in were_finite)]
        if new := [name for name in values.keys() - were_finite if math.isfinite(values[name])]:
            self.finite_names = (*self.finite_names, *sorted(new))
        unseen = [name for name in self.bad_names if name not in values]
        self.bad_names = (*bad, *unseen)
        if bad:
            return f"{bad[0]} is {values[bad[0]]}"
        if unseen:  # That is no sign of a recovery.
            raise CannotEvaluateError(reason="the result lacks the metric that was not finite")
        return None


def _metrics_in(result: ResultView) -> dict[str, float]:
    """Return each number by the words that begin a sentence on it, the most telling first."""
    values = {"The return": result.get("rl/sampling/return_mean")}
    for policy in (learner := result.get("rl/learner", {})):
        whose = "The" if policy == DEFAULT_POLICY else f"{policy}'s"
        metrics = sorted(
            mapping_at(learner, policy).items(), key=lambda item: "loss" not in item[0]
        )
        values |= {f"{whose} {name}": value for name, value in metrics}
    values["The evaluation return"] = result.get("rl/evaluation/return_mean")
    own: dict[str, Any] = {"rl/diagnostics": result.get("rl/diagnostics", {})}
    whole = result.whole
    if not any(section in whole for section in _OF_RLLIB):
        own |= {name: value for name, value in whole.items() if name not in _NOT_METRICS}
    values |= {f"The metric {name}": value for name, value in flatten(own).items()}
    return {
        name: scalar(value) or 0.0 for name, value in values.items() if isinstance(value, NUMBERS)
    }


def _is_bad(name: str, value: float, was_finite: bool) -> bool:
    if math.isfinite(value):
        return False
    if name in ("The return", "The evaluation return") or _LOSS.search(name):
        return was_finite or not (name.startswith("The metric") and math.isnan(value))
    return was_finite and (math.isinf(value) or not _MAY_BE_NAN.search(name))


class ValueBeyondReturns(ThresholdCheck):
    """A Q value or the critic's error has grown to this many times any possible return."""

    tips = (
        "The critic feeds on its own estimates.",
        "Check that targets stop at a termination, and that a target network lags behind.",
        "Then lower `gamma`.",
    )
    threshold = 3
    span = (1, math.inf)
    patience = 3
    per_policy = True
    causal_role = "cause"
    largest_return = 0.0
    largest_rate = 0.0  # Of reward per step.
    smallest_size = math.inf

    def evaluate(self, result: ResultView) -> str | None:
        sampling = result["rl/sampling"]
        returns = (
            result["rl/sampling/return_mean"],
            number(sampling, "return_min"),
            number(sampling, "return_max"),
        )
        largest = max((abs(each) for each in returns if math.isfinite(each)), default=0)
        self.largest_return = max(self.largest_return, largest)
        length = number(sampling, "length_mean")
        self.largest_rate = max(self.largest_rate, largest / length if length >= 1 else largest)

        what, size = _size_of_values(result["rl/learner/<policy>"])
        # Rewards may have been scaled up, but then the values are large from early on.
        has_grown = size > _GROWTH * self.smallest_size
        self.smallest_size = min(self.smallest_size, size)
        limit = self.threshold * max(self._bound(result), 1)
        if size > limit and has_grown:
            return f"{what}, and no return has been beyond {self.largest_return:.4g}"
        return None

    def _bound(self, result: ResultView) -> float:
        """A value bootstraps past time limits, and holds SAC's bonus for entropy."""
        gamma = scalar(result.get("config/gamma"))
        if gamma == 1:  # Such a value is that of one episode.
            return self.largest_return
        horizon = _LONGEST_HORIZON if gamma is None else 1 / max(1 - gamma, 1e-4)
        bonus = _ENTROPY_PER_STEP if "rl/learner/<policy>/alpha" in result else 0
        return max(self.largest_return, (self.largest_rate + bonus) * horizon)


def _size_of_values(learner: Mapping[str, Any]) -> tuple[str, float]:
    for name in _VALUES:
        if math.isfinite(value := number(learner, name)):
            return f"{name} is {value:.4g}", abs(value)
    for name in _SQUARED_ERRORS:
        if math.isfinite(loss := number(learner, name)):
            error = math.sqrt(abs(loss))
            return f"{name} is {loss:.3g}, which is an error of {error:.3g}", error
    raise CannotEvaluateError(reason="the results have no Q value and no loss of a critic")


class NormalizerPoisoned(ThresholdCheck):
    """A few extreme values have raised a normalizer's deviation by this factor, for good."""

    tips = (
        "All later values of that feature are squashed to nearly 0.",
        "Find where the environment returns such a value, and clip it before the normalizer.",
        "Then restore the normalizer from before it.",
    )
    threshold = 100
    span = (10, math.inf)
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        factors = flatten(result.get("rl/health/normalizer_inflation", {}))
        name = max(factors, key=factors.__getitem__, default=None)
        if name is None or not factors[name] >= self.threshold:
            return None
        return (
            f"The normalizer's deviation for {name} has jumped to {factors[name]:.2g} times"
            " what it was, and no such value has come since"
        )

"""Checks on whether the run learns."""

import math
import statistics

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.health.check import ResultView
from rl_metrics_plugin.health.checks.advice import (
    COLLAPSED_ENTROPY,
    BuiltInCheck,
    ThresholdCheck,
    advice_from,
    known,
)
from rl_metrics_plugin.health.history import CannotEvaluateError, ReturnVsBaseline
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY

# What a run gets before it has to show a gain.
_PATIENT_STEPS = 100_000
_PATIENT_EPISODES = 1000
_LOWEST_UNIFORM_ENTROPY = 0.6  # Two equal actions have 0.69 nats.
_USELESS_CRITIC = 0.05
_WINDOW = 10


class NanOrInf(BuiltInCheck):
    """A loss or the return is NaN or infinite."""

    tips = ("rl-metrics explain finds its origin in the run's first dump.",)
    severity = "error"
    causal_role = "link"
    had_bad_loss = False

    def evaluate(self, result: ResultView) -> str | None:
        if self.had_bad_loss and not result.get("rl/learner"):  # That is no sign of a recovery.
            raise CannotEvaluateError(reason="the result has no loss")
        values = {"The return": result.get("rl/sampling/return_mean")}
        for policy in (learner := result.get("rl/learner", {})):
            metrics = mapping_at(learner, policy)
            whose = "The" if policy == DEFAULT_POLICY else f"{policy}'s"
            values |= {f"{whose} {name}": metrics[name] for name in metrics if "loss" in name}
        bad = [f"{name} is {v}" for name, v in values.items() if not math.isfinite(v or 0)]
        self.had_bad_loss = any("loss" in each for each in bad)
        return bad[0] if bad else None


class EntropyCollapsed(ThresholdCheck):
    """Entropy is below the threshold, in nats, and the run has not gained."""

    tips = ("The policy has stopped exploring.", "Raise `entropy_coeff`.", "Try a lower `lr`.")
    threshold = COLLAPSED_ENTROPY
    span = (-math.inf, math.inf)
    patience = 3
    per_policy = True
    causal_role = "symptom"
    first = math.nan

    def evaluate(self, result: ResultView) -> str | None:
        entropy = known(result["rl/learner/<policy>/entropy"])
        self.first = self.first if math.isfinite(self.first) else entropy
        # A Gaussian's entropy may be below 0 from the start. Then it has to fall by a nat.
        if entropy >= (self.threshold if entropy >= 0 else min(self.threshold, self.first - 1)):
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = f"Entropy is {entropy:.3g} nats, and the return is {standing}"
        return None if standing.has_gained else seen


class PolicyIgnoresObservations(ThresholdCheck):
    """Actions barely depend on the observation, in nats, and the run has not gained."""

    tips = (
        "Check that the observation holds what the reward depends on.",
        "If that lies in earlier steps, stack frames or use an LSTM.",
        "Then check that the actions reach the environment.",
    )
    threshold = 0.1
    patience = 3
    per_policy = True
    causal_role = "link"
    recent: tuple[float, ...] = ()  # A policy follows noise now and then, so these are averaged.

    def evaluate(self, result: ResultView) -> str | None:
        learner = "rl/learner/<policy>"
        explained = known(result[f"{learner}/explained_variance"])
        overall = known(result["rl/batch/<policy>/action_entropy"])
        self.recent = (*self.recent, overall - known(result[f"{learner}/entropy"]))[-_WINDOW:]
        if explained >= _USELESS_CRITIC or statistics.fmean(self.recent) >= self.threshold:
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = "The policy acts alike on all observations, the critic explains nothing from them"
        return f"{seen}, and the return is {standing}" if standing.is_stuck(60_000, 600) else None


class PolicyStillUniform(ThresholdCheck):
    """Entropy still has this share of its first value, and the run has not gained."""

    tips = (
        "Check that the actions reach the environment and change the reward.",
        "Then try a higher `lr`.",
        "A lower `entropy_coeff` may help too.",
    )
    threshold = 0.9
    span = (0, 1)
    per_policy = True
    causal_role = "symptom"
    first = math.nan

    def evaluate(self, result: ResultView) -> str | None:
        entropy = known(result["rl/learner/<policy>/entropy"])
        self.first = self.first if math.isfinite(self.first) else entropy
        if entropy < max(self.threshold * self.first, _LOWEST_UNIFORM_ENTROPY):
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = f"Entropy has gone from {self.first:.3g} to {entropy:.3g} nats, and the return is"
        return (
            f"{seen} {standing}" if standing.is_stuck(_PATIENT_STEPS, _PATIENT_EPISODES) else None
        )


class CriticNotLearning(ThresholdCheck):
    """Explained variance is below the threshold, and the run has no gain or is losing it."""

    threshold = _USELESS_CRITIC
    tips = ("Check that the observations predict the rewards.",)
    span = (-math.inf, 1)
    patience = 10
    per_policy = True
    causal_role = "symptom"

    def evaluate(self, result: ResultView) -> str | None:
        explained = known(result["rl/learner/<policy>/explained_variance"])
        if explained >= self.threshold:
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = f"Explained variance is {explained:.2g}, and the return is {standing}"
        is_failing = standing.is_losing or standing.is_stuck(40_000, 100)
        return seen if is_failing else None

    def advise(self, result: ResultView) -> str:
        if result.get("config/vf_loss_coeff") == 0:
            return advice_from(("Raise `vf_loss_coeff` above 0.",), result)
        loss = result.get("rl/learner/<policy>/value_loss", 0)
        if loss > 10:
            large = f"The value loss of {loss:.3g} is large, so scale the rewards down."
            return advice_from((large, "Setting `scale_rewards` does."), result)
        return super().advise(result)


class ReturnFell(ThresholdCheck):
    """The run has lost this share of its best gain over the baseline."""

    tips = ("Restore a checkpoint from near the best return.", "Go on with a lower `lr`.")
    threshold = 0.6
    span = (0, 1)
    patience = 10
    causal_role = "symptom"

    def evaluate(self, result: ResultView) -> str | None:
        standing = ReturnVsBaseline.of(result.history)
        if standing.lost_share <= self.threshold or (best := standing.best) is None:
            return None
        self.problem_size = best.mean - standing.run.latest.mean
        return f"The return has fallen from {best.mean:.4g} to {standing}"


class NoBetterThanRandom(ThresholdCheck):
    """After this many steps, or sooner with many episodes, the run has never gained."""

    tips = (
        "Check that the reward depends on the actions and on the observations.",
        "Then try other values of `lr`.",
    )
    threshold = 900_000
    causal_role = "symptom"

    def evaluate(self, result: ResultView) -> str | None:
        standing = ReturnVsBaseline.of(result.history)
        is_given = "threshold" in vars(self)  # The user's own counts steps alone.
        wait = (self.threshold, 0) if is_given else (_PATIENT_STEPS, _PATIENT_EPISODES)
        if standing.ever_gained or not standing.is_stuck(*wait):
            return None
        return f"After {standing.run.step:,} steps the return is {standing}"

"""Checks on whether the run learns."""

import math
import statistics

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.health.check import ResultView
from rl_metrics_plugin.health.checks.advice import (
    COLLAPSED_ENTROPY,
    RUINOUS_KL,
    BuiltInCheck,
    ThresholdCheck,
    advice_from,
    kl_name,
    known,
)
from rl_metrics_plugin.health.goal import RETURN
from rl_metrics_plugin.health.history import (
    LUCKY_ERRORS,
    CannotEvaluateError,
    Estimate,
    ReturnVsBaseline,
    number,
)

# What a run gets before it has to show a gain.
_PATIENT_STEPS = 100_000
_PATIENT_EPISODES = 1000
_LOWEST_UNIFORM_ENTROPY = 0.6  # Two equal actions have 0.69 nats.
_USELESS_CRITIC = 0.05
_WINDOW = 10
_SIGN_WAIT = 5000, 100  # Steps and episodes.
_SIGN_WAIT_FOR_Q = 100_000, 100
_SURER = 0.1  # The share of its entropy that a policy has lost once it has learned something.
_RATE_EPISODES = 100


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
        seen = f"Entropy is {entropy:.3g} nats, and {standing.clause}"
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
        return f"{seen}, and {standing.clause}" if standing.is_stuck(60_000, 600) else None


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
        seen = f"Entropy has gone from {self.first:.3g} to {entropy:.3g} nats"
        return (
            f"{seen}, and {standing.clause}"
            if standing.is_stuck(_PATIENT_STEPS, _PATIENT_EPISODES)
            else None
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
        seen = f"Explained variance is {explained:.2g}, and {standing.clause}"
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
        if not standing.run.is_news and standing.run.metric != RETURN:
            raise CannotEvaluateError(reason="the run is too short to tell")
        if standing.lost_share <= self.threshold or (best := standing.best) is None:
            return None
        self.problem_size = best.mean - standing.run.latest.mean
        return f"The {standing.run.noun} has fallen from {best.mean:.4g} to {standing}"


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
        return f"After {standing.run.step:,} steps {standing.clause}"


class WorseThanRandom(BuiltInCheck):
    """Small, steady updates have taken the return clearly below both its baseline and its start."""

    tips = (
        "The policy learns, but the wrong way.",
        (
            "Check the sign of the reward, also in each wrapper, and those of the advantages"
            " and the loss."
        ),
    )
    patience = 3
    causal_role = "link"
    start: tuple[float, ...] = ()  # The first return, as an `Estimate`.
    first_entropy = math.nan
    has_jumped = False

    def evaluate(self, result: ResultView) -> str | None:
        standing = ReturnVsBaseline.of(result.history)
        run = standing.run
        if run.has_unsure_baseline:
            raise CannotEvaluateError(reason="the first return may be that of a single episode")
        learners = [mapping_at(each) for each in result.get("rl/learner", {}).values()]
        self.has_jumped |= any(number(each, kl_name(each)) > RUINOUS_KL for each in learners)
        entropy = min((number(each, "entropy") for each in learners), default=math.nan)
        self.first_entropy = self.first_entropy if math.isfinite(self.first_entropy) else entropy
        self.start = self.start or tuple(run.latest)
        if standing.ever_gained or self.has_jumped or not run.is_whole or standing.is_rising:
            return None
        earlier = standing.baseline, Estimate(*self.start)  # type: ignore[arg-type]
        if any(each.errors_above(standing.now) < LUCKY_ERRORS for each in earlier):
            return None
        # A greedy policy on a Q function that has yet to learn is often worse than a random one.
        is_gradient = math.isfinite(entropy) and not any("alpha" in each for each in learners)
        if is_gradient and entropy > self.first_entropy - _SURER * max(abs(self.first_entropy), 1):
            return None  # It drifts, and has learned nothing.
        is_settled = standing.is_stuck(*(_SIGN_WAIT if is_gradient else _SIGN_WAIT_FOR_Q))
        seen = f"The {run.noun} has fallen from {self.start[0]:.4g} at the start to {standing}"
        return seen if is_settled else None


class EvaluationFarBelow(ThresholdCheck):
    """Evaluations get less than this share of what training has gained over the baseline."""

    tips = (
        "Check that evaluation has the same wrappers, normalizer statistics, recurrent state and"
        " weights as training.",
        "If it is greedy, try it with sampled actions.",
    )
    threshold = 0.25
    span = (0, 1)
    patience = 3
    causal_role = "alone"
    last_evaluation = ""
    first_return = math.nan

    def evaluate(self, result: ResultView) -> str | None:
        training = known(result["rl/sampling/return_mean"])
        if math.isnan(self.first_return):
            self.first_return = training
        evaluated = known(result["rl/evaluation/return_mean"])
        evaluation = result["rl/evaluation"]
        is_told_new = "evaluation" in result and "episodes" not in evaluation
        if repr(evaluation) == self.last_evaluation and not is_told_new:
            raise CannotEvaluateError(reason="the run has had too few evaluations")
        self.last_evaluation = repr(evaluation)
        if result.history.stage_step:
            raise CannotEvaluateError(reason="evaluation may be in another stage than training")

        start = result.get("rl/step_zero/random/return_mean", self.first_return)
        if result.history.metric == RETURN:
            has_gained = ReturnVsBaseline.of(result.history).has_gained_much
        else:
            has_gained = result.get("rl/sampling/return_min", -math.inf) > start
        if not has_gained or evaluated - start >= self.threshold * (training - start):
            return None
        rise = f"training has risen from {start:.4g} to {training:.4g}"
        return f"Evaluation gets {evaluated:.4g}, while {rise}"


class SuccessFalls(ThresholdCheck):
    """The success rate has lost this share of its best, while the return has risen."""

    tips = (
        "The reward pays for something other than success.",
        (
            "Watch a few episodes, and look for a shaping term that can be farmed, or a cost"
            " that failing early avoids."
        ),
    )
    threshold = 0.5
    span = (0, 1)
    patience = 3
    causal_role = "alone"
    peak: tuple[float, ...] = ()  # The assured rate, the rate, the return with it, and their stage.

    def evaluate(self, result: ResultView) -> str | None:
        rate = known(result["rl/sampling/success_rate"])
        mean = known(result["rl/sampling/return_mean"])
        episodes = min(result.get("rl/sampling/episodes", _RATE_EPISODES), _RATE_EPISODES)
        if not result.history.is_mean_fresh:
            raise CannotEvaluateError(reason="the run is too short to tell")
        margin = (
            3 * math.sqrt((rate * (1 - rate) + 1 / episodes) / episodes)
            if 0 <= rate <= 1
            else math.inf
        )
        stage = result.history.stage_step
        if not self.peak or stage != self.peak[3] or rate - margin > self.peak[0]:
            self.peak = rate - margin, rate, mean, stage
        assured, best_rate, mean_then, _ = self.peak
        has_fallen = rate + margin < assured and rate <= (1 - self.threshold) * best_rate
        if not (has_fallen and mean > mean_then):
            return None
        return (
            f"The success rate has fallen from {best_rate:.0%} to {rate:.0%}, while the return has"
            f" risen from {mean_then:.4g} to {mean:.4g}"
        )

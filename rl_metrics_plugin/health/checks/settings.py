"""Checks on settings that keep a run from learning."""

import math

from rl_metrics_plugin.common.nested import count, scalar
from rl_metrics_plugin.health.check import ResultView
from rl_metrics_plugin.health.checks.advice import (
    COLLAPSED_ENTROPY,
    RUINOUS_KL,
    BuiltInCheck,
    ThresholdCheck,
    is_bundled,
    kl_of,
    known,
    setting,
)
from rl_metrics_plugin.health.history import ReturnVsBaseline

_HORIZONS_PER_EPISODE = 3
_CHANGED_LENGTH = 1.5  # A factor, either way.


class HorizonTooShort(ThresholdCheck):
    """The discount looks at most this many steps ahead, and later steps seem to matter."""

    tips = ("Raise `gamma`, to 0.99 for a start.",)
    threshold = 3
    causal_role = "cause"
    first_length = math.nan

    def evaluate(self, result: ResultView) -> str | None:
        gamma = scalar(result.get("config/gamma", 1))  # No trainer's default is low.
        if gamma is None or (1 - gamma) * self.threshold < 1:
            return None
        length = known(result["rl/sampling/length_mean"])
        standing = ReturnVsBaseline.of(result.history)
        if math.isnan(self.first_length):
            self.first_length = result.get("rl/step_zero/random/length_mean", length)
        if length * (1 - gamma) < _HORIZONS_PER_EPISODE:
            return None
        seen = (
            f"With gamma={gamma:g} later rewards hardly count, but episodes last {length:.0f} steps"
        )
        # If learning changes how long episodes last, an action has effects beyond its own reward.
        looks_ahead = abs(math.log(length / self.first_length)) > math.log(_CHANGED_LENGTH)
        if looks_ahead or standing.gains_little():
            return f"{seen}, and {standing.clause}"
        return None


class EntropyBonusTooHigh(ThresholdCheck):
    """The weight of the entropy bonus is above the threshold, and the gain is small at best."""

    tips = ("Lower `entropy_coeff`, to 0.01 for a start.",)
    threshold = 0.3
    per_policy = True
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        weight = result.get("rl/learner/<policy>/entropy_coeff", result.get("config/entropy_coeff"))
        if not (scalar(weight) or 0) > self.threshold:
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = f"The entropy bonus has a weight of {weight:.3g}, and {standing.clause}"
        return seen if standing.gains_little() else None


class LearningRateTooLow(ThresholdCheck):
    """The learning rate has never reached the threshold, and the gain is small at best."""

    tips = ("Raise `lr`, to 0.0003 for a start.",)
    threshold = 3e-6
    per_policy = True
    causal_role = "cause"
    highest = 0.0

    def evaluate(self, result: ResultView) -> str | None:
        self.highest = max(self.highest, setting(result, "lr", "learning_rate"))
        if self.highest >= self.threshold or not result.history.is_whole:
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = f"The learning rate has been {self.highest:.2g} at most, and {standing.clause}"
        return seen if standing.gains_little() else None


class LearningRateTooHigh(ThresholdCheck):
    """The learning rate is above the threshold, and the policy jumps or gains little."""

    tips = ("Lower `lr`, to 0.0003 for a start.",)
    threshold = 0.02
    per_policy = True
    causal_role = "cause"

    def evaluate(self, result: ResultView) -> str | None:
        rate = setting(result, "lr", "learning_rate")
        if rate <= self.threshold:
            return None
        seen = f"The learning rate is {rate:.3g}"
        learner = result.get("rl/learner/<policy>", {})
        kl = kl_of(result)
        if kl > RUINOUS_KL:
            return f"{seen}, and the KL divergence is {kl:.3g} nats"
        if any(not math.isfinite(value) for name, value in learner.items() if "loss" in name):
            return f"{seen}, and the loss is not finite"
        standing = ReturnVsBaseline.of(result.history)
        has_collapsed = (
            learner.get("entropy", math.inf) < COLLAPSED_ENTROPY and not standing.has_gained
        )
        is_stuck = has_collapsed or standing.gains_little()
        return f"{seen}, and {standing.clause}" if is_stuck else None


class ValueLossClipped(ThresholdCheck):
    """The value loss of RLlib's PPO is this share of its clip, and the gain is small at best."""

    tips = ("Raise `vf_clip_param` above the unclipped loss, or scale the rewards down.",)
    threshold = 0.8
    span = (0, 1)
    patience = 3
    per_policy = True
    causal_role = "link"

    def evaluate(self, result: ResultView) -> str | None:
        if is_bundled(result) or ("config" in result and "config/vf_clip_param" not in result):
            return None
        clip = known(result["config/vf_clip_param"])
        loss = known(result["rl/learner/<policy>/value_loss"])
        if not self.threshold * clip <= loss <= clip:  # Ray 1.x clipped something else.
            return None
        standing = ReturnVsBaseline.of(result.history)
        seen = f"The value loss is {loss:.3g} with a clip of {clip:g}, so the critic gets almost no"
        is_stuck = standing.gains_little(60_000, 100)
        return f"{seen} gradient, and {standing.clause}" if is_stuck else None


class SkipNanGradients(BuiltInCheck):
    """`torch_skip_nan_gradients` is True on RLlib's new stack."""

    tips = ('Set it to False. To skip such updates, give DebugHooks a Rule with do="skip".',)

    def evaluate(self, result: ResultView) -> str | None:
        is_new_stack = result.get("config/enable_rl_module_and_learner")
        seen = "torch_skip_nan_gradients is True, with which RLlib writes NaN into the weights"
        return seen if is_new_stack and result.get("config/torch_skip_nan_gradients") else None


class OneTowerClipped(BuiltInCheck):
    """`grad_clip` is set with several towers on RLlib's old stack."""

    tips = ("Watch gradients/<policy>/norm_after_clip_max, or use one GPU or the new API stack.",)

    def evaluate(self, result: ResultView) -> str | None:
        clip = result.get("config/grad_clip")
        gpus = count(result.get("config/num_gpus")) or 0
        stack = result.get("config/enable_rl_module_and_learner"), result.get("config/framework")
        seen = f"grad_clip is {clip}, but RLlib clips only the first of {gpus} towers"
        return seen if stack == (False, "torch") and gpus > 1 and clip else None

"""Checks on the size of the updates and their gradients."""

import math

from rl_metrics_plugin.common.nested import count, mapping_at

from ..base import CannotEvaluateError, HealthCheck, ResultView
from ..history import number
from .base import ThresholdCheck, known


class KlSpike(ThresholdCheck):
    """The KL from the behaviour policy, or else the only KL, is above the threshold, in nats."""

    advice = "Lower lr or the passes per batch, or raise the batch size."
    threshold, per_policy = 0.5, True

    def evaluate(self, result: ResultView) -> str | None:
        name = "behaviour_kl" if "rl/learner/<policy>/behaviour_kl" in result else "kl"
        kl = known(result[f"rl/learner/<policy>/{name}"])
        seen = f"The KL divergence is {kl:.3g} nats, above {self.threshold:g}"
        return seen if kl > self.threshold else None


class AlwaysClipped(ThresholdCheck):
    """The share of clipped updates is above the threshold."""

    advice = "Unless you mean to normalize every gradient, raise grad_clip or scale rewards down."
    threshold, span, patience, per_policy = 0.95, (0, 1), 10, True

    def evaluate(self, result: ResultView) -> str | None:
        share = known(result["rl/gradients/<policy>/clipped_fraction"])
        norm = result.get("rl/gradients/<policy>/norm_before_clip_mean", math.nan)
        seen = f"{share:.0%} of the updates are clipped, from a mean norm of {norm:.3g}"
        return seen if share > self.threshold else None


class VanishingGradients(ThresholdCheck):
    """The global gradient norm is below the threshold."""

    advice = "Check that rewards arrive, and scale observations that saturate the activations."
    threshold, patience, per_policy = 1e-6, 3, True

    def evaluate(self, result: ResultView) -> str | None:
        norm = known(result["rl/gradients/<policy>/norm_before_clip_mean"])
        seen = f"The gradient norm is {norm:.3g}, below {self.threshold:g}"
        return seen if norm < self.threshold else None


class FrozenLayer(ThresholdCheck):
    """A layer's update ratio is below the threshold."""

    advice = "Check lr and its schedule, and that a loss term with a weight above 0 reaches it."
    threshold, patience, per_policy = 1e-9, 2, True

    def evaluate(self, result: ResultView) -> str | None:
        layers = result["rl/gradients/<policy>/layers"]
        ratios = {layer: number(mapping_at(layers, layer), "update_ratio") for layer in layers}
        if not (frozen := [layer for layer, ratio in ratios.items() if ratio < self.threshold]):
            return None
        seen = f"{len(frozen)} of {len(layers)} weight tensors do not move"
        return f"{seen}: an update changes {frozen[0]} by {ratios[frozen[0]]:.2g} of its norm"


class TowersDisagree(ThresholdCheck):
    """One tower's value or Q loss is this many times another's, or alone is not finite."""

    advice = "Check that all samplers run the same environment, with the same scale of rewards."
    threshold, patience, per_policy = 10, 5, True

    def evaluate(self, result: ResultView) -> str | None:
        towers = result["rl/towers/<policy>"]
        for name in ("value_loss", "value_loss_sum", "q_loss", "critic_loss"):
            losses = {tower: abs(stats[name]) for tower, stats in towers.items() if name in stats}
            if len(losses) > 1:
                least, *_, most = sorted(losses, key=lambda n: (math.isnan(losses[n]), losses[n]))
                low, high = known(losses[least]), losses[most]
                seen = f"{name} is {high:.3g} on tower {most}, and {low:.3g} on tower {least}"
                return None if high <= self.threshold * low else seen
        raise CannotEvaluateError


class SkipNanGradients(HealthCheck):
    """`torch_skip_nan_gradients` is True on RLlib's new stack."""

    advice = 'Set it to False. To skip such updates, give DebugHooks a Rule with do="skip".'

    def evaluate(self, result: ResultView) -> str | None:
        is_new_stack = result["config/enable_rl_module_and_learner"]
        seen = "torch_skip_nan_gradients is True, with which RLlib writes NaN into the weights"
        return seen if is_new_stack and result["config/torch_skip_nan_gradients"] else None


class OneTowerClipped(HealthCheck):
    """`grad_clip` is set with several towers on RLlib's old stack."""

    advice = "Watch gradients/<policy>/norm_after_clip_max, or use one GPU or the new API stack."

    def evaluate(self, result: ResultView) -> str | None:
        clip, gpus = result["config/grad_clip"], count(result["config/num_gpus"]) or 0
        stack = result["config/enable_rl_module_and_learner"], result["config/framework"]
        seen = f"grad_clip is {clip}, but RLlib clips only the first of {gpus} towers"
        return seen if stack == (False, "torch") and gpus > 1 and clip else None

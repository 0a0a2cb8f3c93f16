"""Checks on the size of the updates and their gradients."""

import math
from contextlib import suppress

from rl_metrics_plugin.common.nested import mapping_at

from ..base import CannotEvaluateError, ResultView
from ..history import number
from .base import COLLAPSED_ENTROPY, RUINOUS_KL, ThresholdCheck, advice_from, kl_name, known
from .data_flow import HARMLESS_LAG, policy_lag
from .standing import has_gained

_IDLE_RATE = 1e-7


class KlSpike(ThresholdCheck):
    """The KL from the behaviour policy, or else the only KL, is above the threshold, in nats."""

    tips = ("The updates are too large.", "Lower `lr`.", "Fewer `num_epochs` help too.")
    threshold, per_policy, _role = RUINOUS_KL, True, "link"

    def evaluate(self, result: ResultView) -> str | None:
        name = kl_name(result.get("rl/learner/<policy>", {}))
        kl = known(result[f"rl/learner/<policy>/{name}"])
        seen = f"The KL divergence is {kl:.3g} nats, above {self.threshold:g}"
        return seen if kl > self.threshold else None

    def _advise(self, result: ResultView) -> str:
        with suppress(CannotEvaluateError):
            if (lag := policy_lag(result)) > HARMLESS_LAG:
                stale = f"The policy lag is {lag:.3g}, so check that weights reach the samplers."
                return advice_from((stale, "`broadcast_interval` says how often."), result)
        return super()._advise(result)


class AlwaysClipped(ThresholdCheck):
    """The share of clipped updates is above the threshold."""

    tips = ("The clip sets the size of every step.", "Unless you mean that, raise `grad_clip`.")
    threshold, span, patience, per_policy, severity = 0.95, (0, 1), 10, True, "info"

    def evaluate(self, result: ResultView) -> str | None:
        share = known(result["rl/gradients/<policy>/clipped_fraction"])
        norm = result.get("rl/gradients/<policy>/norm_before_clip_mean", math.nan)
        seen = f"{share:.0%} of the updates are clipped, from a mean norm of {norm:.3g}"
        return seen if share > self.threshold else None


class VanishingGradients(ThresholdCheck):
    """The global gradient norm is below the threshold, and the run has not gained."""

    tips = ("Check that rewards arrive, and scale observations that saturate the activations.",)
    threshold, patience, per_policy, _role = 1e-6, 3, True, "symptom"

    def evaluate(self, result: ResultView) -> str | None:
        norm = known(result["rl/gradients/<policy>/norm_before_clip_mean"])
        seen = f"The gradient norm is {norm:.3g}, below {self.threshold:g}"
        return seen if norm < self.threshold and not has_gained(result) else None


class FrozenLayer(ThresholdCheck):
    """A layer's update ratio is below the threshold."""

    tips = ("Check that a loss term with a weight above 0 reaches that layer.",)
    threshold, patience, per_policy, _role = 1e-9, 2, True, "symptom"
    skipped_updates = 0

    def evaluate(self, result: ResultView) -> str | None:
        before = self.skipped_updates
        self.skipped_updates = result.get("rl/health/skipped_updates", 0)
        layers = result["rl/gradients/<policy>/layers"]
        if self.skipped_updates > before:
            raise CannotEvaluateError(reason="the updates were skipped")
        is_idle = result.get("rl/learner/<policy>/learning_rate", math.inf) < _IDLE_RATE
        is_certain = result.get("rl/learner/<policy>/entropy", math.inf) < COLLAPSED_ENTROPY
        if is_idle or (is_certain and has_gained(result)):  # Then no step is meant, or needed.
            return None
        ratios = {layer: number(mapping_at(layers, layer), "update_ratio") for layer in layers}
        if not (frozen := [layer for layer, ratio in ratios.items() if ratio < self.threshold]):
            return None
        seen = f"{len(frozen)} of {len(layers)} weight tensors do not move"
        return f"{seen}: an update changes {frozen[0]} by {ratios[frozen[0]]:.2g} of its norm"


class TowersDisagree(ThresholdCheck):
    """One tower's value or Q loss is this many times another's, or alone is not finite."""

    tips = ("Check that all samplers run the same environment, with the same scale of rewards.",)
    threshold, patience, per_policy, _role = 10, 5, True, "cause"

    def evaluate(self, result: ResultView) -> str | None:
        towers = result.get("rl/towers/<policy>", {})
        for name in ("value_loss", "value_loss_sum", "q_loss", "critic_loss"):
            losses = {tower: abs(stats[name]) for tower, stats in towers.items() if name in stats}
            if len(losses) > 1:
                least, *_, most = sorted(losses, key=lambda n: (math.isnan(losses[n]), losses[n]))
                low, high = known(losses[least]), losses[most]
                seen = f"{name} is {high:.3g} on tower {most}, and {low:.3g} on tower {least}"
                return None if high <= self.threshold * low else seen
        return None

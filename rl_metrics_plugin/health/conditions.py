"""What each check looks for. A function says what it sees, or "" if all is well.

It returns None if the result cannot tell, as when an iteration had no update.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_metrics_plugin.common.nested import count, mapping_at
from rl_metrics_plugin.metrics.episodes import is_placeholder

from .history import WINDOW, RunHistory, Trace, number

Seen = str | None

_LOW_LAG = 10
_COMPARED_LOSSES = ("value_loss", "value_loss_sum", "q_loss", "critic_loss")
_WARM_UPS = ("num_steps_sampled_before_learning_starts", "learning_starts")


@dataclass(frozen=True)
class View:
    """One result as a check sees it. `past` includes that result."""

    rl: Mapping[str, Any]
    config: Mapping[str, Any]
    past: RunHistory
    policy: str = ""

    def own(self, section: str) -> Mapping[str, Any]:
        return mapping_at(self.rl, section, self.policy)

    def trace(self, name: str) -> Trace:
        return self.past.traces[self.policy, name]


def _if(holds: bool, value: float, text: str) -> Seen:
    return None if math.isnan(value) else text if holds else ""


def nan_or_inf(view: View, _: float) -> Seen:
    sampling = view.rl["sampling"]
    suspects = {} if is_placeholder(sampling) else {"The return": sampling.get("return_mean")}
    for policy in mapping_at(view.rl, "learner"):
        figures = mapping_at(view.rl, "learner", policy)
        suspects |= {f"{policy}'s {name}": figures[name] for name in figures if "loss" in name}
    found = (f"{name} is {x}" for name, x in suspects.items() if not math.isfinite(x or 0))
    return next(found, "")


def entropy_collapsed(view: View, threshold: float) -> Seen:
    entropy, past = number(view.own("learner"), "entropy"), view.past
    # A Gaussian's may be below 0 from the start. Then it has to fall by a nat.
    is_low = entropy < (
        threshold if entropy >= 0 else min(threshold, view.trace("entropy").first - 1)
    )
    text = f"Entropy is {entropy:.3g} nats, and the return {past.mean_return:.4g}"
    return _if(is_low and past.is_return_poor, entropy, f"{text} against {past.baseline}")


def kl_spike(view: View, threshold: float) -> Seen:
    kl = number(view.own("learner"), "kl")
    return _if(kl > threshold, kl, f"The KL divergence is {kl:.3g} nats, above {threshold:g}")


def critic_not_learning(view: View, threshold: float) -> Seen:
    now, best = (
        number(view.own("learner"), "explained_variance"),
        view.trace("explained_variance").best,
    )
    text = f"Explained variance is {now:.2g}, and has never been above {best:.2g}"
    return _if(
        best < threshold and view.past.baseline is not None and not view.past.was_good, now, text
    )


def always_clipped(view: View, threshold: float) -> Seen:
    share, norm = (
        number(view.own("gradients"), n) for n in ("clipped_fraction", "norm_before_clip_mean")
    )
    text = f"{share:.0%} of the updates are clipped, from a mean norm of {norm:.3g}"
    return _if(share > threshold, share, text)


def vanishing_gradients(view: View, threshold: float) -> Seen:
    norm = number(view.own("gradients"), "norm_before_clip_mean")
    return _if(norm < threshold, norm, f"The gradient norm is {norm:.3g}, below {threshold:g}")


def frozen_layer(view: View, threshold: float) -> Seen:
    if not (layers := mapping_at(view.own("gradients"), "layers")):
        return None
    ratios = {layer: number(mapping_at(layers, layer), "update_ratio") for layer in layers}
    frozen = [layer for layer, ratio in ratios.items() if ratio < threshold]
    if not frozen:
        return ""
    return (
        f"{len(frozen)} of {len(layers)} weight tensors do not move: an update changes"
        f" {frozen[0]} by {ratios[frozen[0]]:.2g} of its norm"
    )


def _lag(view: View) -> float:
    """Only of IMPALA and APPO. Replay and PPO's epochs make a lag by design."""
    learner = view.own("learner")
    is_asynchronous = "importance_ratio_mean" in learner or "vtrace" in view.config
    return number(learner, "policy_lag") if is_asynchronous else math.nan


def policy_lag_high(view: View, threshold: float) -> Seen:
    lag = _lag(view)
    return _if(lag > threshold, lag, f"Samples are {lag:.3g} updates old, above {threshold:g}")


def policy_lag_growing(view: View, threshold: float) -> Seen:
    lag, recent = _lag(view), view.trace("policy_lag").recent
    if math.isnan(lag) or len(recent) < WINDOW:
        return None
    rises = all(before < after for before, after in itertools.pairwise(recent))
    text = f"Policy lag has risen from {recent[0]:.3g} to {lag:.3g} updates in {WINDOW} iterations"
    return _if(rises and lag > max(_LOW_LAG, threshold * recent[0]), lag, text)


def learner_starved(view: View, threshold: float) -> Seen:
    share = number(mapping_at(view.rl, "throughput"), "learner_wait_share")
    return _if(share > threshold, share, f"The learner waits for samples {share:.0%} of the time")


def learner_silent(view: View, threshold: float) -> Seen:
    past, config = view.past, view.config
    batch = count(config.get("_train_batch_size_per_learner")) or count(
        config.get("train_batch_size")
    )
    if not past.has_sampled or not (batch or past.has_learned):  # It may never report a learner.
        return None
    holders = config, mapping_at(config, "replay_buffer_config")
    warm_up = max(count(holder.get(key)) or 0 for holder in holders for key in _WARM_UPS)
    steps = past.step - max(past.silent_since, warm_up)
    text = f"{steps:,} steps have been sampled with no loss from the learner"
    return text if steps > threshold * (batch or 1) else ""


def return_fell(view: View, threshold: float) -> Seen:
    now, best, baseline = view.past.mean_return, view.past.best_return, view.past.baseline
    if baseline is None:
        return None
    gain = best - baseline.mean
    text = f"The return has fallen from {best:.4g} to {now:.4g}, against {baseline}"
    return _if(view.past.was_good and best - now > threshold * gain, now, text)


def no_better_than_random(view: View, threshold: float) -> Seen:
    past = view.past
    if past.baseline is None or past.step < threshold:
        return None
    text = (
        f"After {past.step:,} steps the return is {past.mean_return:.4g}, against {past.baseline}"
    )
    return _if(past.is_return_poor and not past.was_good, past.mean_return, text)


def towers_disagree(view: View, threshold: float) -> Seen:
    towers = view.own("towers")
    for name in _COMPARED_LOSSES:
        losses = {tower: abs(own[name]) for tower, own in towers.items() if name in own}
        if len(losses) > 1:
            order = sorted(losses, key=lambda tower: (math.isnan(losses[tower]), losses[tower]))
            low, high = losses[order[0]], losses[order[-1]]
            text = f"{name} is {high:.3g} on tower {order[-1]}, and {low:.3g} on tower {order[0]}"
            return _if(not high <= threshold * low, low, text)
    return None


def skip_nan_gradients(view: View, _: float) -> Seen:
    config = view.config
    if config.get("torch_skip_nan_gradients") and config.get("enable_rl_module_and_learner"):
        return "torch_skip_nan_gradients is True, with which RLlib writes NaN into the weights"
    return ""


def one_tower_clipped(view: View, _: float) -> Seen:
    config, gpus = view.config, count(view.config.get("num_gpus")) or 0
    is_old_stack = config.get("enable_rl_module_and_learner") is False
    if is_old_stack and config.get("framework") == "torch" and gpus > 1 and config.get("grad_clip"):
        return (
            f"grad_clip is {config['grad_clip']}, but RLlib clips only the first of {gpus} towers"
        )
    return ""

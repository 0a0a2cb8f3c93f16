"""Computes the IMPALA and APPO losses, as pure functions of [T, B] tensors.

Every mean is over the valid steps: those that are not resets or steps of an absent agent.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import APPOConfig, Config
from ..models.distributions import Distribution
from ..models.model import Prediction
from .minibatches import Minibatch

Stats = dict[str, Tensor]  # Keyed by RLlib's name for each stat, where RLlib has one.

_MAX_LOG_RATIO = 20.0  # Far past any clip threshold, yet its exponential is finite in float32.


@dataclass(frozen=True)
class Coefficients:
    """Holds the loss coefficients that can change during a run."""

    entropy: float
    kl: float = 0.0


def impala_loss(
    batch: Minibatch,
    current: Prediction,
    distribution: Distribution,
    config: Config,
    coefficients: Coefficients,
) -> tuple[Tensor, Stats]:
    """Return IMPALA's loss and its stats. The policy gradient uses V-trace's advantages."""
    outputs = of_valid_steps(current.outputs, batch.valid)
    terms = {
        "policy_loss": -distribution.log_prob(outputs, batch.actions) * batch.advantages,
        "kl": distribution.kl(batch.outputs, outputs.detach()),
        "entropy": distribution.entropy(outputs),
    }
    loss, stats = _total(batch, terms, current.values, config, coefficients)
    return loss, {
        **stats,
        "behaviour_kl": stats["kl"],
        "current_over_behaviour_mean": stats["importance_ratio_mean"],
        "max_current_over_behaviour": stats["max_importance_ratio"],
    }


def appo_loss(
    batch: Minibatch,
    current: Prediction,
    distribution: Distribution,
    config: APPOConfig,
    coefficients: Coefficients,
) -> tuple[Tensor, Stats]:
    """Return APPO's loss, the clipped surrogate of IMPACT (Luo et al. 2020), and its stats."""
    outputs = of_valid_steps(current.outputs, batch.valid)
    log_pi = distribution.log_prob(outputs, batch.actions)
    # min(behaviour / target, 2) * current / behaviour, in logs, where nothing underflows.
    log_ratio = (-batch.log_rho).clamp(max=math.log(2)) + log_pi - batch.action_logp
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
    over_behaviour = (log_pi.detach() - batch.action_logp).clamp(max=_MAX_LOG_RATIO).exp()
    terms = {
        "policy_loss": -torch.minimum(ratio * batch.advantages, clipped * batch.advantages),
        "kl": distribution.kl(
            batch.target_outputs, outputs if coefficients.kl else outputs.detach()
        ),
        "entropy": distribution.entropy(outputs),
        "surrogate_clipped_fraction": (ratio != clipped).float(),
        "behaviour_kl": distribution.kl(batch.outputs, outputs.detach()),
        "current_over_behaviour_mean": over_behaviour,
    }
    loss, stats = _total(batch, terms, current.values, config, coefficients)
    return loss, {
        **stats,
        "target_kl": stats["kl"],
        "max_current_over_behaviour": over_behaviour.where(batch.valid, 0.0).max(),
        "target_over_behaviour_mean": stats["importance_ratio_mean"],
        "max_target_over_behaviour": stats["max_importance_ratio"],
    }


def of_valid_steps(outputs: Tensor, valid: Tensor) -> Tensor:
    """Zero the outputs of invalid steps.

    Masking only the loss terms would be too late: their backward pass would compute 0 * NaN.
    """
    return outputs.where(valid[..., None], 0.0)


def _total(
    batch: Minibatch, terms: Stats, values: Tensor, config: Config, coefficients: Coefficients
) -> tuple[Tensor, Stats]:
    """Add the value loss to `terms`, all [T, B], and weigh their means into one loss."""
    valid, errors = batch.valid, batch.value_targets - values
    rho = batch.log_rho.clamp(max=_MAX_LOG_RATIO).exp()
    terms = {**terms, "vf_loss": 0.5 * errors.square(), "importance_ratio_mean": rho}
    if config.vtrace:  # The margin is for rounding: on-policy, the ratio sits at the default cap.
        capped = rho > config.vtrace_clip_rho_threshold * (1 + 1e-5)
        terms["importance_clipped_fraction"] = capped.float()
    means = _valid_mean(torch.stack(list(terms.values())), valid)
    stats = dict(zip(terms, means.unbind(), strict=True))

    loss = stats["policy_loss"] + config.vf_loss_coeff * stats["vf_loss"]
    loss = loss - coefficients.entropy * stats["entropy"]
    if coefficients.kl:
        loss = loss + coefficients.kl * stats["kl"]

    with torch.no_grad():
        both = torch.stack([errors, batch.value_targets])
        centres = _valid_mean(both, valid)
        unexplained, variance = _valid_mean((both - centres[:, None, None]).square(), valid)
        stats["vf_error_mean"], stats["vf_target_mean"] = centres
        stats["vf_error_var"], stats["vf_target_var"] = unexplained, variance
        stats["vf_explained_var"] = 1 - unexplained / variance
        stats["max_importance_ratio"] = rho.where(valid, 0.0).max()
    return loss, {"total_loss": loss, **stats}


def _valid_mean(terms: Tensor, valid: Tensor) -> Tensor:
    """Average [K, T, B] terms over the valid steps, giving [K]."""
    return terms.where(valid, 0.0).sum((1, 2)) / valid.sum()

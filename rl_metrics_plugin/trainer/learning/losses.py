"""Computes the IMPALA and APPO losses, as pure functions of [T, B] tensors.

Every mean is over the valid steps: those that are not resets or steps of an absent agent.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import APPOConfig, Config
from ..data.fragment import Fragment
from ..models.distributions import Distribution
from ..models.model import Prediction
from .vtrace import Steps, Targets, gae, vtrace

Stats = dict[str, Tensor]  # Keyed by RLlib's name for each stat, where RLlib has one.

_MAX_LOG_RATIO = 20.0  # Far past any clip threshold, yet its exponential is finite in float32.


@dataclass(frozen=True)
class Coefficients:
    """Holds the loss coefficients that can change during a run."""

    entropy: float
    kl: float = 0.0


def impala_loss(
    batch: Fragment[Tensor],
    current: Prediction,
    distribution: Distribution,
    config: Config,
    coefficients: Coefficients,
) -> tuple[Tensor, Stats]:
    """Return IMPALA's loss, a policy gradient with V-trace advantages, and the loss's stats.

    `current` is the trained model's prediction, of shape [T + 1, B].
    """
    outputs = _zero_invalid(current.outputs[:-1], batch)
    log_pi = distribution.log_prob(outputs, batch.actions)
    log_rho = log_pi.detach() - distribution.log_prob(batch.outputs, batch.actions)
    targets = _targets(batch, current.values, log_rho, config)
    terms = {
        "policy_loss": -log_pi * targets.advantages,
        "kl": distribution.kl(batch.outputs, outputs.detach()),
        "entropy": distribution.entropy(outputs),
    }
    return _total_loss(batch, terms, current.values, targets, log_rho, config, coefficients)


def appo_loss(
    batch: Fragment[Tensor],
    current: Prediction,
    target_outputs: Tensor,
    distribution: Distribution,
    config: APPOConfig,
    coefficients: Coefficients,
) -> tuple[Tensor, Stats]:
    """Return APPO's loss, IMPACT's clipped surrogate (Luo et al. 2020), and the loss's stats.

    `target_outputs` come from the target network.
    """
    outputs = _zero_invalid(current.outputs[:-1], batch)
    log_pi = distribution.log_prob(outputs, batch.actions)
    log_behaviour = distribution.log_prob(batch.outputs, batch.actions)
    target_outputs = _zero_invalid(target_outputs, batch)
    log_target = distribution.log_prob(target_outputs, batch.actions)
    log_rho = log_target - log_behaviour
    targets = _targets(batch, current.values, log_rho, config)

    # min(behaviour / target, 2) * current / behaviour, in log space to avoid underflow.
    log_ratio = (-log_rho).clamp(max=math.log(2)) + log_pi - log_behaviour
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
    terms = {
        "policy_loss": -torch.minimum(ratio * targets.advantages, clipped * targets.advantages),
        "kl": distribution.kl(target_outputs, outputs),
        "entropy": distribution.entropy(outputs),
        "surrogate_clipped_fraction": (ratio != clipped).float(),
    }
    return _total_loss(batch, terms, current.values, targets, log_rho, config, coefficients)


def _zero_invalid(outputs: Tensor, batch: Fragment[Tensor]) -> Tensor:
    """Zero the outputs of invalid steps.

    Masking only the loss terms would be too late: their backward pass would compute 0 * NaN, which
    is NaN.
    """
    return outputs.where(batch.valid[..., None], 0.0)


def _targets(batch: Fragment[Tensor], values: Tensor, log_rho: Tensor, config: Config) -> Targets:
    """Return value targets and advantages, from V-trace or, if that is off, from GAE."""
    discounts = config.gamma * ~batch.terminated
    steps = Steps(batch.rewards, values[:-1].detach(), values[1:].detach(), discounts, batch.ended)
    if not config.vtrace:
        return gae(steps, lambda_=config.lambda_)
    return vtrace(
        steps,
        log_rho,
        lambda_=config.lambda_,
        rho_bar=config.vtrace_clip_rho_threshold,
        pg_rho_bar=config.vtrace_clip_pg_rho_threshold,
    )


def _total_loss(
    batch: Fragment[Tensor],
    terms: Stats,
    values: Tensor,
    targets: Targets,
    log_rho: Tensor,
    config: Config,
    coefficients: Coefficients,
) -> tuple[Tensor, Stats]:
    """Add the value loss to `terms`, all [T, B], and return the weighted loss and its stats."""
    valid = batch.valid
    errors = targets.values - values[:-1]
    rho = log_rho.clamp(max=_MAX_LOG_RATIO).exp()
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
        stacked = torch.stack([errors, targets.values])
        centres = _valid_mean(stacked, valid)
        unexplained, variance = _valid_mean((stacked - centres[:, None, None]).square(), valid)
        stats["vf_error_mean"], stats["vf_target_mean"] = centres
        stats["vf_error_var"], stats["vf_target_var"] = unexplained, variance
        # Constant targets leave no variance to explain, so report 0 instead of NaN.
        stats["vf_explained_var"] = (1 - unexplained / variance).where(variance != 0, 0.0)
        stats["max_importance_ratio"] = rho.where(valid, 0.0).max()
    return loss, {"total_loss": loss, **stats}


def _valid_mean(terms: Tensor, valid: Tensor) -> Tensor:
    """Average [K, T, B] terms over the valid steps, giving [K]."""
    return terms.where(valid, 0.0).sum((1, 2)) / valid.sum()

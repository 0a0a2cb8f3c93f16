"""Computes the IMPALA and APPO losses, as pure functions of [T, B] tensors.

A loss is a mean over the valid steps: those that are not resets, padding, or steps of an absent
agent. Only what has a gradient is computed here. `statistics.py` has all that is merely reported.
"""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from rl_metrics_plugin.trainer.config import PolicyConfig
from rl_metrics_plugin.trainer.models.distributions import Distribution
from rl_metrics_plugin.trainer.models.model import Prediction
from rl_metrics_plugin.trainer.sampling.batches import Batch

MAX_LOG_RATIO = 20.0  # Far past any clip threshold, yet its exponential is finite in float32.


@dataclass(frozen=True)
class Coefficients:
    """Holds the loss coefficients that can change during a run."""

    entropy: float
    kl: float = 0.0


def total_loss(
    batch: Batch,
    current: Prediction,
    distribution: Distribution,
    config: PolicyConfig,
    coefficients: Coefficients,
    valid_steps: int,
) -> Tensor:
    """Return the loss of one update. `batch` has its targets."""
    is_invalid = ~batch.valid
    outputs = current.outputs
    # Among shuffled steps only the padding is invalid, and that repeats valid ones.
    if not (config.has_minibatches and len(outputs) == 1):
        outputs = of_valid_steps(outputs, batch.valid)
    if coefficients.entropy:
        log_pi, entropy = distribution.log_prob_and_entropy(outputs, batch["actions"])
    else:
        log_pi = distribution.log_prob(outputs, batch["actions"])
    squared_errors = nn.functional.mse_loss(
        current.values, batch["value_targets"], reduction="none"
    )

    losses = policy_losses(batch, log_pi, config)
    losses = losses.add(squared_errors, alpha=0.5 * config.vf_loss_coeff)
    if coefficients.entropy:
        losses = losses.add(entropy, alpha=-coefficients.entropy)
    if coefficients.kl:
        target_kl = distribution.kl(batch["target_outputs"], outputs)
        losses = losses.add(target_kl, alpha=coefficients.kl)
    if "magnet_outputs" in batch:
        # The regularizer of magnetic mirror descent (Sokota et al. 2023), with a moving magnet.
        # Taken from the magnet to the policy, it still pulls on an action that is very unlikely.
        magnet_kl = distribution.kl(batch["magnet_outputs"], outputs)
        losses = losses.add(magnet_kl, alpha=config.magnet_coeff)
    for extra in current.losses.values():
        losses = losses + extra
    return losses.masked_fill(is_invalid, 0.0).sum() / valid_steps


def policy_losses(batch: Batch, log_pi: Tensor, config: PolicyConfig) -> Tensor:
    """Return IMPALA's policy gradient, or APPO's clipped surrogate, for each step."""
    costs: Tensor = -batch["advantages"]
    if config.algorithm == "IMPALA":
        return log_pi * costs
    ratio = surrogate_ratio(batch, log_pi)
    fixed = ratio.detach()
    clipped = fixed.clamp(1 - config.clip_param, 1 + config.clip_param)
    # The larger of the two losses, chosen so that the backward pass has a single operation.
    is_clipped = (clipped - fixed) * costs > 0
    return clipped.where(is_clipped, ratio) * costs


def surrogate_ratio(batch: Batch, log_pi: Tensor) -> Tensor:
    """Return min(behaviour / target, 2) * current / behaviour, as in IMPACT (Luo et al. 2020).

    It is computed in logs, where nothing underflows. `hardtanh` is a clamp with a shorter backward
    pass.
    """
    log_divisor: Tensor = batch["log_rho"].clamp(min=-math.log(2)) + batch["action_logp"]
    return nn.functional.hardtanh(log_pi - log_divisor, -math.inf, MAX_LOG_RATIO).exp()


def of_valid_steps(outputs: Tensor, valid: Tensor) -> Tensor:
    """Zero the outputs of invalid steps.

    Masking only the loss terms would be too late: their backward pass would compute 0 * NaN.
    """
    return outputs.where(valid[..., None], 0.0)

"""Computes a batch's targets, and the IMPALA and APPO losses, as pure functions of [T, B] tensors.

Every mean is over the valid steps: those that are not resets or steps of an absent agent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rl_metrics_plugin.trainer.config import PolicyConfig
from rl_metrics_plugin.trainer.learning.vtrace import Steps, gae, vtrace
from rl_metrics_plugin.trainer.models.distributions import Distribution
from rl_metrics_plugin.trainer.models.model import Prediction
from rl_metrics_plugin.trainer.sampling.batches import Batch

Stats = dict[str, Tensor]  # By their names under `rl/learner`.

EXTRA_LOSSES = "extra_losses"

_MAX_LOG_RATIO = 20.0  # Far past any clip threshold, yet its exponential is finite in float32.

_SMALLEST_DEVIATION = 1e-6
_OF_SEQUENCES = ("fresh", "source", "ended")  # These mean nothing once steps are shuffled.


@dataclass(frozen=True)
class Coefficients:
    """Holds the loss coefficients that can change during a run."""

    entropy: float
    kl: float = 0.0


def impala_loss(
    batch: Batch,
    current: Prediction,
    distribution: Distribution,
    config: PolicyConfig,
    coefficients: Coefficients,
) -> tuple[Tensor, Stats]:
    """Return IMPALA's loss and its stats. The policy gradient uses V-trace's advantages."""
    outputs = of_valid_steps(current.outputs, batch.valid)
    terms = {
        "policy_loss": -distribution.log_prob(outputs, batch["actions"]) * batch["advantages"],
        "behaviour_kl": distribution.kl(batch["outputs"], outputs.detach()),
        "entropy": distribution.entropy(outputs),
        **_magnet_term(batch, outputs, distribution),
    }
    return _total(batch, terms, current, config, coefficients, "current_over_behaviour")


def appo_loss(
    batch: Batch,
    current: Prediction,
    distribution: Distribution,
    config: PolicyConfig,
    coefficients: Coefficients,
) -> tuple[Tensor, Stats]:
    """Return APPO's loss, the clipped surrogate of IMPACT (Luo et al. 2020), and its stats."""
    outputs = of_valid_steps(current.outputs, batch.valid)
    log_pi = distribution.log_prob(outputs, batch["actions"])
    # min(behaviour / target, 2) * current / behaviour, in logs, where nothing underflows.
    log_ratio = (-batch["log_rho"]).clamp(max=math.log(2)) + log_pi - batch["action_logp"]
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
    over_behaviour = (log_pi.detach() - batch["action_logp"]).clamp(max=_MAX_LOG_RATIO).exp()
    terms = {
        "policy_loss": -torch.minimum(ratio * batch["advantages"], clipped * batch["advantages"]),
        "target_kl": distribution.kl(
            batch["target_outputs"], outputs if coefficients.kl else outputs.detach()
        ),
        "entropy": distribution.entropy(outputs),
        "surrogate_clipped_fraction": (ratio != clipped).float(),
        "behaviour_kl": distribution.kl(batch["outputs"], outputs.detach()),
        "current_over_behaviour_mean": over_behaviour,
        **_magnet_term(batch, outputs, distribution),
    }
    loss, stats = _total(batch, terms, current, config, coefficients, "target_over_behaviour")
    stats["current_over_behaviour_max"] = over_behaviour.where(batch.valid, 0.0).max()
    return loss, stats


def _magnet_term(batch: Batch, outputs: Tensor, distribution: Distribution) -> Stats:
    """The regularizer of magnetic mirror descent (Sokota et al. 2023), with a moving magnet.

    Taken from the magnet to the policy, the KL still pulls on an action whose probability is tiny.
    """
    if "magnet_outputs" not in batch:
        return {}
    return {"magnet_kl": distribution.kl(batch["magnet_outputs"], outputs)}


def of_valid_steps(outputs: Tensor, valid: Tensor) -> Tensor:
    """Zero the outputs of invalid steps.

    Masking only the loss terms would be too late: their backward pass would compute 0 * NaN.
    """
    return outputs.where(valid[..., None], 0.0)


def _total(
    batch: Batch,
    terms: Stats,
    current: Prediction,
    config: PolicyConfig,
    coefficients: Coefficients,
    ratio_name: str,
) -> tuple[Tensor, Stats]:
    """Add the value loss to `terms`, all [T, B], and weigh their means into one loss.

    `ratio_name` says of which two policies V-trace's importance ratio is.
    """
    valid = batch.valid
    errors = batch["value_targets"] - current.values
    rho = batch["log_rho"].clamp(max=_MAX_LOG_RATIO).exp()
    terms = {**terms, "value_loss": 0.5 * errors.square(), f"{ratio_name}_mean": rho}
    if config.vtrace:  # The margin is for rounding: on-policy, the ratio sits at the default cap.
        capped = rho > config.vtrace_clip_rho_threshold * (1 + 1e-5)
        terms["importance_clipped_fraction"] = capped.float()
    extra = {f"{EXTRA_LOSSES}/{name}": loss for name, loss in current.losses.items()}
    terms |= extra
    means = _valid_mean(torch.stack(list(terms.values())), valid)
    stats = dict(zip(terms, means.unbind(), strict=True))

    loss = stats["policy_loss"] + config.vf_loss_coeff * stats["value_loss"]
    loss = loss - coefficients.entropy * stats["entropy"]
    if coefficients.kl:
        loss = loss + coefficients.kl * stats["target_kl"]
    if "magnet_kl" in stats:
        loss = loss + config.magnet_coeff * stats["magnet_kl"]
    for name in extra:
        loss = loss + stats[name]

    with torch.no_grad():
        both = torch.stack([errors, batch["value_targets"]])
        centres = _valid_mean(both, valid)
        unexplained, variance = _valid_mean((both - centres[:, None, None]).square(), valid)
        stats["value_error_mean"], stats["value_target_mean"] = centres
        stats["value_error_var"] = unexplained
        stats["value_target_var"] = variance
        stats["explained_variance"] = 1 - unexplained / variance
        stats[f"{ratio_name}_max"] = rho.where(valid, 0.0).max()
    return loss, {"total_loss": loss, **stats}


def _valid_mean(terms: Tensor, valid: Tensor) -> Tensor:
    """Average [K, T, B] terms over the valid steps, giving [K]."""
    return terms.where(valid, 0.0).sum((1, 2)) / valid.sum()


@torch.no_grad()
def with_targets(
    batch: Batch,
    scaled_rewards: Tensor,
    values: Tensor,
    target_outputs: Tensor,
    distribution: Distribution,
    config: PolicyConfig,
) -> Batch:
    """Return the whole batch with its targets. `values` are [T + 1, B], and the rest [T, B]."""
    valid = batch.valid
    target_outputs = of_valid_steps(target_outputs, valid)
    action_logp = distribution.log_prob(batch["outputs"], batch["actions"])
    log_rho = distribution.log_prob(target_outputs, batch["actions"]) - action_logp
    discounts = config.gamma * ~batch["terminated"]
    steps = Steps(scaled_rewards, values[:-1], values[1:], discounts, batch["ended"])
    if config.vtrace:
        targets = vtrace(
            steps,
            log_rho,
            lambda_=config.lambda_,
            rho_bar=config.vtrace_clip_rho_threshold,
            pg_rho_bar=config.vtrace_clip_pg_rho_threshold,
        )
    else:
        targets = gae(steps, lambda_=config.lambda_)
    steps_only = Batch({name: batch[name] for name in batch if name not in _OF_SEQUENCES})
    return Batch(
        steps_only,
        obs=[leaf[:-1] for leaf in batch["obs"]],
        first=batch["first"][:-1],
        version=batch["version"].expand_as(valid),
        valid=valid,
        target_outputs=target_outputs,  # Of the policy that the targets are for.
        action_logp=action_logp,  # Under the behaviour policy.
        log_rho=log_rho,  # log(target policy / behaviour policy) of the action.
        value_targets=targets.values,
        advantages=targets.advantages,
    )


def standardized(
    advantages: Tensor, valid: Tensor, gather: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the advantages with a mean of 0 and a deviation of 1, and the deviation that they had.

    Both are taken over the valid steps of all towers.
    """
    kept = advantages.where(valid, 0.0).double()
    sums = torch.stack([valid.sum(), kept.sum(), kept.square().sum()])
    count, total, squares = gather(sums).sum(0)
    mean = total / count
    deviation = (squares / count - mean.square()).clamp(min=_SMALLEST_DEVIATION**2).sqrt()
    return torch.div(kept - mean, deviation).float(), deviation

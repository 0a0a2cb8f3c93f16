"""Computes a batch's value targets and advantages, which the losses then take as given."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..config import Config
from ..data.fragment import Fragment
from ..models.distributions import Distribution
from .losses import of_valid_steps
from .minibatches import Minibatch
from .vtrace import Steps, gae, vtrace

_SMALLEST_DEVIATION = 1e-6


@torch.no_grad()
def with_targets(
    batch: Fragment[Tensor],
    scaled_rewards: Tensor,
    values: Tensor,
    target_outputs: Tensor,
    distribution: Distribution,
    config: Config,
) -> Minibatch:
    """Return the whole batch with its targets. `values` are [T + 1, B], and the rest [T, B]."""
    valid = batch.valid
    target_outputs = of_valid_steps(target_outputs, valid)
    action_logp = distribution.log_prob(batch.outputs, batch.actions)
    log_rho = distribution.log_prob(target_outputs, batch.actions) - action_logp
    discounts = config.gamma * ~batch.terminated
    steps = Steps(scaled_rewards, values[:-1], values[1:], discounts, batch.ended)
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
    return Minibatch(
        observations=[leaf[:-1] for leaf in batch.observations],
        first=batch.first[:-1],
        state=batch.state,
        outputs=batch.outputs,
        actions=batch.actions,
        rewards=batch.rewards,
        discounted_returns=batch.discounted_returns,
        terminated=batch.terminated,
        valid=valid,
        version=batch.version.expand_as(valid),
        target_outputs=target_outputs,
        action_logp=action_logp,
        log_rho=log_rho,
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

"""Adds value targets and advantages to a batch, as pure functions of [T, B] tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rl_metrics_plugin.trainer.config import PolicyConfig
from rl_metrics_plugin.trainer.learning.losses import of_valid_steps
from rl_metrics_plugin.trainer.learning.vtrace import Steps, gae, vtrace
from rl_metrics_plugin.trainer.models.distributions import Distribution
from rl_metrics_plugin.trainer.sampling.batches import Batch

_SMALLEST_DEVIATION = 1e-6
_OF_SEQUENCES = ("fresh", "source", "ended")  # These mean nothing once steps are shuffled.


class TargetPolicy(NamedTuple):
    """The policy whose values and advantages are estimated, on one batch."""

    outputs: Tensor
    action_logp: Tensor  # Under the behaviour policy.
    log_rho: Tensor  # log(target policy / behaviour policy) of the action.

    @classmethod
    @torch.no_grad()
    def of(cls, batch: Batch, outputs: Tensor, distribution: Distribution) -> "TargetPolicy":
        outputs = of_valid_steps(outputs, batch.valid)
        action_logp = distribution.log_prob(batch["outputs"], batch["actions"])
        log_rho = distribution.log_prob(outputs, batch["actions"]) - action_logp
        return cls(outputs, action_logp, log_rho)


@torch.no_grad()
def with_targets(
    batch: Batch, scaled_rewards: Tensor, values: Tensor, target: TargetPolicy, config: PolicyConfig
) -> Batch:
    """Return the whole batch with its targets. `values` are [T + 1, B], and the rest [T, B]."""
    valid = batch.valid
    discounts = config.gamma * ~batch["terminated"]
    steps = Steps(scaled_rewards, values[:-1], values[1:], discounts, batch["ended"])
    if config.vtrace:
        targets = vtrace(
            steps,
            target.log_rho,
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
        target_outputs=target.outputs,
        action_logp=target.action_logp,
        log_rho=target.log_rho,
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

"""Computes what is reported of each update, for all updates of an epoch at once.

On a minibatch, an operation costs more to start than to run. So each update only leaves a record of
its forward pass. The records are then stacked, and each statistic is one operation on all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rl_metrics_plugin.trainer.config import PolicyConfig
from rl_metrics_plugin.trainer.learning.losses import (
    MAX_LOG_RATIO,
    of_valid_steps,
    policy_losses,
    surrogate_ratio,
)
from rl_metrics_plugin.trainer.models.distributions import Distribution
from rl_metrics_plugin.trainer.models.model import Prediction
from rl_metrics_plugin.trainer.sampling.batches import Batch

Stats = dict[str, Tensor]  # By their names under `rl/learner`.

EXTRA_LOSSES = "extra_losses"

_COLUMNS = (
    "valid",
    "actions",
    "outputs",
    "action_logp",
    "target_outputs",
    "magnet_outputs",
    "log_rho",
    "advantages",
    "value_targets",
    "version",
)
_STEPS = (-2, -1)  # The axes of time and of the sequence.


class ForwardPass(NamedTuple):
    """What one update has trained on, and what the model has made of it."""

    columns: Batch
    prediction: Prediction
    loss: Tensor
    updates: int  # How many the learner had made before.

    @classmethod
    def of(
        cls, columns: Batch, prediction: Prediction, loss: Tensor, updates: int
    ) -> "ForwardPass":
        """Leave out the observations, which may be large."""
        kept = Batch({name: columns[name] for name in _COLUMNS if name in columns})
        return cls(kept, prediction, loss, updates)


@torch.no_grad()
def statistics(
    passes: Sequence[ForwardPass], distribution: Distribution, config: PolicyConfig
) -> Stats:
    """Return each statistic with one entry for each of `passes`, which have the same shape."""
    first, *later = passes
    batch = first.columns.map(lambda *parts: _stacked(parts), *(each.columns for each in later))
    valid = batch.valid
    predictions = [each.prediction for each in passes]
    outputs = of_valid_steps(_stacked([each.outputs for each in predictions]), valid)
    errors = batch["value_targets"] - _stacked([each.values for each in predictions])
    log_pi, entropy = distribution.log_prob_and_entropy(outputs, batch["actions"])
    lags = [each.updates - each.columns["version"] for each in passes]

    terms = {
        "policy_loss": policy_losses(batch, log_pi, config),
        "value_loss": 0.5 * errors.square(),
        "entropy": entropy,
        "behaviour_kl": distribution.kl(batch["outputs"], outputs),
        "policy_lag": _stacked(lags),
        "value_error_mean": errors,
        "value_target_mean": batch["value_targets"],
    }
    rho = batch["log_rho"].clamp(max=MAX_LOG_RATIO).exp()
    ratios = {"current_over_behaviour": rho}
    if config.algorithm == "APPO":
        current = (log_pi - batch["action_logp"]).clamp(max=MAX_LOG_RATIO).exp()
        ratios = {"current_over_behaviour": current, "target_over_behaviour": rho}
        ratio = surrogate_ratio(batch, log_pi)
        clipped = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
        terms["surrogate_clipped_fraction"] = ratio != clipped
        terms["target_kl"] = distribution.kl(batch["target_outputs"], outputs)
    terms |= {f"{name}_mean": ratio for name, ratio in ratios.items()}
    if config.vtrace:  # The margin is for rounding: on-policy, the ratio sits at the default cap.
        terms["importance_clipped_fraction"] = rho > config.vtrace_clip_rho_threshold * (1 + 1e-5)
    if "magnet_outputs" in batch:
        terms["magnet_kl"] = distribution.kl(batch["magnet_outputs"], outputs)
    for name in first.prediction.losses:
        terms[f"{EXTRA_LOSSES}/{name}"] = _stacked([each.losses[name] for each in predictions])

    stats = {"total_loss": _stacked([each.loss for each in passes]), **_means(terms, valid)}
    squares = {
        f"{name}_var": (terms[f"{name}_mean"] - stats[f"{name}_mean"][:, None, None]).square()
        for name in ("value_error", "value_target")
    }
    stats |= _means(squares, valid)
    stats["explained_variance"] = 1 - stats["value_error_var"] / stats["value_target_var"]
    for name, ratio in ratios.items():
        stats[f"{name}_max"] = ratio.where(valid, 0.0).amax(_STEPS)
    return stats


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(parts)) if parts[1:] else parts[0].detach()[None]


def _means(terms: Stats, valid: Tensor) -> Stats:
    """Average each [K, T, B] term over the valid steps, giving [K]."""
    sums = torch.stack(list(terms.values())).where(valid, 0.0).sum(_STEPS)
    return dict(zip(terms, (sums / valid.sum(_STEPS)).unbind(), strict=True))

"""Builds a learner's optimizer, clips its gradients, and adapts its learning rate."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl_metrics_plugin.trainer.config import PolicyConfig
from rl_metrics_plugin.updates.tensors import Tensors

FIRST_LR = 5e-4
_LOWEST = 1e-5
_FACTOR = 1.5
_TARGET_KL = 0.02  # In nats, for a batch with at least `_MANY_UPDATES`.
_MANY_UPDATES = 40

# On a solved task the KL stays low whatever the rate, and a high rate would unlearn it. So the
# highest rate falls as the run goes on, in a way that needs no budget of steps.
_HIGHEST = 3e-3
_HIGHEST_IN_THE_END = 3e-4
_STEPS_TO_HALF = 250_000

# In units of the deviation of the discounted return. Advantages below this are mostly noise.
_FAINT_ADVANTAGES = 0.05
_LEAST_SHARE = 0.1


def new_optimizer(parameters: list[nn.Parameter], config: PolicyConfig) -> torch.optim.Optimizer:
    """Build Adam or RMSprop. The learner sets the rate before each step."""
    if config.opt_type == "adam":
        adam = torch.optim.Adam(parameters, fused=True)
        adam.register_step_pre_hook(_match_strides)
        return adam
    return torch.optim.RMSprop(
        parameters, alpha=config.decay, eps=config.epsilon, momentum=config.momentum, foreach=True
    )


def _match_strides(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Older fused kernels refuse a gradient whose strides differ, even on an axis of size 1."""
    for parameter in optimizer.param_groups[0]["params"]:
        gradient = parameter.grad
        if gradient is not None and gradient.stride() != parameter.stride():
            parameter.grad = torch.empty_like(parameter).copy_(gradient)


def load_moments(optimizer: torch.optim.Optimizer, saved: Mapping[int, Tensors]) -> None:
    """Load the `state` of a `state_dict()`, and keep the optimizer's own settings.

    Fused kernels need each moment in the memory layout of its parameter, which a stored one may
    lack.
    """
    (group,) = optimizer.param_groups
    state = {}
    for index, entries in saved.items():
        parameter = group["params"][index]
        moments = {"step": entries["step"].to("cpu", copy=True)}
        for name, value in entries.items():
            if name != "step":
                moments[name] = torch.empty_like(parameter).copy_(value)
        if group.get("momentum"):  # It may have been switched on since.
            moments.setdefault("momentum_buffer", torch.zeros_like(parameter))
        state[index] = moments
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def clip_gradients(
    parameters: list[nn.Parameter], limit: float | None, by: str, norm: Tensor | float | None = None
) -> None:
    """Clip gradients in place: by value, by each parameter's norm, or by their global `norm`."""
    if limit is None:
        return
    if by == "value":
        nn.utils.clip_grad_value_(parameters, limit)
    elif by == "norm":
        for parameter in parameters:
            nn.utils.clip_grad_norm_(parameter, limit, foreach=True)
    else:
        assert norm is not None
        scale = limit / (norm + 1e-6)  # As in `clip_grad_norm_`.
        if isinstance(scale, Tensor) or not scale >= 1:  # A norm on a GPU is not waited for.
            gradients = [each.grad for each in parameters if each.grad is not None]
            torch._foreach_mul_(
                gradients, scale.clamp(max=1).float() if isinstance(scale, Tensor) else scale
            )


def adapted_lr(lr: float, kl: float, updates: int, step: int) -> float:
    """Return the next rate, given the KL over a batch's `updates`, at sampled step `step`."""
    target = _TARGET_KL * min(updates / _MANY_UPDATES, 1) ** 0.5
    if kl > 2 * target:
        lr /= _FACTOR
    elif kl < target / 2:
        lr *= _FACTOR
    highest = max(_HIGHEST / (1 + step / _STEPS_TO_HALF), _HIGHEST_IN_THE_END)
    return min(max(lr, _LOWEST), highest)


def damped_lr(lr: float, advantage_deviation: float) -> float:
    """Return the rate for one epoch, which is lower when the advantages are faint.

    Standardizing blows them up to full size, and epochs on that noise make a good policy drift.
    """
    if not advantage_deviation < _FAINT_ADVANTAGES:  # NaN too.
        return lr
    return max(lr * max(advantage_deviation / _FAINT_ADVANTAGES, _LEAST_SHARE), _LOWEST)

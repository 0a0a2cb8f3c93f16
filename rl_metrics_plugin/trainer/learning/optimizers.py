"""Implements Adam and RMSprop on PyTorch's functional optimizers, and gradient clipping.

Building a `torch.optim.Optimizer` imports PyTorch's compiler, which takes as long as importing
PyTorch, so this module avoids that class. The state has the same layout as in `torch.optim`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from rl_metrics_plugin.trainer.config import PolicyConfig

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


class Optimizer:
    """Applies Adam or RMSprop, as `config.opt_type` says, to a list of parameters."""

    def __init__(self, parameters: list[nn.Parameter], config: PolicyConfig) -> None:
        self.lr = config.lr or 0.0  # The learner sets it before each step.
        self.state: dict[int, dict[str, Tensor]] = {}  # By index, once a parameter has a gradient.
        self._parameters = parameters
        self._config = config
        self._is_adam = config.opt_type == "adam"
        with_momentum = ("momentum_buffer",) if config.momentum else ()
        self._moments = (
            ("exp_avg", "exp_avg_sq") if self._is_adam else ("square_avg", *with_momentum)
        )

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update every parameter that has a gradient."""
        parameters: list[Tensor] = []
        gradients = []
        states = []
        for index, parameter in enumerate(self._parameters):
            gradient = parameter.grad
            if gradient is not None:
                parameters.append(parameter)
                if gradient.stride() != parameter.stride():  # Older fused kernels refuse that,
                    gradient = torch.empty_like(parameter).copy_(gradient)  # even on a size of 1.
                gradients.append(gradient)
                states.append(self.state.get(index) or self._start(index, {}))

        def state_of(name: str) -> list[Tensor]:
            return [state[name] for state in states if name in state]

        config = self._config
        options: dict[str, Any] = {"lr": self.lr, "weight_decay": 0.0, "maximize": False}
        state: tuple[list[Tensor], list[Tensor], list[Tensor], list[Tensor]]
        if self._is_adam:
            state = state_of("exp_avg"), state_of("exp_avg_sq"), [], state_of("step")
            options |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            adam(parameters, gradients, *state, fused=True, **options)
        else:
            state = state_of("square_avg"), [], state_of("momentum_buffer"), state_of("step")
            options |= {"alpha": config.decay, "eps": config.epsilon, "momentum": config.momentum}
            rmsprop(parameters, gradients, *state, foreach=True, centered=False, **options)

    def _start(self, index: int, saved: dict[str, Tensor]) -> dict[str, Tensor]:
        """Create and return one parameter's state from `saved`. Missing entries start at 0.

        The step count is on the parameter's device only for Adam, whose step is fused.
        """
        parameter = self._parameters[index]
        state = {name: torch.zeros_like(parameter) for name in self._moments}
        state["step"] = torch.zeros((), device=parameter.device if self._is_adam else "cpu")
        for name in state.keys() & saved.keys():
            state[name].copy_(saved[name])
        self.state[index] = state
        return state

    def load(self, state: dict[int, dict[str, Tensor]]) -> None:
        """Replace the optimizer's state with a copy of `state`."""
        self.state = {}
        for index, saved in state.items():
            self._start(index, saved)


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

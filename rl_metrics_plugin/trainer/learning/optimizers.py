"""Implements Adam and RMSprop on PyTorch's functional optimizers, and gradient clipping.

Building a `torch.optim.Optimizer` imports PyTorch's compiler, which takes as long as importing
PyTorch, so this module avoids that class. The state has the same layout as in `torch.optim`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from ..config import Config


class Optimizer:
    """Applies Adam or RMSprop, as `config.opt_type` says, to a list of parameters."""

    def __init__(self, parameters: list[nn.Parameter], config: Config) -> None:
        self.lr = config.lr or 0.0  # The learner sets it before each step.
        self.state: dict[int, dict[str, Tensor]] = {}  # By index, once a parameter has a gradient.
        self._parameters, self._config = parameters, config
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
        gradients, states = [], []
        for index, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is not None:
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

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state, "param_groups": [{"lr": self.lr}]}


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

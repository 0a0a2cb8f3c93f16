"""Adam and RMSprop, on PyTorch's functional forms of them, and gradient clipping.

Building a `torch.optim.Optimizer` imports PyTorch's compiler, which takes as long as importing
PyTorch. The state has the same layout as theirs.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from ..config import Config


class Optimizer:
    def __init__(self, parameters: list[nn.Parameter], config: Config) -> None:
        self.lr = config.lr
        self.state: dict[int, dict[str, Tensor]] = {}  # By parameter, from its first gradient on.
        self._parameters, self._config = parameters, config
        self._is_adam = config.opt_type == "adam"
        with_momentum = ("momentum_buffer",) if config.momentum else ()
        self._moments = (
            ("exp_avg", "exp_avg_sq") if self._is_adam else ("square_avg", *with_momentum)
        )

    def zero_grad(self) -> None:
        for weights in self._parameters:
            weights.grad = None

    @torch.no_grad()
    def step(self) -> None:
        weights: list[Tensor] = []
        gradients, states = [], []
        for index, each in enumerate(self._parameters):
            if (gradient := each.grad) is not None:
                weights.append(each)
                gradients.append(gradient)
                states.append(self.state.get(index) or self._start(index, {}))

        def of(name: str) -> list[Tensor]:
            return [state[name] for state in states if name in state]

        config = self._config
        shared: dict[str, Any] = {"lr": self.lr, "weight_decay": 0.0, "maximize": False}
        state: tuple[list[Tensor], list[Tensor], list[Tensor], list[Tensor]]
        if self._is_adam:
            state = of("exp_avg"), of("exp_avg_sq"), [], of("step")
            shared |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            adam(weights, gradients, *state, fused=True, **shared)
        else:
            state = of("square_avg"), [], of("momentum_buffer"), of("step")
            shared |= {"alpha": config.decay, "eps": config.epsilon, "momentum": config.momentum}
            rmsprop(weights, gradients, *state, foreach=True, centered=False, **shared)

    def _start(self, index: int, saved: dict[str, Tensor]) -> dict[str, Tensor]:
        """What `saved` lacks starts at 0. Only a fused step is counted on the device."""
        weights = self._parameters[index]
        state = {name: torch.zeros_like(weights) for name in self._moments}
        state["step"] = torch.zeros((), device=weights.device if self._is_adam else "cpu")
        for name in state.keys() & saved.keys():
            state[name].copy_(saved[name])
        self.state[index] = state
        return state

    def load(self, state: dict[int, dict[str, Tensor]]) -> None:
        self.state = {}
        for index, saved in state.items():
            self._start(index, saved)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state, "param_groups": [{"lr": self.lr}]}


def clip_gradients(parameters: list[nn.Parameter], limit: float | None, by: str) -> None:
    if limit is None:
        return
    if by == "value":
        nn.utils.clip_grad_value_(parameters, limit)
    else:
        for group in [parameters] if by == "global_norm" else parameters:
            nn.utils.clip_grad_norm_(group, limit, foreach=True)

"""Builds a learner's optimizer, clips its gradients, and adapts its learning rate."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from rl_metrics_plugin.trainer.config import PolicyConfig
from rl_metrics_plugin.updates.tensors import Tensors

States = list[dict[str, Tensor]]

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
# IMPALA's loss has no clip. At a higher rate, a few noisy updates can make a good discrete policy
# collapse. A Gaussian one needs the higher rate, or it settles for a poor way of moving.
_HIGHEST_OF_DISCRETE_IMPALA = 1.2e-3

# In units of the deviation of the discounted return. Advantages below this are mostly noise.
_FAINT_ADVANTAGES = 0.05
_LEAST_SHARE = 0.1


class Optimizer:
    """Adam or RMSprop, on PyTorch's functions for them. Its `state` is that of `torch.optim`.

    PyTorch's classes import its compiler, which takes longer than a short run trains.
    """

    def __init__(self, parameters: list[nn.Parameter], config: PolicyConfig) -> None:
        self.state: dict[int, dict[str, Tensor]] = {}  # By the index of the parameter.
        self._parameters = parameters
        self._config = config
        self._is_adam = config.opt_type == "adam"
        self._moments = ["exp_avg", "exp_avg_sq"]
        if not self._is_adam:
            self._moments = ["square_avg", "momentum_buffer"] if config.momentum else ["square_avg"]

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr: Tensor | float) -> None:
        """Move each parameter that has a gradient. A rate on a GPU need not come to the host."""
        weights: list[Tensor] = []
        gradients = []
        states = []
        for index, parameter in enumerate(self._parameters):
            gradient = parameter.grad
            if gradient is None:
                continue
            # Older fused kernels refuse other strides, even on an axis of size 1.
            if gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            if index not in self.state:
                self.state[index] = self._state_for(parameter, {})
            weights.append(parameter)
            gradients.append(gradient)
            states.append(self.state[index])
        if weights:
            take_step = self._adam if self._is_adam else self._rmsprop
            take_step(weights, gradients, states, lr)

    def _adam(
        self, weights: list[Tensor], gradients: list[Tensor], states: States, lr: Tensor | float
    ) -> None:
        adam(
            weights,
            gradients,
            exp_avgs=[each["exp_avg"] for each in states],
            exp_avg_sqs=[each["exp_avg_sq"] for each in states],
            max_exp_avg_sqs=[],
            state_steps=[each["step"] for each in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def _rmsprop(
        self, weights: list[Tensor], gradients: list[Tensor], states: States, lr: Tensor | float
    ) -> None:
        config = self._config
        rmsprop(
            weights,
            gradients,
            square_avgs=[each["square_avg"] for each in states],
            grad_avgs=[],
            momentum_buffer_list=[each["momentum_buffer"] for each in states if config.momentum],
            state_steps=[each["step"] for each in states],
            foreach=True,
            lr=float(lr),
            alpha=config.decay,
            eps=config.epsilon,
            weight_decay=0.0,
            momentum=config.momentum,
            centered=False,
        )

    def load_state(self, saved: Mapping[int, Tensors]) -> None:
        self.state = {
            index: self._state_for(self._parameters[index], own) for index, own in saved.items()
        }

    def _state_for(self, parameter: Tensor, saved: Tensors) -> dict[str, Tensor]:
        """Fused kernels need each moment in its parameter's layout, which a stored one may lack."""
        device = parameter.device if self._is_adam else "cpu"
        state = {"step": torch.zeros((), dtype=torch.float32, device=device)}
        state |= {name: torch.zeros_like(parameter) for name in self._moments}
        for name in state.keys() & saved.keys():  # Momentum may have been switched on since.
            state[name].copy_(saved[name])
        return state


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
        excess = _excess(norm, limit)
        if isinstance(excess, Tensor) or excess != 1:  # A norm on a GPU is not waited for.
            gradients = [each.grad for each in parameters if each.grad is not None]
            torch._foreach_div_(gradients, excess.float() if isinstance(excess, Tensor) else excess)


def _excess(norm: Tensor | float, limit: float) -> Tensor | float:
    """Return what clipping divides by. It is NaN if the norm is."""
    ratio = norm / limit
    return ratio.clamp(min=1) if isinstance(ratio, Tensor) else max(ratio, 1.0)


def norm_after_clipping(config: PolicyConfig, norm: Tensor | float) -> Tensor | float | None:
    """Return the global norm that clipping leaves, or None if it would have to be measured."""
    if config.grad_clip is None:
        return norm
    return norm / _excess(norm, config.grad_clip) if config.grad_clip_by == "global_norm" else None


def adapted_lr(
    lr: float, kl: float, updates: int, step: int, *, is_discrete_impala: bool = False
) -> float:
    """Return the next rate, given the KL over a batch's `updates`, at sampled step `step`."""
    target = _TARGET_KL * min(updates / _MANY_UPDATES, 1) ** 0.5
    if kl > 2 * target:
        lr /= _FACTOR
    elif kl < target / 2:
        lr *= _FACTOR
    highest = max(_HIGHEST / (1 + step / _STEPS_TO_HALF), _HIGHEST_IN_THE_END)
    if is_discrete_impala:
        highest = min(highest, _HIGHEST_OF_DISCRETE_IMPALA)
    return min(max(lr, _LOWEST), highest)


def damped_lr(lr: float, advantage_deviation: Tensor) -> Tensor:
    """Return the rate for one epoch, which is lower when the advantages are faint.

    Standardizing blows them up to full size, and epochs on that noise make a good policy drift.
    """
    share = (advantage_deviation / _FAINT_ADVANTAGES).nan_to_num(1.0).clamp(_LEAST_SHARE, 1)
    return (lr * share).clamp(min=_LOWEST)

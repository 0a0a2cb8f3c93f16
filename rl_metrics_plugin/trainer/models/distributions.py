"""Defines action distributions, as functions of the network's outputs.

`outputs` are [..., num_outputs]. Sampling uses NumPy, which is faster than PyTorch on the small
arrays of one step. The functions that the loss needs use PyTorch.
"""

import math
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_metrics_plugin.common.nested import Array

_LOG_2PI = math.log(2 * math.pi)


class Distribution(Protocol):
    """Samples and scores actions. `to_env` converts sampled actions to the environment's form."""

    num_outputs: int

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array: ...
    def mode(self, outputs: Array) -> Array: ...
    def to_env(self, actions: Array) -> Array: ...
    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor: ...
    def entropy(self, outputs: Tensor) -> Tensor: ...
    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor: ...


def distribution_for(space: spaces.Space[Any]) -> Distribution:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Gaussian(space)
    raise ValueError(
        f"The action space must be Discrete, MultiDiscrete or a Box of floats, not {space}."
    )


class Categorical:
    """Models a Discrete action space. The outputs are logits."""

    def __init__(self, n: int, start: int = 0) -> None:
        self.num_outputs, self._start = n, start

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        return self.mode(outputs + rng.gumbel(size=outputs.shape))

    def mode(self, outputs: Array) -> Array:
        actions: Array = outputs.argmax(-1)
        return actions

    def to_env(self, actions: Array) -> Array:
        return actions + self._start

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return _log_softmax(outputs).gather(0, actions[None])[0]

    def entropy(self, outputs: Tensor) -> Tensor:
        log_p = _log_softmax(outputs)
        return -(log_p.exp() * log_p).sum(0)

    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor:
        log_p = _log_softmax(p_outputs)
        return (log_p.exp() * (log_p - _log_softmax(q_outputs))).sum(0)


def _log_softmax(logits: Tensor) -> Tensor:
    """Return the log-probabilities of [..., n] logits, with the action axis first: [n, ...].

    With few actions, PyTorch is three times slower along the last axis. The result is finite even
    for an action that is masked with -inf, so that 0 * log 0 comes out as 0.
    """
    return logits.movedim(-1, 0).log_softmax(0).clamp(min=-1e9)


class MultiCategorical:
    """Models a MultiDiscrete action space as independent categoricals.

    The logits of the categoricals lie side by side in the outputs, and actions are [..., parts].
    """

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        self._space = space
        ends = np.cumsum(space.nvec.ravel()).tolist()
        self._slices = [slice(*bounds) for bounds in zip([0, *ends], ends, strict=False)]
        self._part = Categorical(0)
        self.num_outputs: int = ends[-1]

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        return self.mode(outputs + rng.gumbel(size=outputs.shape))

    def mode(self, outputs: Array) -> Array:
        return np.stack([outputs[..., part].argmax(-1) for part in self._slices], -1)

    def to_env(self, actions: Array) -> Array:
        shifted: Array = actions.reshape(-1, *self._space.shape) + self._space.start
        return shifted.astype(self._space.dtype)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        parts = zip(self._slices, actions.unbind(-1), strict=True)
        return _sum([self._part.log_prob(outputs[..., part], action) for part, action in parts])

    def entropy(self, outputs: Tensor) -> Tensor:
        return _sum([self._part.entropy(outputs[..., part]) for part in self._slices])

    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor:
        return _sum([self._part.kl(p_outputs[..., s], q_outputs[..., s]) for s in self._slices])


def _sum(terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).sum(0)


class Gaussian:
    """Models a Box action space as a diagonal Gaussian.

    The outputs are the means, then the log standard deviations. On a bounded axis, the actions -1
    and 1 map to the axis's bounds.
    """

    def __init__(self, space: spaces.Box) -> None:
        self._space = space
        self._size = math.prod(space.shape)
        self.num_outputs = 2 * self._size
        bounded = (space.low > -1e10) & (space.high < 1e10)  # float32's limits count as no bound.
        low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
        self._centre, self._radius = low / 2 + high / 2, high / 2 - low / 2

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        mean, log_std = outputs[..., : self._size], outputs[..., self._size :]
        actions: Array = mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32)
        return actions

    def mode(self, outputs: Array) -> Array:
        return outputs[..., : self._size]

    def to_env(self, actions: Array) -> Array:
        scaled: Array = self._centre + self._radius * actions.reshape(-1, *self._space.shape)
        return scaled.clip(self._space.low, self._space.high).astype(self._space.dtype)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = outputs.chunk(2, -1)
        z = (actions - mean) * (-log_std).exp()
        return -(0.5 * z.square() + log_std + 0.5 * _LOG_2PI).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (outputs[..., self._size :] + 0.5 * (1 + _LOG_2PI)).sum(-1)

    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor:
        (p_mean, p_log_std), (q_mean, q_log_std) = p_outputs.chunk(2, -1), q_outputs.chunk(2, -1)
        log_ratio = p_log_std - q_log_std
        z = (p_mean - q_mean) * (-q_log_std).exp()
        return (0.5 * ((2 * log_ratio).exp() + z.square() - 1) - log_ratio).sum(-1)

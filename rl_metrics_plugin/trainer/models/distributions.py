"""Defines action distributions, as functions of the network's outputs.

`outputs` are [..., num_outputs]. Sampling uses NumPy, which is faster than PyTorch on the small
arrays of one step. The functions that the loss needs use PyTorch.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
import tree
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.common.action_masks import num_choices
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.envs.spaces import nested_parts

_LOG_2PI = math.log(2 * math.pi)


class Distribution(Protocol):
    """Samples and scores actions. `to_env` converts sampled actions to the environment's form.

    `greedy` is `to_env` of the `mode`, in PyTorch, so that it can be exported.
    """

    num_outputs: int
    num_log_stds: int = 0  # The last outputs are a Gaussian's log standard deviations.
    choices: Sequence[slice] = ()  # The logits of each discrete part of the action.
    mask_order: list[int] | None = None  # Each logit's entry in a flat mask, if the orders differ.

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array: ...
    def mode(self, outputs: Array) -> Array: ...
    def to_env(self, actions: Array) -> Any: ...
    def greedy(self, outputs: Tensor) -> Any: ...
    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor: ...
    def entropy(self, outputs: Tensor) -> Tensor: ...
    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor: ...

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return self.log_prob(outputs, actions), self.entropy(outputs)


def distribution_for(space: spaces.Space[Any]) -> Distribution:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Gaussian(space)
    if isinstance(space, spaces.MultiBinary):
        return MultiCategorical(spaces.MultiDiscrete(np.full(space.shape, 2), np.int8))
    if isinstance(space, spaces.Tuple | spaces.Dict) and len(space):
        return Composite(space)
    raise ValueError(
        "The action space must be Discrete, MultiDiscrete, MultiBinary, a Box of floats,"
        f" or a Tuple or Dict of those, not {space}."
    )


def masked_like(outputs: Tensor, behaviour: Tensor) -> Tensor:
    """Mask the actions that were masked for the behaviour policy, whose logits are -inf there.

    `outputs` may have one more time step, which is only bootstrapped from.
    """
    masked = behaviour == -math.inf
    if len(outputs) > len(masked):
        masked = torch.cat([masked, masked.new_zeros(1, *masked.shape[1:])])
    return outputs.masked_fill(masked, -math.inf)


class Categorical(Distribution):
    """Models a Discrete action space. The outputs are logits."""

    def __init__(self, n: int, start: int = 0) -> None:
        self.num_outputs = n
        self.choices = [slice(0, n)]
        self._start = start

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        return self.mode(outputs + rng.gumbel(size=outputs.shape))

    def mode(self, outputs: Array) -> Array:
        actions: Array = outputs.argmax(-1)
        return actions

    def to_env(self, actions: Array) -> Array:
        return actions + self._start

    def greedy(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1) + self._start

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return _picked(_log_softmax(outputs), actions)

    def entropy(self, outputs: Tensor) -> Tensor:
        return _entropy(_log_softmax(outputs))

    def log_prob_and_entropy(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_p = _log_softmax(outputs)
        return _picked(log_p, actions), _entropy(log_p)

    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor:
        log_p = _log_softmax(p_outputs)
        return (log_p.exp() * (log_p - _log_softmax(q_outputs))).sum(0)


def _log_softmax(logits: Tensor) -> Tensor:
    """Return the log-probabilities of [..., n] logits, with the action axis first: [n, ...].

    With few actions, PyTorch is three times slower along the last axis. The result is finite even
    for an action that is masked with -inf, so that 0 * log 0 comes out as 0. `hardtanh` is a clamp
    with a shorter backward pass.
    """
    return nn.functional.hardtanh(logits.movedim(-1, 0).log_softmax(0), -1e9, math.inf)


def _picked(log_p: Tensor, actions: Tensor) -> Tensor:
    return log_p.gather(0, actions[None]).squeeze(0)


def _entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(0)


class MultiCategorical(Distribution):
    """Models a MultiDiscrete action space as independent categoricals.

    The logits of the categoricals lie side by side in the outputs, and actions are [..., parts].
    """

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        self._space = space
        ends = np.cumsum(space.nvec.ravel()).tolist()
        self.choices = [slice(*bounds) for bounds in zip([0, *ends], ends, strict=False)]
        self._part = Categorical(0)
        self.num_outputs = ends[-1]

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        return self.mode(outputs + rng.gumbel(size=outputs.shape))

    def mode(self, outputs: Array) -> Array:
        return np.stack([outputs[..., part].argmax(-1) for part in self.choices], -1)

    def to_env(self, actions: Array) -> Array:
        shifted: Array = actions.reshape(-1, *self._space.shape) + self._space.start
        return shifted.astype(self._space.dtype)

    def greedy(self, outputs: Tensor) -> Tensor:
        start = torch.tensor(self._space.start, device=outputs.device)
        actions = torch.stack([outputs[..., part].argmax(-1) for part in self.choices], -1)
        return (actions.reshape(-1, *self._space.shape) + start).to(start.dtype)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        parts = zip(self.choices, actions.unbind(-1), strict=True)
        return _sum([self._part.log_prob(outputs[..., part], action) for part, action in parts])

    def entropy(self, outputs: Tensor) -> Tensor:
        return _sum([self._part.entropy(outputs[..., part]) for part in self.choices])

    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor:
        return _sum([self._part.kl(p_outputs[..., s], q_outputs[..., s]) for s in self.choices])


def _sum(terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).sum(0)


class Gaussian(Distribution):
    """Models a Box action space as a diagonal Gaussian.

    The outputs are the means, then the log standard deviations. On a bounded axis, the actions -1
    and 1 map to the axis's bounds.
    """

    def __init__(self, space: spaces.Box) -> None:
        self._space = space
        self._size = math.prod(space.shape)
        self.num_outputs = 2 * self._size
        self.num_log_stds = self._size
        bounded = (space.low > -1e10) & (space.high < 1e10)  # float32's limits count as no bound.
        low = np.where(bounded, space.low, -1.0)
        high = np.where(bounded, space.high, 1.0)
        self._centre = low / 2 + high / 2
        self._radius = high / 2 - low / 2

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        mean = outputs[..., : self._size]
        log_std = outputs[..., self._size :]
        actions: Array = mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32)
        return actions

    def mode(self, outputs: Array) -> Array:
        return outputs[..., : self._size]

    def to_env(self, actions: Array) -> Array:
        scaled: Array = self._centre + self._radius * actions.reshape(-1, *self._space.shape)
        return scaled.clip(self._space.low, self._space.high).astype(self._space.dtype)

    def greedy(self, outputs: Tensor) -> Tensor:
        arrays = self._centre, self._radius, self._space.low, self._space.high
        centre, radius, low, high = (
            torch.tensor(np.asarray(array, self._space.dtype), device=outputs.device)
            for array in arrays
        )
        means = outputs[..., : self._size].reshape(-1, *self._space.shape).to(low.dtype)
        return (centre + radius * means).maximum(low).minimum(high)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = outputs.chunk(2, -1)
        z = (actions - mean) * (-log_std).exp()
        return -0.5 * _LOG_2PI * self._size - log_std.add(z * z, alpha=0.5).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (outputs[..., self._size :] + 0.5 * (1 + _LOG_2PI)).sum(-1)

    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor:
        (p_mean, p_log_std) = p_outputs.chunk(2, -1)
        (q_mean, q_log_std) = q_outputs.chunk(2, -1)
        log_ratio = p_log_std - q_log_std
        z = (p_mean - q_mean) * (-q_log_std).exp()
        return (0.5 * ((2 * log_ratio).exp() + z.square() - 1) - log_ratio).sum(-1)


def _mask_order(space: spaces.Tuple | spaces.Dict) -> list[int] | None:
    """A mask follows the order of a Dict space, whereas the logits follow its sorted keys."""
    positions = itertools.count()

    def entries(part: Any) -> Any:
        if isinstance(part, spaces.Dict):
            return {key: entries(inner) for key, inner in part.items()}
        if isinstance(part, spaces.Tuple):
            return [entries(inner) for inner in part]
        return list(itertools.islice(positions, num_choices(part)))

    order: list[int] = tree.flatten(entries(space))
    return None if order == sorted(order) else order


class Composite(Distribution):
    """Models a Tuple or Dict action space, whose parts are independent.

    The outputs are the logits of all discrete parts, then the means of all continuous parts, and
    then their log standard deviations. Actions are the parts' numbers side by side, as floats.
    """

    def __init__(self, space: spaces.Tuple | spaces.Dict) -> None:
        self._structure = nested_parts(space)
        self._parts = [distribution_for(leaf) for leaf in tree.flatten(self._structure)]
        self.num_outputs = sum(part.num_outputs for part in self._parts)
        self.num_log_stds = sum(part.num_log_stds for part in self._parts)
        self._spans = []  # For each part: where its logits are, or its means and its deviations.
        logit = 0
        mean = self.num_outputs - 2 * self.num_log_stds
        for part in self._parts:
            if size := part.num_log_stds:
                starts = (mean, mean + self.num_log_stds)
                mean = mean + size
                self._spans.append([slice(start, start + size) for start in starts])
            else:
                self._spans.append([slice(logit, logit := logit + part.num_outputs)])
        self.choices = [
            slice(own[0].start + choices.start, own[0].start + choices.stop)
            for part, own in zip(self._parts, self._spans, strict=True)
            for choices in part.choices
        ]
        self.mask_order = _mask_order(space)
        self._examples = [part.mode(np.zeros(part.num_outputs, np.float32)) for part in self._parts]
        self._ends = np.cumsum([np.size(example) for example in self._examples]).tolist()

    def _split(self, outputs: Any) -> list[tuple[Distribution, Any]]:
        join: Any = torch.cat if isinstance(outputs, Tensor) else np.concatenate
        own = (join([outputs[..., span] for span in spans], -1) for spans in self._spans)
        return list(zip(self._parts, own, strict=True))

    def _join(self, actions: list[Array], rows: tuple[int, ...]) -> Array:
        return np.concatenate([part.reshape(*rows, -1) for part in actions], -1, dtype=np.float32)

    def _parts_of(self, actions: Any) -> list[Any]:
        """Cut joined actions into each part's, in that part's own shape."""
        bounds = zip([0, *self._ends], self._ends, self._examples, strict=False)
        return [
            actions[..., a:b] if np.ndim(example) else actions[..., a] for a, b, example in bounds
        ]

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        drawn = [part.sample(own, rng) for part, own in self._split(outputs)]
        return self._join(drawn, outputs.shape[:-1])

    def mode(self, outputs: Array) -> Array:
        return self._join(
            [part.mode(own) for part, own in self._split(outputs)], outputs.shape[:-1]
        )

    def to_env(self, actions: Array) -> Any:
        pairs = zip(self._parts, self._parts_of(actions), strict=True)
        leaves = [
            part.to_env(own if part.num_log_stds else own.astype(np.int64)) for part, own in pairs
        ]
        return tree.unflatten_as(self._structure, leaves)

    def greedy(self, outputs: Tensor) -> Any:
        leaves = [part.greedy(own) for part, own in self._split(outputs)]
        return tree.unflatten_as(self._structure, leaves)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        pairs = zip(self._split(outputs), self._parts_of(actions), strict=True)
        return _sum(
            [part.log_prob(own, x if part.num_log_stds else x.long()) for (part, own), x in pairs]
        )

    def entropy(self, outputs: Tensor) -> Tensor:
        return _sum([part.entropy(own) for part, own in self._split(outputs)])

    def kl(self, p_outputs: Tensor, q_outputs: Tensor) -> Tensor:
        pairs = zip(self._split(p_outputs), self._split(q_outputs), strict=True)
        return _sum([part.kl(p, q) for (part, p), (_, q) in pairs])

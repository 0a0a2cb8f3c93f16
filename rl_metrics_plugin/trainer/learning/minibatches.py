"""Cuts a batch into shuffled minibatches, in the same way however many towers share it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.nested import Array

from .collectives import Collectives


@dataclass(frozen=True)
class Minibatch:
    """All that a loss reads, as [T, B, ...]: B sequences of T steps, with their targets.

    It may be a whole batch. Without an LSTM, a shuffled one has sequences of a single step.
    """

    observations: list[Tensor]
    first: Tensor  # The observation begins an episode.
    state: Tensor  # [1, B, state_size]: the LSTM's state before the first step.
    outputs: Tensor  # Of the behaviour policy.
    actions: Tensor
    rewards: Tensor  # Before they are scaled. Only rules and diagnostics read these three.
    discounted_returns: Tensor
    terminated: Tensor
    valid: Tensor
    version: Tensor  # The behaviour policy's update count.
    target_outputs: Tensor  # Of the policy that the targets are for: APPO's target network.
    action_logp: Tensor  # Under the behaviour policy.
    log_rho: Tensor  # log(target policy / behaviour policy) of the action.
    value_targets: Tensor
    advantages: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Minibatch":
        """Return a minibatch with `function` applied to every tensor."""
        rest: Any = (function(getattr(self, field.name)) for field in _TENSORS)
        return Minibatch(list(map(function, self.observations)), *rest)


_TENSORS = fields(Minibatch)[1:]


class Shuffler:
    """Deals out the units of one batch: its valid steps, or with an LSTM its whole columns.

    Every tower shuffles the units of all towers with the same seed, and keeps those that it holds.
    So each minibatch has the same steps on several towers as on one.
    """

    def __init__(self, valid: Array, size: int, group: Collectives, *, by_column: bool) -> None:
        """`valid` is this tower's [T, B] mask, and `size` the wanted steps per minibatch."""
        self._by_column, self._device = by_column, group.device
        self._steps = valid.sum(0) if by_column else valid.ravel()  # The valid ones of each unit.
        # Towers hold consecutive columns. Counted column by column, their units follow each other.
        order = np.arange(valid.size).reshape(valid.shape).T.ravel()
        self._units = self._steps.nonzero()[0] if by_column else order[valid.T.ravel()]
        counts = np.array([[len(self._units), valid.sum()]])
        if group.size > 1:
            counts = group.gather(torch.tensor(counts[0], device=group.device)).cpu().numpy()
        self._offset, (self._total, steps) = counts[: group.rank, 0].sum(), counts.sum(0).tolist()
        self.count: int = max(1, min(round(steps / size), self._total))

    def deal(self, rng: np.random.Generator) -> list[tuple[Tensor, int]]:
        """Return this tower's units in each minibatch of one epoch, with their valid steps."""
        dealt = []
        for places in np.array_split(rng.permutation(self._total) - self._offset, self.count):
            units = self._units[places[(places >= 0) & (places < len(self._units))]]
            on_device = torch.from_numpy(units).to(self._device, non_blocking=True)
            dealt.append((on_device, int(self._steps[units].sum())))
        return dealt

    def as_units(self, tensor: Tensor) -> Tensor:
        """Reshape [T, B, ...] so that axis 1 counts units. An unused tensor is empty."""
        if self._by_column:
            return tensor
        if not tensor.numel():
            return tensor.new_empty(1, len(self._steps), 0)
        return tensor.flatten(0, 1)[None]

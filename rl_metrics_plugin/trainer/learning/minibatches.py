"""Cuts a batch into shuffled minibatches, in the same way however many towers share it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.learning.collectives import Collectives, RecordedGather
from rl_metrics_plugin.trainer.sampling.batches import Batch
from rl_metrics_plugin.updates.update import WholeBatch


class Shuffler:
    """Deals out the units of one batch: its valid steps, or with an LSTM its whole sequences.

    Every tower shuffles the units of all towers with the same seed, and keeps those that it holds.
    So each minibatch has the same steps on several towers as on one.
    """

    def __init__(self, valid: Array, size: int, group: Collectives, *, by_sequence: bool) -> None:
        """`valid` is this tower's [T, B] mask, and `size` the wanted steps per minibatch."""
        self._by_sequence = by_sequence
        self._device = group.device
        self._steps = valid.sum(0) if by_sequence else valid.ravel()  # The valid ones of each unit.
        # Towers hold consecutive sequences, so their units are consecutive too.
        order = np.arange(valid.size).reshape(valid.shape).T.ravel()
        self._units = self._steps.nonzero()[0] if by_sequence else order[valid.T.ravel()]
        counts = np.array([[len(self._units), valid.sum()]])
        if group.size > 1:
            counts = group.gather(torch.tensor(counts[0], device=group.device)).cpu().numpy()
        self._offset = counts[: group.rank, 0].sum()
        (self._total, steps) = counts.sum(0).tolist()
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
        if self._by_sequence:
            return tensor
        if not tensor.numel():
            return tensor.new_empty(1, len(self._steps), 0)
        return tensor.flatten(0, 1)[None]


@dataclass
class TrainBatch:
    """One tower's shard of a batch, on its device, with what its epochs share."""

    columns: Batch
    valid: Array  # On the host, so that no update waits on the device for a count.
    epochs: int = 0  # How many epochs it has been trained on so far.
    has_skipped: bool = False  # A rule has skipped one of its updates.
    shuffler: Shuffler | None = None
    whole: WholeBatch | None = None  # What the first epoch's minibatches are cut from.
    target_outputs: Tensor | None = None
    magnet_outputs: Tensor | None = None
    outputs_before: Tensor | None = None  # What the policy gave before the first epoch.
    advantage_deviation: float = math.nan  # In the current epoch, if the rewards are scaled.


@dataclass
class Minibatch:
    """What one update trains on: a shuffled part of a batch, or else the whole batch.

    A part has its targets already. Without an LSTM, its sequences have a single step.
    """

    columns: Batch
    valid_steps: int
    is_first_epoch: bool  # It is a whole batch, whose values have yet to join the running moments.
    gather: RecordedGather
    batch: TrainBatch | None = None  # A replay has none.
    units: Tensor | None = None  # Which of the batch's steps or sequences it holds.

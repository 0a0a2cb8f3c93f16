"""Cuts a batch into shuffled minibatches, in the same way however many towers share it."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.learning.collectives import Collectives, RecordedGather
from rl_metrics_plugin.trainer.learning.targets import TargetPolicy
from rl_metrics_plugin.trainer.sampling.batches import OBS, Batch
from rl_metrics_plugin.updates.update import WholeBatch

_INPUTS = "inputs"
_WIDTHS = 16  # With several towers, one's share of a minibatch is padded to one of so many widths.


class Deal(NamedTuple):
    """One epoch's minibatches on one tower."""

    units: Tensor  # [minibatches, width]. Each row ends with padding, which repeats its own units.
    is_real: Tensor  # [minibatches, width]: false for the padding.
    valid_steps: list[int]


class Shuffler:
    """Deals out the units of one batch: its valid steps, or with an LSTM its whole sequences.

    Every tower shuffles the units of all towers with the same seed, and keeps those that it holds.
    So each minibatch has the same steps on several towers as on one. The minibatches are equally
    full, and are padded to one shape, so that a device sees the same operations in each update.
    """

    def __init__(self, valid: Array, size: int, group: Collectives, *, by_sequence: bool) -> None:
        """`valid` is this tower's [T, B] mask, and `size` the wanted steps per minibatch."""
        self._by_sequence = by_sequence
        self.group = group
        self._steps = valid.sum(0) if by_sequence else valid.ravel()  # The valid ones of each unit.
        # Towers hold consecutive sequences, so their units are consecutive too.
        order = np.arange(valid.size).reshape(valid.shape).T.ravel()
        self._units = self._steps.nonzero()[0] if by_sequence else order[valid.T.ravel()]
        sizes = np.array([[len(self._units), len(valid)]])
        if group.size > 1:
            sizes = group.gather(torch.tensor(sizes[0], device=group.device)).cpu().numpy()
        self._offset = sizes[: group.rank, 0].sum()
        self._total = int(sizes[:, 0].sum())
        length = int(sizes[:, 1].max())  # An empty shard does not know it.
        self._width = math.ceil(size / length) if by_sequence else size
        self.count = max(math.ceil(self._total / self._width), 1)

    def deal(self, rng: np.random.Generator) -> Deal:
        hands = [
            self._units[places[(places >= 0) & (places < len(self._units))]]
            for places in np.array_split(rng.permutation(self._total) - self._offset, self.count)
        ]
        lengths = np.array(list(map(len, hands)))
        width = self._width
        if self.group.size > 1:  # A tower's share differs by chance.
            step = math.ceil(width / _WIDTHS)
            width = math.ceil(lengths.max() / step) * step
        units = np.stack([np.resize(hand, width) for hand in hands])
        is_real = np.arange(width) < lengths[:, None]
        valid_steps = [int(self._steps[hand].sum()) for hand in hands]
        return Deal(self._on_device(units), self._on_device(is_real), valid_steps)

    def _on_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.group.device, non_blocking=True)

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
    has_masks: bool = True  # Whether any action is masked. The host knows that too.
    inputs: Tensor | None = None  # The scaled observations, if the model has a fast path.
    scaled_at: int | None = None  # The learner's count of changes to its scalers, at that time.
    epochs: int = 0  # How many epochs it has been trained on so far.
    has_skipped: bool = False  # A rule has skipped one of its updates.
    shuffler: Shuffler | None = None
    whole: WholeBatch | None = None  # What the first epoch's minibatches are cut from.
    target: TargetPolicy | None = None  # If it is the same in all epochs.
    magnet_outputs: Tensor | None = None
    outputs_before: Tensor | None = None  # What the policy gave before the first epoch.
    advantage_deviation: Tensor | None = None  # In the current epoch, if the rewards are scaled.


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
    inputs: Tensor | None = None  # The rows of `batch.inputs` that belong to this minibatch.


def shuffled_parts(batch: TrainBatch, prepared: Batch | None, deal: Deal) -> Iterator[Minibatch]:
    """Cut the batch with its targets, `prepared`, into the minibatches of `deal`.

    Each column is shuffled in one operation. Only observations that may be large, such as frames,
    are picked for each minibatch in its turn.
    """
    assert batch.shuffler
    group = batch.shuffler.group
    if prepared is None:  # This tower only joins the collectives.
        for units in deal.units:
            yield Minibatch(batch.columns, 0, False, RecordedGather(group), batch, units)
        return

    by_unit = prepared.map(batch.shuffler.as_units)
    large = []
    if batch.inputs is None:
        large = by_unit.pop(OBS)
    else:
        by_unit[_INPUTS] = batch.shuffler.as_units(batch.inputs[:-1])
    order = deal.units.ravel()
    shuffled = by_unit.map(lambda column: _picked(column, order))
    shuffled["valid"] = shuffled["valid"] & deal.is_real.ravel()
    parts = shuffled.map(lambda column: column.split(deal.units.shape[1], 1))
    for index, (units, valid_steps) in enumerate(zip(deal.units, deal.valid_steps, strict=True)):
        columns = parts.map(operator.itemgetter(index))
        if large:
            columns = Batch(obs=[_picked(leaf, units) for leaf in large], **columns)
        inputs = columns.pop(_INPUTS, None)
        yield Minibatch(columns, valid_steps, False, RecordedGather(group), batch, units, inputs)


def _picked(column: Tensor, units: Tensor) -> Tensor:
    if len(column) == 1:  # PyTorch copies whole rows faster than it picks along a later axis.
        return column[0].index_select(0, units)[None]
    return column.index_select(1, units)

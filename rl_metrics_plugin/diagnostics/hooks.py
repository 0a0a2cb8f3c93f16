"""What an adapter tells a probe about an update."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

Tensors = Mapping[str, Tensor]  # By layer: the names of `named_parameters`.
Columns = Mapping[str, Any]  # Tensors or arrays, perhaps nested in dicts and tuples.


@dataclass(frozen=True)
class ReplayContext:
    """What a dump needs besides the shard. Gathering it may be slow."""

    trainer: str  # Names the adapter that can run the update again.
    optimizers: Mapping[str, Any]  # Each one's `state_dict()`.
    state: Mapping[str, Any]  # Whatever else that adapter needs, as tensors and plain data.
    code: bytes | None = None  # A pickle of what is no plain data, such as the model's class.
    labels: Columns = field(default_factory=dict)  # Where each row of the batch came from.
    train_batch: Columns = field(default_factory=dict)  # Of which the batch is a minibatch.
    train_batch_labels: Columns = field(default_factory=dict)
    sharing_towers: int = 1  # The gradients are the mean over this many towers' batches.


@dataclass(frozen=True)
class Shard:
    """One tower's share of one policy's update."""

    policy: str
    tower: int
    model: nn.Module
    batch: Columns
    loss: Tensor | float  # Not detached: its graph tells the order of the layers.
    terms: Mapping[str, Tensor | float]  # Single numbers, under the trainer's own names.
    weights: Tensors
    gradients: Tensors  # Before clipping.
    replay_context: Callable[[], ReplayContext]
    log_std: Tensor | None = None  # [..., actions]: of a Gaussian policy, on this batch.
    unclipped_below: float = 0.0  # A gradient of a lower global norm is known to stay as it is.


Shards = Callable[[], Sequence[Shard]]


class UpdateHooks(Protocol):
    """An adapter makes these calls in this order in each update.

    The arguments are functions, so that a fault in one costs a warning and not the run.
    """

    step: int

    def around_backward(
        self, models: Callable[[], Iterable[nn.Module]], unfinished: Shards
    ) -> AbstractContextManager[None]:
        """Goes around the forward and backward pass. `unfinished` serves if that raises."""

    def after_backward(self, shards: Shards) -> bool:
        """Before clipping. If it says no, the optimizers must not step."""

    def before_optimizer_step(self, gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        """Each policy's gradients as the optimizers get them."""

    def after_optimizer_step(self) -> None:
        """The optimizers have stepped, or were skipped."""

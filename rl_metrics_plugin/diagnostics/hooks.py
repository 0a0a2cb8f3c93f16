"""The calls that a trainer makes during an update, and what it passes to them."""

import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.dumps.columns import Columns

from .clip import UNKNOWN_CLIP, Clip

UNWATCHED = "An update is not watched"

Tensors = Mapping[str, Tensor]  # One for each layer, under the names of `named_parameters`.
Numbers = Mapping[str, Tensor | float]  # Single numbers, of which some may still be on a device.


@dataclass(frozen=True)
class ReplayContext:
    """What a dump needs, besides the shard, to run the update again. Gathering it may be slow."""

    trainer: str  # Names the integration that can run the update again.
    optimizers: Mapping[str, Any]  # Each optimizer's `state_dict()`.
    state: Mapping[str, Any]  # Whatever else that integration needs, as tensors and plain data.
    code: object = None  # What has to be pickled, such as the model's class.
    labels: Columns = field(default_factory=dict)  # Where each row of the batch came from.
    train_batch: Columns = field(default_factory=dict)  # The batch that a minibatch was cut from.
    train_batch_labels: Columns = field(default_factory=dict)
    sharing_towers: int = 1  # The gradients are the mean over this many towers' batches.
    precision: str = "float32"  # That of the hidden layers, as far as the trainer sets it.


class ColumnsOnDemand(UserDict[str, Any]):
    """Builds a batch's dict of columns at its first use. Most updates never read it."""

    def __init__(self, build: Callable[[], dict[str, Any]]) -> None:
        self._build = build

    def __bool__(self) -> bool:
        return True

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._build()


@dataclass
class WholeBatch:
    """A train batch that is measured once, in place of each minibatch that is cut from it."""

    columns: Callable[[], Columns]
    # Whether the update that measured the batch found no outlier. Until then it is None.
    has_passed: bool | None = None


@dataclass(slots=True)
class Shard:
    """One tower's share of one policy's update, as the trainer holds it."""

    policy: str
    tower: int
    model: nn.Module
    batch: Columns
    loss: Tensor | float
    terms: Numbers  # The loss's terms, under the trainer's own names.
    weights: Tensors
    gradients: Tensors  # Before clipping.
    replay_context: Callable[[], ReplayContext]
    log_std: Tensor | None = None  # [..., actions]: of a Gaussian policy, on this batch.
    clip: Clip = UNKNOWN_CLIP
    real_step_mask: Callable[[], Any] = lambda: None  # It gives None if all rows are real steps.
    is_empty: bool = False  # It has no real step.
    whole_batch: WholeBatch | None = None  # The same object for all minibatches of one batch.
    grad_norm: Tensor | float | None = None  # If the trainer has computed `global_norm` itself.
    undetached_loss: Tensor | None = None  # Needed only if `loss` has no autograd graph.

    @property
    def loss_with_graph(self) -> Tensor | float:
        """The loss with its autograd graph, which shows the order of the layers."""
        return self.loss if self.undetached_loss is None else self.undetached_loss


Shards = Callable[[], Sequence[Shard]]
Models = Callable[[], Iterable[nn.Module]]


class UpdateHooks:
    """A trainer calls these methods, in this order, in each update. By default they do nothing.

    The arguments are functions. So an update that nobody watches does not pay for them, and a fault
    in one costs a warning and not the run.
    """

    def __init__(self, run_name: str = "") -> None:
        self.step = 0  # The trainer keeps this at the number of environment steps sampled so far.
        self.faults = Faults(run_name)

    def around_backward(
        self, models: Models, unfinished: Shards, *, is_pure: bool = False
    ) -> AbstractContextManager[None]:
        """Enclose the forward and the backward pass. `unfinished` describes them if they raise.

        With `is_pure`, the trainer promises that neither changes a buffer or draws a random number.
        """
        return nullcontext()

    def after_backward(self, shards: Shards) -> bool:
        """Run before clipping. Return whether the optimizers may step."""
        return True

    def before_optimizer_step(self, gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        """Run after clipping. `gradients` gives each policy's, as the optimizers get them."""

    def after_optimizer_step(self) -> None:
        """Run once the optimizers have stepped, or have been skipped."""

"""The record of one update. A trainer describes it, rules see it, and a dump stores it."""

import functools
import math
import time
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from torch import Tensor, nn

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.updates.dumps.columns import Columns, suspects
from rl_metrics_plugin.updates.dumps.format import Dump, pickle_code
from rl_metrics_plugin.updates.tensors import (
    CopiedOnRead,
    Numbers,
    Tensors,
    copy_of,
    global_norm,
    local,
    without_overflow,
)


@dataclass(frozen=True)
class ReplayContext:
    """What a dump needs, besides the update, to run it again. Gathering it may be slow."""

    trainer: str  # Names the integration that can run the update again.
    optimizers: Mapping[str, Any]  # Each optimizer's `state_dict()`.
    state: Mapping[str, Any]  # Whatever else that integration needs, as tensors and plain data.
    code: object = None  # What has to be pickled, such as the model's class.
    labels: Columns = field(default_factory=dict)  # Where each row of the batch came from.
    train_batch: Columns = field(default_factory=dict)  # The batch that a minibatch was cut from.
    train_batch_labels: Columns = field(default_factory=dict)
    precision: str = "float32"  # That of the hidden layers, as far as the trainer sets it.
    normalizer: Mapping[str, Any] = field(default_factory=dict)  # If it is outside the model.
    # Returns what else is known of a row of the train batch, such as its episode and its `info`.
    details_of: Callable[[tuple[int, ...]], Mapping[str, Any]] = lambda row: {}
    sharing_towers: int | None = None  # If the watcher's group does not have them all.


class Audited(NamedTuple):
    """What an audit reads of an update. The columns have the names that `observe` takes."""

    losses: Sequence[Any]  # One for each backward pass, with its graph.
    columns: Columns = MappingProxyType({})
    is_real: Any = None  # The mask of the rows that are real steps, or None if all are.
    is_low_precision: bool = False  # Whether the sampler has computed in 16 bits.
    location: str | None = None  # The line of the user's loop that takes the step.


class DictOnDemand(UserDict[str, Any]):
    """Builds a dict, such as a batch's columns, at its first use. Most are never read."""

    def __init__(self, build: Callable[[], Mapping[str, Any]]) -> None:
        self._build = build

    def __bool__(self) -> bool:
        return True

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(self._build())


@dataclass
class WholeBatch:
    """A train batch that is measured once, in place of each minibatch that is cut from it."""

    columns: Callable[[], Columns]
    is_ordinary: bool | None = None  # Whether no value stands out. It is None until measured.


class UpdateSummary(NamedTuple):
    """The numbers that a watcher keeps of each update, also of one that has passed a screen."""

    step: int
    loss: float | None
    grad_norm: float
    terms: Mapping[str, float]
    clipped_norm: float | None = None
    weight_norm: float | None = None  # From before the update, if it was due.


class Transitions(CopiedOnRead):
    """The columns that have a row for each step, with only the rows of real steps."""

    def __init__(self, batch: Columns, real_steps: Callable[[], Any]) -> None:
        self._batch = batch
        self._real_steps = real_steps
        self._copy = self._real_rows

    @functools.cached_property
    def _mask(self) -> Tensor:
        mask = self._real_steps()
        if mask is None:
            mask = np.ones(len(self._batch["rewards"]))
        return torch.as_tensor(mask).bool()

    @functools.cached_property
    def originals(self) -> Mapping[str, Any]:  # type: ignore[override]
        columns = self._batch.items()
        return {
            name: c for name, c in columns if all(map(self._is_by_step, tree.flatten(c) or [None]))
        }

    def _is_by_step(self, leaf: Any) -> bool:
        """Observations may have one more row, to bootstrap from."""
        rows, *inner = self._mask.shape
        shape = getattr(leaf, "shape", ())
        is_numeric = isinstance(leaf, Tensor) or (shape and leaf.dtype.kind in "biuf")
        leading = list(shape[: self._mask.ndim])
        return bool(is_numeric) and leading in ([rows, *inner], [rows + 1, *inner])

    def for_later(self, name: str, most_rows: int) -> Callable[[], list[Tensor]]:
        """Copy the start of a column now, and return a function that picks its real steps.

        Picking them would make the host wait for a GPU in the middle of an update.
        """
        steps_per_row = max(math.prod(self._mask.shape[1:]), 1)
        mask = self._mask[: math.ceil(2 * most_rows / steps_per_row)].clone()
        leaves = tree.flatten(self.originals.get(name, ()))
        copies = [torch.as_tensor(copy_of(leaf[: len(mask)])) for leaf in leaves]
        return lambda: [rows[mask.to(rows.device)][:most_rows] for rows in copies]

    def _real_rows(self, leaf: Any) -> Tensor:
        rows = torch.as_tensor(copy_of(leaf))
        return rows[: len(self._mask)][self._mask.to(rows.device)]


@public
@dataclass(frozen=True)
class Update:
    """One tower's share of one gradient step of one policy. Rules and diagnostics are given one.

    A tower is one copy of the model, on one device, that trains on its part of each batch. `batch`,
    `transitions`, `gradients` and `weights` hand out copies, until the update is over.

    Attributes:
        step: The environment steps sampled so far.
        number: 1 for the run's first update. It goes on from the checkpoint after a restore.
        policy: The policy's id.
        tower: The number of the tower, or of RLlib's learner.
        loss: The total loss, or None if a loop of your own has not shown it.
        terms: The terms that the loss reports, named as under `rl/learner` where they appear there.
        grad_norm: The global norm of the gradients, before clipping.
        non_finite: Which values are NaN or infinite, such as `("batch/rewards", "loss")`. The
            others can be `"weights"` and `"gradients"`.
        outliers: Which of those values, and `"log_std"`, lie far outside the run's own history.
        batch: The trainer's columns, such as `"obs"` and `"rewards"`, in its own shapes.
        gradients: Each parameter's gradient, under its name in `model.named_parameters()`.
        model: The model that is being trained. Read it, but do not change it.
        transitions: The columns of `batch` as tensors with one row for each real environment step,
            without padding or resets. They have this shape on every trainer.
        weights: The parameters that are trained, as they are now, under the names of `gradients`.
        live_loss: The trainer's own tensor behind `loss`, with its graph. A trainer sets only the
            `live_` fields, and the watcher fills in the others. Reading one of these saves a copy,
            but changing one changes the run.
        live_terms: The same for `terms`, under the trainer's own names.
        live_grad_norm: The same for `grad_norm`, if the trainer has computed it.
        live_clipped_norm: The global norm at the optimizer's step, if that is known already.
        live_batch: The same for `batch`.
        live_gradients: The same for `gradients`.
        live_weights: The same for `weights`.
        log_std: The log standard deviations of a Gaussian policy on this batch, or None.
        real_steps: Returns the mask of the rows that are real steps, or None if all are.
        is_empty: Whether this tower's share of the batch has no real step.
        is_sharded: Whether `gradients` and `weights` are only this tower's shards, as under FSDP.
        whole_batch: The train batch that this minibatch was cut from, or None.
        replay_context: Returns what else a dump needs to run the update again.
        for_audit: Returns what `Audit` reads, where the trainer shows more than its loss.

    Example:
        >>> rule = Rule("large_reward", lambda update: update.transitions["rewards"].max() > 100)
    """

    step: int = 0
    number: int = 0
    policy: str = DEFAULT_POLICY
    tower: int = 0
    loss: float | None = math.nan
    terms: Mapping[str, float] = field(default_factory=dict)
    grad_norm: float = math.nan
    non_finite: tuple[str, ...] = ()
    outliers: tuple[str, ...] = ()
    batch: Mapping[str, Any] = field(default_factory=dict, repr=False)
    gradients: Tensors = field(default_factory=dict, repr=False)
    model: nn.Module = field(default_factory=nn.Module, repr=False)
    transitions: Mapping[str, Any] = field(default_factory=dict, repr=False)
    weights: Tensors = field(default_factory=dict, repr=False)

    live_loss: Tensor | float | None = field(default=math.nan, repr=False)
    live_terms: Numbers = field(default_factory=dict, repr=False)
    live_grad_norm: Tensor | float | None = field(default=None, repr=False)
    live_clipped_norm: Tensor | float | None = field(default=None, repr=False)
    live_batch: Columns = field(default_factory=dict, repr=False)
    live_gradients: Tensors = field(default_factory=dict, repr=False)
    live_weights: Tensors = field(default_factory=dict, repr=False)
    log_std: Tensor | None = field(default=None, repr=False)
    real_steps: Callable[[], Any] = field(default=lambda: None, repr=False)
    is_empty: bool = field(default=False, repr=False)
    is_sharded: bool = field(default=False, repr=False)
    whole_batch: WholeBatch | None = field(default=None, repr=False)
    replay_context: Callable[[], ReplayContext] | None = field(default=None, repr=False)
    for_audit: Callable[[], Audited] | None = field(default=None, repr=False)

    def measured(self, **fields: Any) -> "Update":
        """Return this update with what the watcher has found out, and with its copies."""
        return self._with(
            batch=CopiedOnRead(self.live_batch),
            gradients=CopiedOnRead(self.live_gradients),
            weights=CopiedOnRead(self.live_weights),
            transitions=Transitions(self.live_batch, self.real_steps),
            **fields,
        )

    def with_gradients(self, gradients: Tensors, **fields: Any) -> "Update":
        """Return this update with other gradients, such as the clipped ones."""
        return self._with(live_gradients=gradients, gradients=CopiedOnRead(gradients), **fields)

    def _with(self, **fields: Any) -> "Update":
        """Do what `dataclasses.replace` does, in a tenth of its time."""
        changed = object.__new__(Update)
        vars(changed).update(vars(self), **fields)
        return changed

    def as_dump(self, limits: dict[str, float], group_size: int, **fields: Any) -> Dump:
        """Describe the update in full. The dump shares the live tensors, so write it at once."""
        assert self.replay_context is not None
        context = self.replay_context()
        code = None
        if context.code is not None:
            with suppress(Exception):  # Without its code, a dump can still be explained.
                code = pickle_code(context.code)

        device = next((each.device for each in self.live_weights.values()), torch.device("cpu"))
        is_tf32 = context.precision == "float32" and uses_tf32(device, self.model)
        column_limits = {name.removeprefix("batch/"): limit for name, limit in limits.items()}
        gradients = self.live_gradients
        in_train_batch = [
            replace(suspect, details=masked(dict(context.details_of(suspect.row))))
            for suspect in suspects(context.train_batch, context.train_batch_labels, column_limits)
        ]
        return Dump(
            trainer=context.trainer,
            written_at=time.time(),
            step=self.step,
            number=self.number,
            policy=self.policy,
            tower=self.tower,
            loss=self.loss,
            terms=dict(self.terms),
            grad_norm=self.grad_norm,
            weight_norm=without_overflow(float(global_norm(self.live_weights)), self.live_weights),
            limits=limits,
            batch=dict(self.live_batch),
            labels=dict(context.labels),
            train_batch=dict(context.train_batch),
            train_batch_labels=dict(context.train_batch_labels) if context.train_batch else {},
            train_batch_suspects=in_train_batch,
            normalizer=dict(context.normalizer),
            sharing_towers=context.sharing_towers or group_size,
            sees_all_towers=(context.sharing_towers or group_size) == group_size,
            log_std=None if self.log_std is None else self.log_std.detach(),
            gradients={layer: gradients[layer].to_dense() for layer in _forward_order(self)},
            weights={name: local(each) for name, each in self.model.state_dict().items()},
            optimizers=tree.map_structure(local, dict(context.optimizers)),
            state=dict(context.state),
            code=code,
            device=str(device),
            precision="tf32" if is_tf32 else context.precision,
            **fields,
        )


def uses_tf32(device: torch.device, model: nn.Module) -> bool:
    """Whether a GPU may round float32 to 10 bits. By default, only cuDNN's layers do so."""
    if device.type == "cpu":
        return False
    in_cudnn = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.RNNBase | nn.RNNCellBase
    has_cudnn_layer = any(isinstance(layer, in_cudnn) for layer in model.modules())
    with suppress(RuntimeError):  # PyTorch refuses to say if its newer switches have been used.
        backends = torch.backends
        return bool(
            backends.cuda.matmul.allow_tf32 or (has_cudnn_layer and backends.cudnn.allow_tf32)
        )
    return True


def _forward_order(update: Update) -> list[str]:
    """Sort the layers by their first use in the forward pass. A model may list them otherwise."""
    used: dict[int, int] = {}
    nodes: list[Any] = [getattr(update.live_loss, "grad_fn", None)]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        for parent, _ in node.next_functions:
            if hasattr(parent, "variable"):
                key = id(parent.variable)
                when = node._sequence_nr()
                used[key] = min(used.get(key, when), when)
            nodes.append(parent)
    return sorted(
        update.live_gradients, key=lambda layer: used.get(id(update.live_weights[layer]), 0)
    )

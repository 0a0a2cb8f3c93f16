"""Turns a trainer's shard into the `Update` that users see, and into the `Dump` that is stored."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import tree
from torch import Tensor, nn

from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.dumps import code as pickled_code
from rl_metrics_plugin.dumps.columns import suspects
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.metrics.sources.rllib import learners

from .history import UpdateHistory
from .hooks import Shard
from .measurement import Measurement
from .tensors import CopiedOnRead, copy_of
from .update import Update

_CPU = torch.device("cpu")


class UpdateInspection:
    """Compares one shard's loss, gradients and inputs with earlier updates, and builds `update`."""

    def __init__(
        self,
        shard: Shard,
        measured: Measurement,
        terms: dict[str, float],
        history: UpdateHistory,
        *,
        step: int,
        number: int,
    ) -> None:
        self.shard, self._measured, self._terms, self._history = shard, measured, terms, history
        self._limits = history.outliers.limits(sizes := measured.sizes)
        odd = [(name, size) for name, size in sizes.items() if not size <= self._limits[name]]
        odd += [("log_std", 0)] if measured.has_collapsed else []
        self.update = Update(
            step=step,
            number=number,
            policy=shard.policy,
            tower=shard.tower,
            loss=measured.loss,
            terms=MappingProxyType(_in_vocabulary(terms)),
            grad_norm=measured.grad_norm,
            non_finite=tuple(name for name, size in odd if not math.isfinite(size)),
            outliers=tuple(name for name, size in odd if math.isfinite(size)),
            batch=CopiedOnRead(shard.batch),
            gradients=CopiedOnRead(shard.gradients),
            model=shard.model,
            transitions=Transitions(shard),
            weights=CopiedOnRead(shard.weights),
        )

    def record(self) -> None:
        """Add this update to the history that later ones are compared with."""
        self._history.add(self.update.step, self._measured, self._terms)

    def dump(self, rules: list[str], generators: dict[str, Any], error: str | None) -> Dump:
        """Describe the update in full. The dump shares the live tensors, so write it at once."""
        shard, update, context = self.shard, self.update, self.shard.replay_context()
        limits = {name.removeprefix("batch/"): limit for name, limit in self._limits.items()}
        code, device = None, next((each.device for each in shard.weights.values()), _CPU)
        with suppress(Exception):  # Without its code, a dump can still be explained.
            code = None if context.code is None else pickled_code.dumps(context.code)
        return Dump(
            trainer=context.trainer,
            written_at=time.time(),
            rules=rules,
            step=update.step,
            number=update.number,
            policy=update.policy,
            tower=update.tower,
            sharing_towers=context.sharing_towers,
            loss=update.loss,
            terms=dict(update.terms),
            grad_norm=update.grad_norm,
            weight_norm=self._measured.sizes["weights"],
            error=error and masked_text(error),
            limits=self._limits,
            history=[
                {**_in_vocabulary(terms), **summary} for terms, summary in self._history.recent()
            ],
            batch=dict(shard.batch),
            labels=dict(context.labels),
            train_batch_suspects=suspects(context.train_batch, context.train_batch_labels, limits),
            log_std=None if shard.log_std is None else shard.log_std.detach(),
            gradients={layer: shard.gradients[layer].to_dense() for layer in _forward_order(shard)},
            weights=dict(shard.model.state_dict()),
            optimizers=dict(context.optimizers),
            generators=generators,
            state=dict(context.state),
            code=code,
            device=str(device),
            precision="tf32"
            if context.precision == "float32" and _uses_tf32(device, shard.model)
            else context.precision,
        )


def _uses_tf32(device: torch.device, model: nn.Module) -> bool:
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


class Transitions(CopiedOnRead):
    """The columns that have a row for each step, with only the rows of real steps."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._copy = shard, self._real_rows

    @functools.cached_property
    def _mask(self) -> Tensor:
        mask = self._shard.real_step_mask()
        return torch.as_tensor(
            np.ones(len(self._shard.batch["rewards"])) if mask is None else mask
        ).bool()

    @functools.cached_property
    def originals(self) -> Mapping[str, Any]:  # type: ignore[override]
        columns = self._shard.batch.items()
        return {
            name: c for name, c in columns if all(map(self._is_by_step, tree.flatten(c) or [None]))
        }

    def _is_by_step(self, leaf: Any) -> bool:
        """Observations may have one more row, to bootstrap from."""
        (rows, *inner), shape = self._mask.shape, getattr(leaf, "shape", ())
        is_numeric = isinstance(leaf, Tensor) or (shape and leaf.dtype.kind in "biuf")
        return bool(is_numeric) and list(shape[: self._mask.ndim]) in (
            [rows, *inner],
            [rows + 1, *inner],
        )

    def for_later(self, name: str, most_rows: int) -> Callable[[], list[Tensor]]:
        """Copy the start of a column now, and return a function that picks its real steps.

        Picking them would make the host wait for a GPU in the middle of an update.
        """
        mask = self._mask[: -(-2 * most_rows // max(math.prod(self._mask.shape[1:]), 1))].clone()
        leaves = tree.flatten(self.originals.get(name, ()))
        copies = [torch.as_tensor(copy_of(leaf[: len(mask)])) for leaf in leaves]
        return lambda: [rows[mask.to(rows.device)][:most_rows] for rows in copies]

    def _real_rows(self, leaf: Any) -> Tensor:
        rows = torch.as_tensor(copy_of(leaf))
        return rows[: len(self._mask)][self._mask.to(rows.device)]


def _forward_order(shard: Shard) -> list[str]:
    """Sort the layers by their first use in the forward pass. A model may list them otherwise."""
    used: dict[int, int] = {}
    nodes: list[Any] = [getattr(shard.loss_with_graph, "grad_fn", None)]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        for parent, _ in node.next_functions:
            if hasattr(parent, "variable"):
                key, when = id(parent.variable), node._sequence_nr()
                used[key] = min(used.get(key, when), when)
            nodes.append(parent)
    return sorted(shard.gradients, key=lambda layer: used.get(id(shard.weights[layer]), 0))


def _in_vocabulary(terms: Mapping[str, float]) -> dict[str, float]:
    return dict(zip(_vocabulary(tuple(terms)), terms.values(), strict=True))


@functools.lru_cache(maxsize=256)
def _vocabulary(names: tuple[str, ...]) -> tuple[str, ...]:
    """Rename the terms of a loss as under `rl/learner`. Those that it lacks keep their names."""
    places = {name: place for place, name in enumerate(names)}
    ours = learners.vocabulary({"learner_stats": places}, {})["learner"]
    renamed = {int(place): name for name, place in reversed(ours.items())}  # The first name wins.
    return tuple(
        renamed.get(place, f"{name}_raw" if name in ours else name)
        for place, name in enumerate(names)
    )

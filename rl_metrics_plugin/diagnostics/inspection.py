"""Turns a trainer's shard into the `Update` that users see, and into the `Dump` that is stored."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import cloudpickle
import numpy as np
import torch
import tree
from torch import Tensor, nn

from rl_metrics_plugin.dumps.columns import UNBOUNDED, magnitudes, suspects
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.dumps.root_cause import COLLAPSED_LOG_STD
from rl_metrics_plugin.metrics.sources.rllib import learners

from .hooks import Shard
from .rules.outliers import OutlierDetector
from .tensors import CopiedOnRead, copy_of, global_norm, without_overflow
from .update import Update

RECENT_UPDATES = 32

_CPU = torch.device("cpu")
_SUMMARY = ("step", "loss", "grad_norm", "weight_norm")  # What `recent` has beside the terms.
_UNBOUNDED = frozenset(f"batch/{name}" for name in UNBOUNDED)


class UpdateHistory:
    """The earlier updates of one policy on one tower."""

    def __init__(self) -> None:
        self.outliers = OutlierDetector()
        self.recent: deque[tuple[dict[str, float], tuple[float, ...]]] = deque(
            maxlen=RECENT_UPDATES
        )
        self.ordinary_bounds: Mapping[str, float] | None = None  # The latest without an outlier.


class UpdateInspection:
    """Compares one shard's loss, gradients and inputs with earlier updates, to find outliers.

    It works in steps, so that all shards of an update share one transfer from the device: read what
    `measure` returns, pass the numbers to `take`, and call `record` once the rules have run.
    Only an update that a rule or a diagnostic will see needs `compare`, which builds `update`.
    """

    def __init__(self, shard: Shard, history: UpdateHistory, step: int, number: int) -> None:
        self.shard, self._history, self._step, self._number = shard, history, step, number

    def measure(self) -> dict[str, Tensor | float]:
        """Reduce the shard to a few numbers, on its device."""
        shard, log_std = self.shard, self.shard.log_std
        # The mean over the batch, since a sound policy may well be certain in a few states.
        lowest = 0.0 if log_std is None else log_std.reshape(-1, log_std.shape[-1]).mean(0).min()
        return {
            **self._batch_magnitudes(),
            "weights": global_norm(shard.weights),
            "loss": shard.loss,
            "gradients": global_norm(shard.gradients),
            "log_std": lowest,
        }

    def _batch_magnitudes(self) -> Mapping[str, Tensor | float]:
        """Measure the batch, unless it is part of one in which all values are ordinary."""
        history, bounds = self._history, self.shard.batch_bounds
        if bounds is not None:
            if bounds is history.ordinary_bounds:
                return {}  # The first part of that batch has put them into the history.
            sizes = _bounded(_as_columns(bounds))
            limits = history.outliers.limits(sizes)
            if all(size <= limits[name] for name, size in sizes.items()):
                history.ordinary_bounds = bounds
                return sizes
        return _as_columns(magnitudes(self.shard.batch))

    def take(self, measured: dict[str, float], terms: dict[str, float]) -> None:
        """Take the numbers of `measure`, and those of the shard's terms."""
        shard, self._terms = self.shard, terms
        self.loss, self._has_collapsed = (
            measured["loss"],
            measured.pop("log_std") < COLLAPSED_LOG_STD,
        )
        self.grad_norm = measured["gradients"] = without_overflow(
            measured["gradients"], shard.gradients
        )
        measured["weights"] = without_overflow(measured["weights"], shard.weights)
        measured["loss"] = abs(self.loss)
        self._sizes = _bounded(measured)

    def is_ordinary(self) -> bool:
        """A quick test that is true only if nothing is non-finite or an outlier."""
        return not self._has_collapsed and self._history.outliers.are_ordinary(self._sizes)

    def compare(self) -> None:
        shard, sizes = self.shard, self._sizes
        if shard.batch_bounds is not None and shard.batch_bounds is self._history.ordinary_bounds:
            sizes = {**_bounded(_as_columns(shard.batch_bounds)), **sizes}
        self._limits = self._history.outliers.limits(sizes)
        odd = [(name, size) for name, size in sizes.items() if not size <= self._limits[name]]
        odd += [("log_std", 0)] if self._has_collapsed else []
        self.update = Update(
            step=self._step,
            number=self._number,
            policy=shard.policy,
            tower=shard.tower,
            loss=self.loss,
            terms=MappingProxyType(_in_vocabulary(self._terms)),
            grad_norm=self.grad_norm,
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
        summary = self._step, self.loss, self.grad_norm, self._sizes["weights"]
        self._history.recent.append((self._terms, summary))
        self._history.outliers.add(self._sizes, self._step)

    def dump(self, rules: list[str], generators: dict[str, Any], error: str | None) -> Dump:
        """Describe the update in full. The dump shares the live tensors, so write it at once."""
        shard, update, context = self.shard, self.update, self.shard.replay_context()
        limits = {name.removeprefix("batch/"): limit for name, limit in self._limits.items()}
        code, device = None, next((each.device for each in shard.weights.values()), _CPU)
        with suppress(Exception):  # Without its code, a dump can still be explained.
            code = None if context.code is None else cloudpickle.dumps(context.code)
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
            weight_norm=self._sizes["weights"],
            error=error,
            limits=self._limits,
            history=[
                {**_in_vocabulary(terms), **dict(zip(_SUMMARY, summary, strict=True))}
                for terms, summary in self._history.recent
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


def _as_columns(sizes: Mapping[str, Any]) -> dict[str, Any]:
    return {f"batch/{name}": size for name, size in sizes.items()}


def _bounded(sizes: dict[str, float]) -> dict[str, float]:
    """Leave out the columns that may hold any value but NaN, unless they do hold one."""
    if _UNBOUNDED.isdisjoint(sizes):
        return sizes
    return {k: size for k, size in sizes.items() if k not in _UNBOUNDED or math.isnan(size)}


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
    nodes: list[Any] = [getattr(shard.loss, "grad_fn", None)]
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

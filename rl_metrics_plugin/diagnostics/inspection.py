"""A shard with its figures read: the `Update` that rules see, and the `Dump` that is kept."""

import copy
import functools
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import tree
from torch import Tensor

from rl_metrics_plugin.dumps.columns import UNBOUNDED, suspects
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.metrics.sources.rllib import learners

from .hooks import Shard
from .rules.outliers import COLLAPSED_LOG_STD, OutlierDetector
from .rules.rule import Update

HISTORY = 32


@dataclass(frozen=True)
class Measurements:
    loss: float
    terms: dict[str, float]
    grad_norm: float
    weight_norm: float
    columns: dict[str, float]  # Each one's largest absolute value.
    log_std: float  # 0 for a policy that has none.


class UpdateHistory:
    """The history of one policy on one tower."""

    def __init__(self) -> None:
        self.usual = OutlierDetector()
        self.recent: deque[dict[str, float]] = deque(maxlen=HISTORY)


class UpdateInspection:
    """Holds the shard against `track`. Call `record` once it has been acted on."""

    def __init__(
        self, shard: Shard, figures: Measurements, track: UpdateHistory, step: int, number: int
    ):
        self._shard, self._figures, self._track = shard, figures, track
        self._sizes = {
            **{
                f"batch/{name}": size
                for name, size in figures.columns.items()
                if name not in UNBOUNDED or math.isnan(size)
            },
            "weights": figures.weight_norm,
            "loss": abs(figures.loss),
            "gradients": figures.grad_norm,
        }
        self._limits = limits = track.usual.limits(self._sizes)
        odd = [(name, size) for name, size in self._sizes.items() if not size <= limits[name]]
        odd += [("log_std", 0)] if figures.log_std < COLLAPSED_LOG_STD else []
        names = _vocabulary(tuple(figures.terms))
        self.update = Update(
            step=step,
            number=number,
            policy=shard.policy,
            tower=shard.tower,
            loss=figures.loss,
            terms=MappingProxyType(dict(zip(names, figures.terms.values(), strict=True))),
            grad_norm=figures.grad_norm,
            non_finite=tuple(name for name, size in odd if not math.isfinite(size)),
            outliers=tuple(name for name, size in odd if math.isfinite(size)),
            batch=_Copies(shard.batch),
            gradients=_Copies(shard.gradients),
            model=shard.model,
        )

    def record(self) -> None:
        update = self.update
        own = {"step": update.step, "loss": update.loss, "grad_norm": update.grad_norm}
        self._track.recent.append({**update.terms, **own, "weight_norm": self._figures.weight_norm})
        self._track.usual.add(self._sizes, update.step)

    def dump(self, rules: list[str], generators: dict[str, Any], error: str | None) -> Dump:
        """It shares the live tensors, so write it before the optimizers step."""
        shard, update, replay_context = self._shard, self.update, self._shard.replay_context()
        limits = {name.removeprefix("batch/"): limit for name, limit in self._limits.items()}
        whole = suspects(replay_context.train_batch, replay_context.train_batch_labels, limits)
        return Dump(
            trainer=replay_context.trainer,
            written_at=time.time(),
            rules=rules,
            step=update.step,
            number=update.number,
            policy=update.policy,
            tower=update.tower,
            sharing_towers=replay_context.sharing_towers,
            loss=update.loss,
            terms=dict(update.terms),
            grad_norm=update.grad_norm,
            weight_norm=self._figures.weight_norm,
            error=error,
            limits=self._limits,
            history=list(self._track.recent),
            batch=dict(shard.batch),
            labels=dict(replay_context.labels),
            train_batch_suspects=whole,
            log_std=None if shard.log_std is None else shard.log_std.detach(),
            gradients={layer: shard.gradients[layer].to_dense() for layer in _forward_order(shard)},
            weights=dict(shard.model.state_dict()),
            optimizers=dict(replay_context.optimizers),
            generators=generators,
            state=dict(replay_context.state),
            code=replay_context.code,
        )


def _forward_order(shard: Shard) -> list[str]:
    """The layers by their first use. A model may list them in any order."""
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


@functools.lru_cache(maxsize=256)
def _vocabulary(names: tuple[str, ...]) -> tuple[str, ...]:
    """Each name as `rl/learner` has it, where it does."""
    places = {name: place for place, name in enumerate(names)}
    ours = learners.vocabulary({"learner_stats": places}, {})["learner"]
    renamed = {int(place): name for name, place in ours.items()}
    return tuple(
        renamed.get(place, f"{name}_raw" if name in ours else name)
        for place, name in enumerate(names)
    )


class _Copies(Mapping[str, Any]):
    """Copies only what a rule asks for, so that no rule can change the update."""

    def __init__(self, originals: Mapping[str, Any]) -> None:
        self._originals = originals

    def __getitem__(self, key: str) -> Any:
        if key not in self._originals:
            raise KeyError(f"{key!r} is not among {list(self._originals)}")
        return tree.map_structure(_copy, self._originals[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._originals)

    def __len__(self) -> int:
        return len(self._originals)

    def __repr__(self) -> str:
        return f"<copies of {', '.join(map(str, self))}>"


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else copy.copy(leaf)

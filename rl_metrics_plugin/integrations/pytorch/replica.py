"""One rank's share of a watched loop. Rank 0 calls its methods on every rank."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import tree
from torch import Tensor
from torch.optim import Optimizer

from rl_metrics_plugin.integrations.pytorch.loop import Loop
from rl_metrics_plugin.integrations.pytorch.optimizers import WatchedLoop
from rl_metrics_plugin.integrations.pytorch.ranks import Ranks
from rl_metrics_plugin.updates.diagnostic import Diagnostic
from rl_metrics_plugin.updates.rules import Rule
from rl_metrics_plugin.updates.tensors import finite_copy, local
from rl_metrics_plugin.updates.watcher import LearnerReport, LearnerSetup


class _Snapshot(NamedTuple):
    tensors: list[Tensor]  # In the order of `Replica._tensors`.
    optimizers: dict[str, dict[int, dict[str, Any]]]  # By name, and by the id of the parameter.
    lr_scale: float


class Replica:
    """Rules and diagnostics are not sent between ranks, so each rank sets its own."""

    def __init__(self, loop: Loop, ranks: Ranks) -> None:
        self.rules: tuple[Rule, ...] = ()
        self.diagnostics: tuple[Diagnostic, ...] = ()
        self.watched: WatchedLoop | None = None
        self._loop = loop
        self._ranks = ranks
        self._snapshots: dict[int, _Snapshot] = {}

    def watch(self, setup: LearnerSetup) -> None:
        own = replace(setup, rules=self.rules, diagnostics=self.diagnostics)
        self.watched = WatchedLoop(self._loop, own, self._ranks)

    def refresh(self, step: int) -> None:
        assert self.watched
        self.watched.refresh()
        self.watched.watcher.step = step

    def report(self) -> LearnerReport:
        assert self.watched
        return self.watched.report()

    def close(self) -> None:
        if self.watched:
            self.watched.close()
        self.watched = None

    def _tensors(self) -> list[Tensor]:
        """List all that training changes outside the optimizers. Some of it is in no module."""
        model = self._loop.model
        tensors = [*model.parameters(), *model.buffers(), *self._loop.trained]
        return [local(each) for each in dict.fromkeys(tensors)]

    def take_snapshot(self, number: int, still_needed: Collection[int]) -> bool:
        """Keep a copy on the CPU under `number`. Return False if the loop has blown up."""
        self._snapshots = {n: each for n, each in self._snapshots.items() if n in still_needed}
        if self.watched and self.watched.watcher.has_held_back:
            return False
        optimizers = {
            name: {id(p): tree.map_structure(local, state) for p, state in each.state.items()}
            for name, each in self._loop.optimizers.items()
        }
        copies = finite_copy({"tensors": self._tensors(), "optimizers": optimizers})
        if copies is not None:
            self._snapshots[number] = _Snapshot(**copies, lr_scale=self._loop.lr_scale)
        return copies is not None

    @torch.no_grad()
    def restore(self, number: int, lr_factor: float) -> None:
        snapshot = self._snapshots[number]
        for tensor, saved in zip(self._tensors(), snapshot.tensors, strict=True):
            tensor.copy_(saved)
        for name, optimizer in self._loop.optimizers.items():
            _restore_state(optimizer, snapshot.optimizers.get(name, {}))
        self.set_lr_scale(snapshot.lr_scale * lr_factor)
        if self.watched:
            self.watched.watcher.has_held_back = False
            self.watched.before_forward()

    def set_lr_scale(self, lr_scale: float) -> None:
        self._loop.lr_scale = lr_scale


def _restore_state(optimizer: Optimizer, saved: Mapping[int, dict[str, Any]]) -> None:
    """Copy into the tensors that are there, which keeps their devices and their sharding."""
    for weights, state in list(optimizer.state.items()):
        if id(weights) not in saved:
            del optimizer.state[weights]
            continue
        for key in state.keys() - saved[id(weights)].keys():
            del state[key]
        for key, value in saved[id(weights)].items():
            if isinstance(value, Tensor) and isinstance(state.get(key), Tensor):
                local(state[key]).copy_(value)
            else:
                state[key] = tree.map_structure(functools.partial(_copy_for, weights), value)


def _copy_for(weights: Tensor, leaf: Any) -> Any:
    return leaf.to(weights.device, copy=True) if isinstance(leaf, Tensor) else leaf

"""The figures of an iteration: each tower's stats, gradient norms and layer snapshots."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rl_metrics_plugin.dumps.columns import magnitudes
from rl_metrics_plugin.metrics.reduce import Reducer

from ..device import norms, read, total
from ..hooks import Shard, Tensors
from ..inspection import Measurements
from ..options import Options
from ..report import LearnerReport
from .clipping import Clipping
from .layers import LayerSnapshot

_Norms = dict[str, float]

_MARGIN = 0.99  # For a clip that rounds otherwise, or adds an epsilon to the norm.


class GradientStatsCollector:
    """The norms after clipping stay on the device, and come along with the next transfer."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.Lock()  # IMPALA and APPO update in a thread of their own.
        self._towers: dict[tuple[str, int], Reducer] = defaultdict(Reducer)
        self._clipping: dict[str, Clipping] = defaultdict(Clipping)
        self._before: dict[str, _Norms] = {}
        self._unclipped: set[str] = set()  # The policies that need no measuring after the clip.
        self._unread: list[tuple[str, _Norms, dict[str, Tensor]]] = []
        self._iteration = 0
        self._snapshot_due: dict[str, int] = {}  # By policy: the iteration of its next one.
        self._open: dict[str, LayerSnapshot] = {}
        self._snapshots: dict[str, LayerSnapshot] = {}

    def measure(self, shards: Sequence[Shard]) -> list[Measurements]:
        """Before clipping. This is the update's one transfer."""
        self._before, self._open, self._unclipped = {}, {}, set()
        means = _means(shards) if self._options.gradients else {}
        groups = [group for shard in shards for group in self._reduce(shard)]
        with self._lock:
            numbers = iter(self._read([*groups, *map(norms, means.values())]))
            figures = []
            for shard in shards:
                own, terms, gradients, weights, columns = (next(numbers) for _ in range(5))
                gradients = _unless_overflown(gradients, shard.gradients)
                weight_norm = total(_unless_overflown(weights, shard.weights))
                figures.append(
                    Measurements(
                        own["loss"], terms, total(gradients), weight_norm, columns, own["log_std"]
                    )
                )
                self._towers[shard.policy, shard.tower].add(terms)
                if self._options.gradients and gradients and shard.policy not in self._before:
                    self._before[shard.policy] = gradients
                    if figures[-1].grad_norm < _MARGIN * shard.unclipped_below:
                        self._unclipped.add(shard.policy)
                    self._snapshot(shard, means.get(shard.policy, shard.gradients))
        for policy, mean in means.items():
            self._before[policy] = _unless_overflown(next(numbers), mean)
        return figures

    def _reduce(self, shard: Shard) -> list[Mapping[str, Tensor | float]]:
        rules, gradients = self._options.rules, self._options.gradients
        return [
            {"loss": shard.loss, "log_std": _lowest_mean(shard.log_std) if rules else 0.0},
            shard.terms,
            norms(shard.gradients) if rules or gradients else {},
            norms(shard.weights) if rules else {},
            magnitudes(shard.batch) if rules else {},
        ]

    def _read(self, groups: list[Mapping[str, Tensor | float]]) -> list[_Norms]:
        unread, self._unread = self._unread, []
        numbers = read([*(after for _, _, after in unread), *groups])
        for (policy, before, _), after in zip(unread, numbers, strict=False):
            self._clipping[policy].add(before, after)
        return numbers[len(unread) :]

    def _snapshot(self, shard: Shard, gradients: Tensors) -> None:
        interval = self._options.gradients and self._options.gradients.layer_interval
        if interval and self._iteration >= self._snapshot_due.get(shard.policy, 0):
            self._snapshot_due[shard.policy] = self._iteration + interval
            self._open[shard.policy] = LayerSnapshot(shard.weights, gradients)

    def before_optimizer_step(self, get_gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        before, self._before = self._before, {}
        with self._lock:
            for policy in self._unclipped & before.keys():
                own = before.pop(policy)
                self._clipping[policy].add(own, own)
            if before:
                gradients = get_gradients()
                with torch.no_grad():
                    self._unread += [
                        (policy, own, norms(gradients[policy], wide=total(own) > 1e18))
                        for policy, own in before.items()
                    ]

    @property
    def has_open_snapshots(self) -> bool:
        return bool(self._open)

    def after_optimizer_step(self) -> None:
        snapshots, self._open = self._open, {}
        for policy, snapshot in snapshots.items():
            snapshot.after_optimizer_step()
            with self._lock:
                self._snapshots[policy] = snapshot

    def take(self) -> LearnerReport:
        """The figures since the last call."""
        report = LearnerReport()
        with self._lock:
            self._read([])
            self._iteration += 1
            for (policy, tower), stats in self._towers.items():
                report.towers.setdefault(policy, {})[tower] = stats.figures()
            report.gradients = {policy: own.figures() for policy, own in self._clipping.items()}
            snapshots, self._snapshots = self._snapshots, {}
            self._towers.clear()
            self._clipping.clear()
        for policy, snapshot in snapshots.items():
            layers, histograms = snapshot.read()
            report.gradients.setdefault(policy, {})["layers"] = layers
            for (layer, name), histogram in histograms.items():
                report.histograms["gradients", policy, "layers", layer, name] = histogram
        return report


def _means(shards: Sequence[Shard]) -> dict[str, Tensors]:
    """The gradients of each policy that has several towers in this process."""
    towers: dict[str, list[Tensors]] = {}
    for shard in shards:
        towers.setdefault(shard.policy, []).append(shard.gradients)
    return {
        policy: {
            layer: torch.stack([each[layer].to(first.device) for each in own]).mean(0)
            for layer, first in own[0].items()
        }
        for policy, own in towers.items()
        if len(own) > 1
    }


def _lowest_mean(log_std: Tensor | None) -> Tensor | float:
    """Over the actions. A policy may well be certain in a few states."""
    return 0.0 if log_std is None else log_std.reshape(-1, log_std.shape[-1]).mean(0).min()


def _unless_overflown(found: _Norms, tensors: Tensors) -> _Norms:
    """An infinite norm is measured again, since the values behind it may be finite."""
    return read([norms(tensors, wide=True)])[0] if math.inf in found.values() else found

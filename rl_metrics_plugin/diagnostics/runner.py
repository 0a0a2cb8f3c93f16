"""Runs the diagnostics on one learner's updates, and reduces what they return."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rl_metrics_plugin.common.extension import RunningCopy
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import KeyPath, is_mapping, scalar
from rl_metrics_plugin.metrics.artifacts import Histogram
from rl_metrics_plugin.metrics.reduce import Reducer
from rl_metrics_plugin.metrics.schema import Metric, pattern

from .base import Diagnostic
from .gradients.collector import GradientStatsCollector, clipping_metrics, norm_after_clip
from .hooks import Shard, Tensors
from .inspection import UpdateInspection
from .messages import LearnerReport, LearnerSetup
from .norms import global_norm, without_overflow
from .tensors import CopiedOnRead, read
from .update import Update

_Taker = Callable[[dict[Any, float]], None]  # Takes values once they have left the device.

_NORMS_HELD = 256


class _RunningDiagnostic(RunningCopy[Diagnostic]):
    """One diagnostic's copy for one policy on one tower, with its values of this iteration."""

    def __init__(self, original: Diagnostic, policy: str, saved: Any, faults: Faults) -> None:
        super().__init__(original, saved, faults)
        self.prefix = original._section, policy
        self.metrics: dict[KeyPath, Metric] = {}  # For each key that it has returned.
        self._norms: list[tuple[float, float]] = []  # Before and after the clip, not yet reduced.
        self.start_iteration()

    def start_iteration(self) -> None:
        self.reducer = Reducer(lambda key: self.metrics[key].over_updates)
        self.histograms: dict[KeyPath, Histogram] = {}

    def add(self, values: dict[KeyPath, float]) -> None:
        self.reducer.add(values)

    def add_norms(self, before: float, after: float) -> None:
        """Add what the built-in diagnostic would have returned for these two gradient norms."""
        self._norms.append((before, after))
        if len(self._norms) == _NORMS_HELD:
            self._reduce_norms()

    def _reduce_norms(self) -> None:
        """Reduce the held norms together, which is faster than one in each update."""
        rows: list[dict[str, Any]] = [clipping_metrics(*norms) for norms in self._norms]
        keys = [(name,) for name in rows[0]] if rows else []
        for row in rows:
            self.reducer.add(dict(zip(keys, row.values(), strict=True)))
        self._norms.clear()

    def result(self) -> dict[KeyPath, float]:
        self._reduce_norms()
        return self.reducer.result()

    def call(self, hook: str, *update: Update) -> dict[KeyPath, Tensor | float]:
        """Run a hook, and return its valid values. Tensors stay on their device."""
        values: dict[KeyPath, Tensor | float] = {}
        with self._faults.guard(
            f"{self.label}.{hook} has failed, so its metrics are left out", is_users=True
        ):
            if (returned := getattr(self.instance, hook)(*update)) is None:
                return values
            if not is_mapping(returned):
                raise TypeError(
                    f"it must return a dict of metrics, not a {type(returned).__name__}"
                )
            for key, value in _leaves(returned):
                if key not in self.metrics and not self._is_declared(key):
                    self._refuse(key, f"it is not declared in {self.label}.metrics")
                elif type(value) in (float, int):
                    values[key] = value
                elif isinstance(value, Histogram):
                    self.histograms[(*self.prefix, *key)] = value
                elif isinstance(value, Tensor) and value.numel() == 1:
                    values[key] = value.reshape(()).to(torch.float64, copy=True)
                elif (number := scalar(value)) is not None:
                    values[key] = number
                elif value is not None:
                    self._refuse(key, f"it must be one number, not {value!r:.60}")
        return values

    def _is_declared(self, key: KeyPath) -> bool:
        for metric in self.instance.metrics:
            if pattern(metric.name).fullmatch("/".join(key)):
                self.metrics.setdefault(key, metric)
        return key in self.metrics

    def _refuse(self, key: KeyPath, reason: str) -> None:
        message = f"The metric {'/'.join(key)!r} of {self.label} is left out: {reason}."
        self._faults.report(message, key=(self.label, key))


def _leaves(values: Mapping[Any, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value with its key. Slashes nest a top-level name, and are kept in a layer's."""
    for name, value in values.items():
        key = (*path, str(name)) if path else tuple(str(name).split("/"))
        yield from _leaves(value, key) if is_mapping(value) else [(key, value)]


class DiagnosticRunner:
    """Calls each diagnostic's hooks. The tensors that they return join the next transfer."""

    def __init__(self, setup: LearnerSetup, faults: Faults) -> None:
        self._setup, self._faults = setup, faults
        self._running: dict[str, _RunningDiagnostic] = {}  # These keys name the saved states.
        self._started: dict[tuple[str, int], list[_RunningDiagnostic]] = {}  # By policy and tower.
        self._collectors: dict[str, _RunningDiagnostic] = {}  # The built-in one, by policy.
        self._unread: list[tuple[_Taker, Mapping[Any, Tensor | float]]] = []
        self._updates: dict[bool, list[Update]] = {}  # What diagnostics see, by their `per_tower`.
        self._idle: dict[tuple[str, int], bool] = {}  # Caches `_are_idle` until a hook runs.
        self._unclipped: set[str] = set()  # The policies whose gradients the clip leaves alone.

    def read(self, groups: Sequence[Mapping[Any, Tensor | float]]) -> list[dict[Any, float]]:
        """Bring `groups` to the host, together with what the hooks have returned since."""
        if not self._unread:
            return read(groups)
        unread, self._unread = self._unread, []
        numbers = read([*(values for _, values in unread), *groups])
        for (take, _), values in zip(unread, numbers, strict=False):
            take(values)
        return numbers[len(unread) :]

    def need_only_norms(self, place: tuple[str, int]) -> bool:
        """Whether a (policy, tower)'s diagnostics need only the next update's gradient norms."""
        if (answer := self._idle.get(place)) is None:
            answer = self._idle[place] = self._are_idle(*place)
        return answer

    def _are_idle(self, policy: str, tower: int) -> bool:
        if (known := self._started.get((policy, tower))) is None:
            return not self._setup.diagnostics
        # After only empty shards, some have yet to start, or to return a first value.
        wanted = sum(tower == 0 or bool(each.per_tower) for each in self._setup.diagnostics)
        collector = self._collectors.get(policy)
        if len(known) < wanted or (collector and not collector.metrics):
            return False
        return not any(running.instance._needs_next_update for running in known)

    def add_norms(
        self, shard: Shard, before: float, clipped: Callable[[], Mapping[str, Tensors]]
    ) -> None:
        """Record an ordinary update's gradient norms, in place of running the hooks on it."""
        if not (running := self._collectors.get(shard.policy)) or not shard.gradients:
            return
        if (known := shard.clip.norm_after(before)) is not None:
            running.add_norms(before, known)
        else:
            after = {"after": norm_after_clip(before, clipped()[shard.policy])}
            self._unread.append((lambda norms: running.add_norms(before, norms["after"]), after))

    def after_backward(self, inspections: Sequence[UpdateInspection]) -> None:
        updates = [inspection.update for inspection in inspections]
        self._updates = {
            True: [each.update for each in inspections if not each.shard.is_empty],
            False: [_over_towers(update, updates) for update in updates if update.tower == 0],
        }
        self._unclipped = {
            each.shard.policy
            for each in inspections
            if each.shard.clip.leaves_alone(each.update.grad_norm)
        }
        self._call("after_backward")

    def before_optimizer_step(self, gradients: Callable[[], Mapping[str, Tensors]]) -> None:
        for updates in self._updates.values():
            for index, update in enumerate(updates):
                if update.policy not in self._unclipped:
                    updates[index] = replace(
                        update, gradients=CopiedOnRead(gradients()[update.policy])
                    )
        self._call("before_optimizer_step")

    def after_optimizer_step(self) -> None:
        self._call("after_optimizer_step")
        self._updates = {}

    def _call(self, hook: str) -> None:
        self._idle = {}
        for original in self._setup.diagnostics:
            name = f"{type(original).__name__}/{original.metrics[0].name}"
            for update in self._updates.get(bool(original.per_tower), ()):
                key = f"{name}/{update.policy}/{update.tower}"
                if key not in self._running:
                    saved = self._setup.states.get(key)
                    self._running[key] = _RunningDiagnostic(
                        original, update.policy, saved, self._faults
                    )
                    place = update.policy, update.tower
                    self._started.setdefault(place, []).append(self._running[key])
                    if type(original) is GradientStatsCollector:
                        self._collectors[update.policy] = self._running[key]
                if values := self._running[key].call(hook, update):
                    self._unread.append((self._running[key].add, values))

    def finish_iteration(self, report: LearnerReport) -> None:
        """Add the iteration's metrics and histograms to `report`, and each diagnostic's state."""
        self._unread += [(r.add, r.call("after_iteration")) for r in self._running.values()]
        self._idle = {}
        self.read([])
        for name, running in self._running.items():
            for key, value in running.result().items():
                how = running.metrics[key].over_towers or "mean"
                report.metrics.setdefault((*running.prefix, *key), (how, []))[1].append(value)
            report.artifacts.histograms.update(running.histograms)
            report.states[name] = running.changed_state()
            running.start_iteration()


def _over_towers(first: Update, updates: Sequence[Update]) -> Update:
    """Average the towers' gradients. All trainers but RLlib's old stack have done so already."""
    towers = [update.gradients for update in updates if update.policy == first.policy]
    if len(towers) == 1:
        return first
    means = {
        layer: torch.stack([tower[layer].to(gradient.device) for tower in towers]).mean(0)
        for layer, gradient in first.gradients.items()
    }
    norm = without_overflow(float(global_norm(means)), means)
    return replace(first, gradients=CopiedOnRead(means), grad_norm=norm)

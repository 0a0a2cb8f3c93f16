"""The base class of diagnostics, which measure something on every update, and what runs them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rl_metrics_plugin.common.extension import Extension, RunningCopy, check_hooks, public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import KeyPath, is_mapping, scalar
from rl_metrics_plugin.common.validation import check_arguments, one_of
from rl_metrics_plugin.metrics.record import Histogram
from rl_metrics_plugin.metrics.reduce import Reducer, Reduction
from rl_metrics_plugin.metrics.schema import Metric, pattern
from rl_metrics_plugin.updates.tensors import (
    Tensors,
    global_norm,
    to_host,
    without_overflow,
)
from rl_metrics_plugin.updates.update import Update

Values = Mapping[str, Any] | None
Norms = tuple[float, Tensor | float]  # Of one update's gradients, before and after clipping.


@public
class Diagnostic(Extension):
    """Measures something on every update, inside the learner. Subclass it to add metrics.

    Declare the metrics, override one or more hooks, and put an instance into the list of callbacks.
    A hook returns None, or a dict from the names of metrics to numbers or one-element tensors. The
    values are combined as declared, and appear under `rl/diagnostics/<policy>/<name>`.

    Each tower runs its own copy for each policy, and that copy's attributes survive a restore (see
    `state_dict`). Hooks run without gradient tracking, and also on an update that a rule skips. One
    that raises costs a warning, and training goes on.

    Attributes:
        metrics: A `Metric` for each name that a hook can return.
        per_tower: If false, only the first tower runs a copy, and sees the gradients averaged over
            all towers. That is enough for a diagnostic that does not read the batch.
        result_section: Where its metrics go under `rl`. Only one that takes the place of a built-in
            diagnostic has a reason to name `"gradients"` or `"batch"`.

    Example:
        >>> class RewardedSteps(Diagnostic):
        ...     metrics = (Metric("rewarded", "The share of steps with a reward other than 0"),)
        ...     def after_backward(self, update):
        ...         return {"rewarded": (update.transitions["rewards"] != 0).float().mean()}
        >>> callbacks = [*default_callbacks(), RewardedSteps()]
    """

    metrics: Sequence[Metric] = ()
    per_tower: bool = True

    result_section: str = "diagnostics"

    def after_backward(self, update: Update) -> Values:
        """Run after the backward pass. `update.gradients` are not clipped yet."""

    def before_optimizer_step(self, update: Update) -> Values:
        """Run after clipping. `update.gradients` are those that the optimizer is about to get."""

    def after_optimizer_step(self, update: Update) -> Values:
        """Run after the optimizer's step. `update.model` has its new weights."""

    def after_iteration(self) -> Values:
        """Run once for each result, from the first update on. Return metrics kept until then."""


class WaitingDiagnostic(Diagnostic):
    """A diagnostic of the first tower, to which most updates need not be shown."""

    per_tower = False

    @property
    def wants_update(self) -> bool:
        """Whether it has to see the next update."""
        return True

    def add_norms(self, norms: Sequence[Norms]) -> None:
        """Run in place of the hooks, for updates that it has not seen."""


def validate_diagnostic(diagnostic: Diagnostic) -> None:
    """Raise if a diagnostic could never work, so that the mistake shows before training starts."""
    kind = type(diagnostic)
    metrics = diagnostic.metrics
    if not (
        isinstance(metrics, list | tuple)
        and metrics
        and all(isinstance(m, Metric) for m in metrics)
    ):
        raise TypeError(
            f"{kind.__name__}: metrics must be a list of Metric objects, not {metrics!r}"
        )
    check_hooks(diagnostic, Diagnostic, ("before_", "after_"))
    sections = one_of("diagnostics", "gradients", "batch")
    check_arguments(
        kind.__name__, {"result_section": diagnostic.result_section}, result_section=sections
    )
    for first, second in itertools.combinations(metrics, 2):
        if clash(first, second):
            raise ValueError(f"{kind.__name__}: the names {first.name} and {second.name} clash")


def clash(first: Metric, second: Metric) -> bool:
    """Whether two metrics could have one name, or one could be nested in the other."""
    parts = zip(first.name.split("/"), second.name.split("/"), strict=False)
    return all(pattern(a).fullmatch(b) or pattern(b).fullmatch(a) for a, b in parts)


class _RunningDiagnostic(RunningCopy[Diagnostic]):
    """One diagnostic's copy for one policy on one tower, with its values of this iteration."""

    def __init__(self, original: Diagnostic, policy: str, saved: Any, faults: Faults) -> None:
        super().__init__(original, saved, faults)
        self.prefix = original.result_section, policy
        self.metrics: dict[KeyPath, Metric] = {}  # For each key that it has returned.
        self.start_iteration()

    def start_iteration(self) -> None:
        self.reducer = Reducer(lambda key: self.metrics[key].over_updates)
        self.histograms: dict[KeyPath, Histogram] = {}

    def call(self, hook: str, *update: Update) -> dict[KeyPath, Tensor | float]:
        """Run a hook, and return its valid values. Tensors stay on their device."""
        values: dict[KeyPath, Tensor | float] = {}
        with self._faults.guard(
            f"{self.label}.{hook} has failed, so its metrics are left out", is_users=True
        ):
            returned = getattr(self.instance, hook)(*update)
            if returned is None:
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


@dataclass
class DiagnosticReport:
    """What one learner's diagnostics have measured in an iteration."""

    # By their path under `rl`: how to combine the towers' values, and those values.
    metrics: dict[KeyPath, tuple[Reduction, list[float]]] = field(default_factory=dict)
    histograms: dict[KeyPath, Histogram] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)  # Of each running copy.


class DiagnosticRunner:
    """Calls each diagnostic's hooks. The tensors that they return join the next transfer.

    `states` are those of the copies at the checkpoint that the run is restored from.
    """

    def __init__(
        self, diagnostics: Sequence[Diagnostic], states: Mapping[str, Any], faults: Faults
    ) -> None:
        self._diagnostics = diagnostics
        self.can_wait = all(isinstance(each, WaitingDiagnostic) for each in diagnostics)
        self._waiting: dict[tuple[str, int], list[WaitingDiagnostic]] = defaultdict(list)
        self._states = states
        self._faults = faults
        self._running: dict[str, _RunningDiagnostic] = {}  # These keys name the saved states.
        self._unread: list[tuple[_RunningDiagnostic, Mapping[KeyPath, Tensor | float]]] = []
        self._updates: list[Update] = []  # Each tower's, in the running update.
        self._over_towers: list[Update] = []  # One for each policy.

    def to_host(self, groups: Sequence[Mapping[Any, Tensor | float]]) -> list[dict[Any, float]]:
        """Bring `groups` to the host, together with what the hooks have returned since."""
        unread = self._unread
        self._unread = []
        numbers = to_host([*(values for _, values in unread), *groups])
        for (running, _), values in zip(unread, numbers, strict=False):
            running.reducer.add(values)
        return numbers[len(unread) :]

    def after_backward(self, updates: Sequence[Update]) -> None:
        self._updates = [update for update in updates if not update.is_empty]
        self._over_towers = [_over_towers(each, updates) for each in updates if each.tower == 0]
        self._call("after_backward")

    def before_optimizer_step(self, gradients: Mapping[str, Tensors]) -> None:
        """`gradients` are each policy's, as its optimizers get them."""
        for updates in (self._updates, self._over_towers):
            updates[:] = [update.with_gradients(gradients[update.policy]) for update in updates]
        self._call("before_optimizer_step")

    def after_optimizer_step(self) -> None:
        self._call("after_optimizer_step")
        self._updates = []
        self._over_towers = []

    def wants_update(self, policy: str, tower: int) -> bool:
        return any(each.wants_update for each in self._waiting[policy, tower])

    def add_norms(self, policy: str, tower: int, norms: Sequence[Norms]) -> None:
        for diagnostic in self._waiting[policy, tower]:
            diagnostic.add_norms(norms)

    def _call(self, hook: str) -> None:
        for diagnostic in self._diagnostics:
            for update in self._updates if diagnostic.per_tower else self._over_towers:
                running = self._copy_for(diagnostic, update)
                if values := running.call(hook, update):
                    self._unread.append((running, values))

    def _copy_for(self, diagnostic: Diagnostic, update: Update) -> _RunningDiagnostic:
        name = f"{type(diagnostic).__name__}/{diagnostic.metrics[0].name}"
        key = f"{name}/{update.policy}/{update.tower}"
        if key not in self._running:
            saved = self._states.get(key)
            self._running[key] = _RunningDiagnostic(diagnostic, update.policy, saved, self._faults)
            if isinstance(instance := self._running[key].instance, WaitingDiagnostic):
                self._waiting[update.policy, update.tower].append(instance)
        return self._running[key]

    def finish_iteration(self) -> DiagnosticReport:
        for running in self._running.values():
            self._unread.append((running, running.call("after_iteration")))
        self.to_host([])

        report = DiagnosticReport()
        for name, running in self._running.items():
            for key, value in running.reducer.result().items():
                how = running.metrics[key].over_towers or "mean"
                _, values = report.metrics.setdefault((*running.prefix, *key), (how, []))
                values.append(value)
            report.histograms.update(running.histograms)
            report.states[name] = running.changed_state()
            running.start_iteration()
        return report


def _over_towers(first: Update, updates: Sequence[Update]) -> Update:
    """Average the towers' gradients. All trainers but RLlib's old stack have done so already."""
    towers = [update.live_gradients for update in updates if update.policy == first.policy]
    if len(towers) == 1:
        return first
    means = {
        layer: torch.stack([tower[layer].to(gradient.device) for tower in towers]).mean(0)
        for layer, gradient in first.live_gradients.items()
    }
    norm = without_overflow(float(global_norm(means)), means)
    return first.with_gradients(means, grad_norm=norm)

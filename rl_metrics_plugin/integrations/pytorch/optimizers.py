"""Calls a watcher around the steps of PyTorch optimizers, through the optimizers' own hooks."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import tree
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_metrics_plugin.common.nested import scalar
from rl_metrics_plugin.integrations.debugger import offer_debugger
from rl_metrics_plugin.integrations.pytorch.backward import (
    BackwardListener,
    BackwardPass,
    Scaling,
    gradients_of,
    running_scaler,
    scaled,
    scaling_of,
)
from rl_metrics_plugin.updates.dumps.columns import Columns
from rl_metrics_plugin.updates.dumps.format import USERS_LOOP
from rl_metrics_plugin.updates.forward_state import distributions_unchecked
from rl_metrics_plugin.updates.tensors import Tensors
from rl_metrics_plugin.updates.update import ReplayContext, Update, WholeBatch
from rl_metrics_plugin.updates.watcher import UNWATCHED, LearnerReport, LearnerSetup, UpdateWatcher

_LOG_STD = re.compile(r"log_?(std|sigma)(dev)?s?$", re.IGNORECASE)
_NO_BACKWARD = (
    "An optimizer has stepped with gradients that no backward() made. They are taken as they are"
    " at the step, so their norm before clipping is that after it."
)

watched_optimizers: "WeakSet[Optimizer]" = WeakSet()


@dataclass(frozen=True, eq=False)
class ShownBatch:
    """Holds a batch's columns. `origin` gives the `ReplayContext` fields that locate its rows."""

    columns: Columns = field(default_factory=dict)
    whole: WholeBatch | None = None  # What it is cut from.
    origin: Callable[[], Mapping[str, Any]] = dict

    def every_row(self) -> Any:
        """Return a mask that is true for each step. The rewards show which axes count steps."""
        rewards = self.columns.get("rewards")
        if rewards is not None:
            shape = np.shape(rewards)
            return np.ones(shape[:-1] if shape[1:] and shape[-1] == 1 else shape)
        shapes = (np.shape(leaf) for leaf in tree.flatten(dict(self.columns)))
        return np.ones(next((shape[0] for shape in shapes if shape), 0))


def joined(batches: Sequence[ShownBatch]) -> ShownBatch:
    """Return the batches of accumulated gradients as one, or the last if their shapes differ."""
    if len(batches) == 1:
        return batches[0]
    try:
        columns = (batch.columns for batch in batches)
        return ShownBatch(tree.map_structure(_concatenated, *columns))
    except (RuntimeError, TypeError, ValueError):
        return batches[-1]


def _concatenated(*parts: Any) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(torch.as_tensor(part)) for part in parts])


@dataclasses.dataclass
class Loop:
    """Describes a training loop. Its owner keeps the fields up to date."""

    model: nn.Module
    optimizers: Mapping[str, Optimizer]  # Each is reported as a policy of that name.
    loss_terms: Callable[[str], Mapping[str, Tensor]] = lambda policy: {}
    batch: ShownBatch = dataclasses.field(default_factory=ShownBatch)
    loss: Tensor | float | None = None  # As the user has shown it, until the next step.
    # Those of each optimizer's last step.
    rates: dict[str, list[Any]] = dataclasses.field(default_factory=dict)


def rates_of(optimizer: Optimizer) -> list[Any]:
    return [group.get("lr") for group in optimizer.param_groups]


class WatchedLoop:
    """Watches each step of each optimizer as one update."""

    def __init__(self, loop: Loop, setup: LearnerSetup) -> None:
        self.loop = loop
        self._setup = setup
        self.watcher = UpdateWatcher(setup, offer_debugger)
        self._unchecked = ExitStack()
        self._watch_optimizers()
        self.before_forward()

    def _watch_optimizers(self) -> None:
        self._optimizers = [_WatchedOptimizer(self, *each) for each in self.loop.optimizers.items()]
        self._latest = self._optimizers[-1]  # The one that has stepped last.
        self._followers: dict[_WatchedOptimizer, _WatchedOptimizer] = {}

    def refresh(self) -> None:
        """Follow optimizers that have been replaced, and weights that are frozen or thawed."""
        if [each.optimizer for each in self._optimizers] != list(self.loop.optimizers.values()):
            for optimizer in self._optimizers:
                optimizer.close()
            self._watch_optimizers()
        for optimizer in self._optimizers:
            optimizer.find_weights()

    def reports(self) -> list[tuple[int, LearnerReport]]:
        for optimizer in self._optimizers:
            optimizer.drop_passes()
        return [(0, self.watcher.report())]

    def close(self) -> None:
        self.check_distributions()
        for optimizer in self._optimizers:
            optimizer.close()

    def after_step_of(self, optimizer: "_WatchedOptimizer") -> None:
        self._followers[self._latest] = optimizer
        self._latest = optimizer
        self.before_forward()

    def before_forward(self) -> None:
        """Save the model's buffers, which a skipped update puts back."""
        if self.watcher.may_skip:
            self.watcher.before_forward(lambda: [self.loop.model])

    def uncheck_distributions(self) -> None:
        """Let a NaN through to the rules that would skip it, until `check_distributions`."""
        if self.watcher.may_skip:
            self._unchecked.enter_context(distributions_unchecked())

    def check_distributions(self) -> None:
        self._unchecked.close()

    def explain_failed_update(self, error: Exception) -> None:
        """Run the rules on the batch whose forward pass has raised."""
        due = self._followers.get(self._latest, self._optimizers[0])
        self.watcher.after_error(error, lambda: [due.describe(self.loop.batch, math.nan, {}, {})])

    def explain_failed_action(self, error: Exception, observations: Columns) -> None:
        """Warn and dump, if these observations or the weights explain why the policy has raised."""
        policy = self._optimizers[0].policy
        step = self.watcher.step
        number = self.watcher.updates + 1
        self._setup.crash_reporter.report(
            error, self.loop.model, observations, policy=policy, sampler=0, step=step, number=number
        )


class _WatchedOptimizer:
    """Runs the hooks just before an optimizer's step, and skips it by hiding the gradients."""

    def __init__(self, owner: WatchedLoop, policy: str, optimizer: Optimizer) -> None:
        self._owner = owner
        self.policy = policy
        self.optimizer = optimizer
        self._loop = owner.loop
        self._watcher = owner.watcher
        self._guard = self._watcher.faults.guard(UNWATCHED)
        self._weights: Tensors = {}
        self._trained: list[int] = []
        self._log_std: Tensor | None = None
        self._listener: BackwardListener | None = None
        # Since the gradients were last cleared: each pass's loss as shown and as found, and batch.
        self._passes: list[tuple[Tensor | float | None, Tensor | None, ShownBatch]] = []
        self._unclipped: Tensors = {}
        self._hidden: Tensors = {}
        self._is_stepping = False
        self._may_be_scaled = True  # Until a step shows that no `GradScaler` is in use.
        self.find_weights()
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        watched_optimizers.add(optimizer)

    def find_weights(self) -> None:
        """Listen to all that the optimizer trains now. What is not in the model has its name."""
        groups = self.optimizer.param_groups
        trained = [p for group in groups for p in group["params"] if p.requires_grad]
        if list(map(id, trained)) == self._trained:
            return
        self._trained = list(map(id, trained))
        names = {p: name for name, p in self._loop.model.named_parameters()}
        self._weights = {names.get(p, f"{self.policy}.{n}"): p for n, p in enumerate(trained)}
        self._log_std = next((p for k, p in self._weights.items() if _LOG_STD.search(k)), None)
        if self._listener:
            self._listener.close()
        self._listener = BackwardListener(self._weights, self._add_pass, self._watcher.faults)

    def close(self) -> None:
        watched_optimizers.discard(self.optimizer)
        for handle in self._handles:
            handle.remove()
        if self._listener:
            self._listener.close()

    def _add_pass(self, backward: BackwardPass) -> None:
        if backward.is_first:
            self.drop_passes(are_cleared=True)
        self._is_stepping = False
        self._unclipped = backward.gradients
        self._passes.append((self._loop.loss, backward.loss, self._loop.batch))

    def drop_passes(self, *, are_cleared: bool = False) -> None:
        """Look at the passes that have led to no step, and forget them if they never will.

        A `GradScaler` skips a step whose gradients overflow, which is no fault. It also skips one
        whose loss is not finite, and the rules have to see that.
        """
        if self._passes and self._may_be_scaled and self._has_bad_loss():
            with self._guard:
                self._inspect(Scaling())
                self._watcher.before_optimizer_step(lambda: {self.policy: self._unclipped})
                self._watcher.after_optimizer_step()
            are_cleared = True
        if are_cleared:
            self._passes = []
            self._unclipped = {}

    def _has_bad_loss(self) -> bool:
        """A loss that was found, and not shown, is scaled. So it may be infinite by overflow."""
        return any(
            found is not None and bool(found.isnan())
            if shown is None
            else not math.isfinite(scalar(shown) or 0)
            for shown, found, _ in self._passes
        )

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Watch the update now, or else once the closure has run. `args` starts with `self`."""
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._watch_update()

        def watched_closure() -> Any:
            loss = closure()
            self._watch_update()
            return loss

        return args[:1], {**kwargs, "closure": watched_closure}

    def _watch_update(self) -> None:
        if self._is_stepping:  # The step of a subclass has called that of its base class.
            return
        with self._guard:
            scaler = running_scaler() if self._may_be_scaled else None
            self._may_be_scaled = scaler is not None
            scaling = scaling_of(scaler, self.optimizer) if scaler else Scaling()
            if scaling.has_overflowed or all(p.grad is None for p in self._weights.values()):
                return
            if not self._passes:
                self._watcher.faults.report(_NO_BACKWARD)
                self._passes = [(self._loop.loss, None, self._loop.batch)]
                self._unclipped = gradients_of(self._weights)
            self._is_stepping, may_step = True, self._inspect(scaling)
            self._watcher.before_optimizer_step(
                lambda: {self.policy: _unscaled(gradients_of(self._weights), scaling.remaining)}
            )
            if not may_step:
                self._hidden = gradients_of(self._weights)
                for name in self._hidden:
                    self._weights[name].grad = None

    def _inspect(self, scaling: Scaling) -> bool:
        """Run the rules and diagnostics on the passes so far. Return whether the step may run."""

        def updates() -> list[Update]:
            batches = list({batch: None for _, _, batch in self._passes if batch.columns})
            if self._loop.batch not in batches and self._loop.batch.columns:
                batches = [self._loop.batch]  # It was shown after the backward pass.
            loss = self._loss(scaling.backward)
            terms = self._loop.loss_terms(self.policy)
            gradients = _unscaled(self._unclipped, scaling.backward)
            return [self.describe(joined(batches or [self._loop.batch]), loss, terms, gradients)]

        return self._watcher.after_backward(updates)

    def _loss(self, scale: float) -> Any:
        """Return the sum of the passes' losses. An unknown one counts as 0.

        A loss is also unknown if it has overflowed as it was scaled, and its gradients have not.
        """
        losses: list[Any] = []
        for shown, found, _ in self._passes:
            if shown is not None and (found is None or scale != 1):
                losses.append(shown)
            elif found is not None:
                losses.append(
                    found if scale == 1 else (found.detach() / scale).nan_to_num(math.nan, 0, 0)
                )
        return sum(losses[1:], losses[0]) if losses else 0.0

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_stepping:
            return
        with self._guard:
            for name, gradient in self._hidden.items():
                self._weights[name].grad = gradient
            self._watcher.after_optimizer_step()
            self._owner.after_step_of(self)
            self._loop.rates[self.policy] = rates_of(self.optimizer)
        self._is_stepping = False
        self._loop.loss = None
        self._passes = []
        self._unclipped = {}
        self._hidden = {}

    def describe(
        self, batch: ShownBatch, loss: Any, terms: Mapping[str, Any], gradients: Tensors
    ) -> Update:
        if isinstance(loss, Tensor) and loss.ndim:
            loss = loss.reshape(())
        return Update(
            policy=self.policy,
            tower=0,
            model=self._loop.model,
            live_batch=batch.columns,
            live_loss=loss,
            live_terms=terms,
            live_weights=self._weights,
            live_gradients=gradients,
            replay_context=lambda: ReplayContext(
                USERS_LOOP, {self.policy: self.optimizer.state_dict()}, {}, **batch.origin()
            ),
            log_std=None if self._log_std is None else torch.atleast_1d(self._log_std),
            real_steps=batch.every_row,
            whole_batch=batch.whole,
        )


def _unscaled(gradients: Tensors, scale: float) -> Tensors:
    return gradients if scale == 1 else scaled(gradients, 1 / scale)

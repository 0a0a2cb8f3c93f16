"""Calls a watcher around the steps of PyTorch optimizers, through the optimizers' own hooks."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rl_metrics_plugin.common.nested import scalar
from rl_metrics_plugin.integrations.debugger import offer_debugger
from rl_metrics_plugin.integrations.pytorch.backward import (
    BackwardListener,
    BackwardPass,
    Scaling,
    gradients_of,
    outside_graphs,
    running_scaler,
    scaling_of,
)
from rl_metrics_plugin.integrations.pytorch.clipping import (
    NormClip,
    Rescaled,
    Unclipped,
    has_grown,
    layer_norms,
    listen,
    stop_listening,
)
from rl_metrics_plugin.integrations.pytorch.gradient_trace import GradientTrace
from rl_metrics_plugin.integrations.pytorch.loop import (
    Loop,
    ShownBatch,
    joined,
    rates_of,
    watched_optimizers,
)
from rl_metrics_plugin.integrations.pytorch.ranks import Ranks, world_size
from rl_metrics_plugin.integrations.pytorch.screen import passes_at_clip
from rl_metrics_plugin.updates.dumps.columns import Columns
from rl_metrics_plugin.updates.dumps.format import USERS_LOOP
from rl_metrics_plugin.updates.forward_state import distributions_unchecked
from rl_metrics_plugin.updates.graph import has_low_precision
from rl_metrics_plugin.updates.screen import Screen
from rl_metrics_plugin.updates.sizes import weight_numbers
from rl_metrics_plugin.updates.tensors import Numbers, Tensors, local, vector_norm
from rl_metrics_plugin.updates.update import ReplayContext, Update
from rl_metrics_plugin.updates.watcher import UNWATCHED, LearnerReport, LearnerSetup, UpdateWatcher

_LOG_STD = re.compile(r"log_?(std|sigma)(dev)?s?$", re.IGNORECASE)


class _Pass(NamedTuple):
    """One backward pass, with its loss as the user has shown it and as it was found."""

    shown: Tensor | float | None
    found: Tensor | None
    batch: ShownBatch


class WatchedLoop:
    """Watches each step of each optimizer as one update."""

    def __init__(self, loop: Loop, setup: LearnerSetup, ranks: Ranks) -> None:
        self.loop = loop
        self.ranks = ranks
        self.watcher = UpdateWatcher(setup, offer_debugger, ranks, holds_back=setup.rolls_back)
        self._setup = setup
        self._unchecked = ExitStack()
        self.traces: list[GradientTrace] = []
        if auditor := self.watcher.auditor:
            auditor.is_users_loop = loop.library == USERS_LOOP
            auditor.is_untrained &= not loop.has_stepped
            auditor.all_trained = lambda: loop.trained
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

    def report(self) -> LearnerReport:
        for optimizer in self._optimizers:
            optimizer.drop_passes()
        with self.watcher.auditing():
            for trace in self.traces:
                trace.after_iteration()
        return self.watcher.report()

    def close(self) -> None:
        self.check_distributions()
        self.watcher.close()
        for optimizer in self._optimizers:
            optimizer.close()

    def after_step_of(self, optimizer: "_WatchedOptimizer") -> None:
        self._followers[self._latest] = optimizer
        self._latest = optimizer
        self.before_forward()

    def before_forward(self) -> None:
        """Save the model's buffers, which a skipped update puts back, and the generators."""
        if self.watcher.may_skip or self.loop.saves_generators:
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
        self.watcher.after_error(error, lambda: [due.describe([self.loop.batch])])

    def explain_failed_action(self, error: Exception, observations: Columns) -> None:
        """Warn and dump, if these observations or the weights explain why the policy has raised."""
        self._setup.crash_reporter.report(
            error,
            self.loop.model,
            observations,
            policy=self._optimizers[0].policy,
            sampler=self.ranks.rank,
            step=self.watcher.step,
            number=self.watcher.updates + 1,
        )


class _WatchedOptimizer:
    """Calls the watcher just before an optimizer's step, and skips it by hiding the gradients."""

    def __init__(self, owner: WatchedLoop, policy: str, optimizer: Optimizer) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self._owner = owner
        self._loop = owner.loop
        self._ranks = owner.ranks
        self._watcher = owner.watcher
        self._guard = self._watcher.faults.guard(UNWATCHED)
        self._weights: Tensors = {}
        self._trained: list[int] = []
        self._is_sharded = False
        self._log_std: Tensor | None = None
        self._listener: BackwardListener | None = None
        self._screen: Screen | None = None
        self._has_passed = False  # The screen has let the running update pass.
        self._passes: list[_Pass] = []  # Since the gradients were last cleared.
        self._unclipped: Unclipped | None = None
        self._hidden: dict[Tensor, Tensor] = {}
        self._unscaled_rates: list[Any] | None = None  # During a step at a lowered rate.
        self._is_stepping = False
        self._may_be_scaled = True  # Until a step shows that no `GradScaler` is in use.
        # Whether a change after the backward pass can only be clipping, and so is measured from
        # there. In a distributed process it may be averaging, unless DDP has done that already.
        has_ddp = any(
            isinstance(each, DistributedDataParallel) for each in self._loop.model.modules()
        )
        self._may_clip_by_hand = has_ddp or not (dist.is_available() and dist.is_initialized())
        self._has_announced_clip = False  # Whether PyTorch has clipped in the last update.
        self.find_weights()
        self._trace: GradientTrace | None = None
        if (auditor := self._watcher.auditor) and auditor.is_users_loop and not self._is_sharded:
            self._trace = GradientTrace(policy, self._weights, owner.traces, auditor.verdicts)
            owner.traces.append(self._trace)
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        listen(self)
        watched_optimizers.add(optimizer)

    def find_weights(self) -> None:
        """Listen to all that the optimizer trains now. What is not in the model has its name."""
        groups = self.optimizer.param_groups
        trained = [p for group in groups for p in group["params"] if p.requires_grad]
        if list(map(id, trained)) == self._trained:
            return
        self._trained = list(map(id, trained))
        self._is_sharded = any(local(p) is not p for p in trained)
        names = {p: name for name, p in self._loop.model.named_parameters()}
        self._weights = {names.get(p, f"{self.policy}.{n}"): p for n, p in enumerate(trained)}
        self._log_std = next((p for k, p in self._weights.items() if _LOG_STD.search(k)), None)
        if self._listener:
            self._listener.close()
        if self._loop.loss_of_update is None:
            self._listener = BackwardListener(self._weights, self._add_pass, self._watcher.faults)
        # The library's norm is that of the whole model.
        is_whole = set(trained) == {weights for weights in names if weights.requires_grad}
        self._screen = None
        if self._loop.loss_of_update and is_whole:
            self._screen = self._watcher.screen_for(self.policy, self._ranks.rank)

    def close(self) -> None:
        watched_optimizers.discard(self.optimizer)
        stop_listening(self)
        for handle in self._handles:
            handle.remove()
        if self._listener:
            self._listener.close()
        if self._trace:
            self._trace.close()

    def _add_pass(self, backward: BackwardPass) -> None:
        if self._trace:
            self._trace.after_pass()
        if backward.is_first:
            self.drop_passes(are_cleared=True)
        self._is_stepping = False
        self._unclipped = None
        self._passes.append(_Pass(self._loop.loss, backward.loss, self._loop.batch))
        if self._may_clip_by_hand and not self._has_announced_clip:
            self._unclipped = Unclipped.of(gradients_of(self._weights), is_at_clip=False)

    def before_clipping(self, gradients: Sequence[Tensor], clip: NormClip | None) -> None:
        """Measure all layers when the first of them is about to be clipped."""
        if self._has_passed or (self._unclipped and self._unclipped.is_at_clip):
            return
        with self._guard:
            if not self._has_any_of(gradients):
                return
            if clip and self._screen:
                step = self._watcher.step
                self._has_passed = passes_at_clip(
                    self._screen, self._loop, step, clip, self._weight_numbers
                )
            if not self._has_passed:
                self._unclipped = Unclipped.of(gradients_of(self._weights), is_at_clip=True)

    def _has_any_of(self, gradients: Sequence[Tensor]) -> bool:
        clipped = set(map(id, gradients))
        return any(id(weights.grad) in clipped for weights in self._weights.values())

    def _weight_numbers(self) -> Numbers:
        return weight_numbers(self._weights, self._whole_log_std)

    @property
    def _whole_log_std(self) -> Tensor | None:
        is_known = self._log_std is not None and not self._is_sharded
        return torch.atleast_1d(self._log_std) if is_known else None

    def drop_passes(self, *, are_cleared: bool = False) -> None:
        """Look at the passes that have led to no step, and forget them if they never will.

        A `GradScaler` skips a step whose gradients overflow, which is no fault. It also skips one
        whose loss is not finite, and the rules have to see that.
        """
        if self._passes and self._may_be_scaled and self._has_bad_loss():
            copies = self._unclipped.copies if self._unclipped else None
            self._watcher.without_step(
                lambda: [self._describe_passes(1.0, live_gradients=copies or {})]
            )
            are_cleared = True
        if are_cleared:
            self._passes = []
            self._unclipped = None

    def _has_bad_loss(self) -> bool:
        """A loss that was found, and not shown, is scaled. So it may be infinite by overflow."""
        for shown, found, _ in self._passes:
            if shown is not None and not math.isfinite(scalar(shown) or 0):
                return True
            if shown is None and found is not None and found.isnan():
                return True
        return False

    @outside_graphs
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Watch the update now, or else once the closure has run. `args` starts with `self`."""
        self._lower_rates()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._watch_update()

        def watched_closure() -> Any:
            loss = closure()
            self._watch_update()
            return loss

        return args[:1], {**kwargs, "closure": watched_closure}

    def _lower_rates(self) -> None:
        """Lower them for this step alone, so that the loop's own schedule is left as it is."""
        if self._loop.lr_scale != 1 and self._unscaled_rates is None:
            self._unscaled_rates = rates_of(self.optimizer)
            for group in self.optimizer.param_groups:
                group["lr"] = group["lr"] * self._loop.lr_scale

    @outside_graphs
    def _watch_update(self) -> None:
        # The step of a subclass may have called that of its base class.
        if self._is_stepping or self._has_passed:
            return
        with self._guard:
            scaler = running_scaler() if self._may_be_scaled else None
            self._may_be_scaled = scaler is not None
            scaling = scaling_of(scaler, self.optimizer) if scaler else Scaling()
            gradients = gradients_of(self._weights)
            if self._trace:
                self._trace.before_step()
            # Beside other ranks, even a step without gradients has to be agreed on.
            if scaling.has_overflowed or not (gradients or self._ranks.size > 1):
                return
            self._is_stepping = True
            measured = self._measured(gradients, scaling)
            may_step = self._watcher.after_backward(
                lambda: [self._describe_passes(scaling.backward, **measured)]
            )
            self._watcher.before_optimizer_step(
                lambda: {self.policy: _unscaled(gradients, scaling.remaining)}
            )
            if not may_step:
                self._hidden = {p: p.grad for p in self._weights.values() if p.grad is not None}
                for weights in self._hidden:
                    weights.grad = None

    def _measured(self, gradients: Tensors, scaling: Scaling) -> dict[str, Any]:
        """Return the fields that describe the gradients, before and after clipping."""
        norms = layer_norms(gradients) if gradients else torch.zeros(0, dtype=torch.float64)
        after = _divided(norms, scaling.remaining)
        before = after
        copies = None
        unclipped = self._unclipped
        self._has_announced_clip = bool(unclipped and unclipped.is_at_clip)
        if unclipped and unclipped.layers == list(gradients):
            scale = scaling.remaining if unclipped.is_at_clip else scaling.backward
            before = _divided(unclipped.norms, scale)
            if unclipped.copies:
                copies = _unscaled(unclipped.copies, scale)
            elif not unclipped.is_at_clip and has_grown(before, after):
                self._may_clip_by_hand = False
                before = after

        fields: dict[str, Any] = {
            "live_gradients": copies or Rescaled(gradients, lambda: before / norms)
        }
        if not self._is_sharded:
            grad_norm = None if copies else vector_norm(before)
            return {**fields, "live_grad_norm": grad_norm, "live_clipped_norm": vector_norm(after)}
        if self._ranks.size == 1:  # The other shards cannot be seen.
            return fields
        shares = before.new_tensor(
            [_share(self._weights[name], self._ranks.size) for name in gradients]
        )
        whole = self._ranks.summed((torch.stack([before, after]).square() * shares).sum(1)).sqrt()
        return {**fields, "live_grad_norm": whole[0], "live_clipped_norm": whole[1]}

    def _describe_passes(self, loss_scale: float, **fields: Any) -> Update:
        loop = self._loop
        passes = self._passes
        if self._is_sharded and loop.observed:  # FSDP shows only the passes that it reduces.
            passes = [_Pass(loss, None, batch) for loss, batch in loop.observed]
        elif loop.loss_of_update and (known := loop.loss_of_update()):
            passes = [_Pass(None, known[0], loop.batch)]
        elif not passes:  # The loop has set the gradients itself.
            passes = [_Pass(loop.loss, None, loop.batch)]
        batches = list({each.batch: None for each in passes if each.batch.columns})
        if loop.batch not in batches and loop.batch.columns:
            batches = [loop.batch]  # It was shown after the backward pass.
        loss = _total_loss(passes, loss_scale)
        return self.describe(
            batches or [loop.batch],
            live_loss=loss.reshape(()) if isinstance(loss, Tensor) and loss.ndim else loss,
            live_terms=loop.loss_terms(self.policy),
            for_audit=lambda: loop.for_audit(
                self.policy, [each.shown if each.found is None else each.found for each in passes]
            ),
            **fields,
        )

    @outside_graphs
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_stepping or self._has_passed:
            self._loop.rates[self.policy] = rates_of(self.optimizer)
        if self._has_passed:
            self._has_passed = False
            self._owner.after_step_of(self)
        if self._unscaled_rates is not None:
            for group, rate in zip(self.optimizer.param_groups, self._unscaled_rates, strict=True):
                group["lr"] = rate
            self._unscaled_rates = None
        if not self._is_stepping:
            return
        with self._guard:
            for weights, gradient in self._hidden.items():
                weights.grad = gradient
            self._watcher.after_optimizer_step()
            self._owner.after_step_of(self)
        if self._listener:
            self._listener.forget_passes()
        self._is_stepping = False
        self._loop.loss = None
        self._loop.observed.clear()
        self._passes = []
        self._unclipped = None
        self._hidden = {}

    def describe(self, batches: Sequence[ShownBatch], **fields: Any) -> Update:
        batch = joined(batches)
        weights = self._weights
        if self._is_sharded:
            weights = {name: local(each) for name, each in weights.items()}

        def replay_context() -> ReplayContext:
            origin = batch.origin()
            for_replay = self._loop.for_replay(self.policy, batches)
            state = {**origin.get("state", {}), **for_replay.get("state", {})}
            known: dict[str, Any] = {**origin, **for_replay, "state": state}
            return ReplayContext(
                self._loop.library,
                {self.policy: self.optimizer.state_dict()},
                sharing_towers=world_size() if self._loop.is_lone_rank else None,
                precision="bfloat16" if has_low_precision(fields.get("live_loss")) else "float32",
                **known,
            )

        return Update(
            policy=self.policy,
            tower=self._ranks.rank,
            model=self._loop.model,
            live_batch=batch.columns,
            live_weights=weights,
            replay_context=replay_context,
            log_std=self._whole_log_std,
            real_steps=batch.every_row,
            is_sharded=self._is_sharded,
            whole_batch=batch.whole,
            **fields,
        )


def _total_loss(passes: Sequence[_Pass], scale: float) -> Any:
    """Return the sum of the passes' losses, or None if one of them is not known.

    A loss is also unknown if it has overflowed as it was scaled, and its gradients have not.
    """
    losses: list[Any] = []
    for shown, found, _ in passes:
        if shown is not None and (found is None or scale != 1):
            losses.append(shown)
        elif found is None or (scale != 1 and found.isinf()):
            return None
        else:
            losses.append(found if scale == 1 else found.detach() / scale)
    return sum(losses[1:], losses[0])


def _share(weights: Any, ranks: int) -> float:
    """Return 1 over the number of ranks that hold the same part of a parameter as this one."""
    placements = enumerate(getattr(weights, "placements", ()))
    parts = math.prod(
        weights.device_mesh.size(n) for n, each in placements if not each.is_replicate()
    )
    return float(parts / ranks)


def _divided(norms: Tensor, scale: float) -> Tensor:
    return norms if scale == 1 else norms / scale


def _unscaled(gradients: Tensors, scale: float) -> Tensors:
    if scale == 1:
        return gradients
    return Rescaled(gradients, lambda: torch.full([len(gradients)], 1 / scale, dtype=torch.float64))

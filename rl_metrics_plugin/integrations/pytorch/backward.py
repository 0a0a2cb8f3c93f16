"""Notices the backward passes that lead to an optimizer's step, and finds their losses."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.threads import reading_other_stacks
from rl_metrics_plugin.updates.tensors import Tensors, local
from rl_metrics_plugin.updates.watcher import UNWATCHED

_BACKWARD = torch.autograd.backward.__code__
_after_backward = torch.autograd.Variable._execution_engine.queue_callback

_SCALER_STEP = torch.amp.GradScaler.step.__code__


F = TypeVar("F", bound=Callable[..., Any])


def outside_graphs(hook: F) -> F:
    """Keep a hook out of `torch.compile`'s graphs, and out of a CUDA graph's capture."""

    @functools.wraps(hook)
    def unless_capturing(*args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return None
        return hook(*args, **kwargs)

    return cast(F, torch.compiler.disable(unless_capturing))


class BackwardPass(NamedTuple):
    loss: Tensor | None  # What `backward` was called on, if that was one or more single numbers.
    is_first: bool  # Whether the gradients were cleared since the pass before.


class BackwardListener:
    """Calls `on_pass` at the end of each backward pass that reaches any of `weights`."""

    def __init__(
        self, weights: Tensors, on_pass: Callable[[BackwardPass], None], faults: Faults
    ) -> None:
        self._weights = weights
        self._on_pass = on_pass
        self._guard = faults.guard(UNWATCHED)
        self._task = -1
        self._witness: _Witness | None = None  # It is None after a step.
        self._handles = [
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
            for parameter in weights.values()
            if parameter.requires_grad
        ]

    def forget_passes(self) -> None:
        """Have the next pass count as the first of an update."""
        if self._witness:
            self._witness.close()
        self._witness = None

    def close(self) -> None:
        self.forget_passes()
        for handle in self._handles:
            handle.remove()

    @outside_graphs
    def _on_gradient(self, parameter: Tensor) -> None:
        task = torch._C._current_graph_task_id()
        if task != self._task:
            self._task = task
            # DistributedDataParallel averages in a callback of its own, which has to run first.
            _after_backward(self._after_other_callbacks)

    @outside_graphs
    def _after_other_callbacks(self) -> None:
        _after_backward(self._on_end)

    @outside_graphs
    def _on_end(self) -> None:
        with self._guard:
            roots = _running_roots()
            if len(roots) > 1:  # Reentrant checkpointing runs a pass within the user's own.
                return
            is_first = self._witness is None or self._witness.was_cleared()
            self.forget_passes()
            trained = [each for each in self._weights.values() if each.grad is not None]
            self._witness = _Witness(trained[-1]) if trained else None
            self._on_pass(BackwardPass(_loss_of(roots[0]) if roots else None, is_first))


class _Witness:
    """Finds out whether one parameter's gradient is cleared before the next pass adds to it."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._gradient = weakref.ref(cast(Tensor, parameter.grad))
        self._version = cast(Tensor, parameter.grad)._version
        self._was_cleared: bool | None = None
        self._handle = parameter.register_hook(self._before_accumulating)

    @outside_graphs
    def _before_accumulating(self, _: Tensor) -> None:
        self._was_cleared = self.was_cleared()

    def was_cleared(self) -> bool:
        if self._was_cleared is not None:
            return self._was_cleared
        gradient = self._parameter.grad
        if gradient is None:
            return True
        is_untouched = gradient is self._gradient() and gradient._version == self._version
        return not is_untouched and not local(gradient).to_dense().any()

    def close(self) -> None:
        self._handle.remove()


def gradients_of(weights: Tensors) -> dict[str, Tensor]:
    """Return each layer's gradient, or this process's shard of it."""
    return {name: local(each.grad) for name, each in weights.items() if each.grad is not None}


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _running_roots() -> list[Sequence[Any]]:
    """Return the tensors of each running call of `backward`. PyTorch shows them to no hook.

    On a GPU the pass ends in a thread of PyTorch's, so the other threads are searched too.
    """
    frames = _calls_of_backward(sys._getframe(1))
    if not frames:
        with reading_other_stacks():
            by_thread = map(_calls_of_backward, sys._current_frames().values())
            frames = next(filter(None, by_thread), [])
    return [frame.f_locals["tensors"] for frame in frames]


def _calls_of_backward(innermost: FrameType) -> list[FrameType]:
    return [frame for frame in callers(innermost) if frame.f_code is _BACKWARD]


def _loss_of(roots: Sequence[Any]) -> Tensor | None:
    if not all(isinstance(root, Tensor) and root.numel() == 1 for root in roots):
        return None
    losses = [local(root) if root.ndim == 0 else local(root).reshape(()) for root in roots]
    loss: Tensor = sum(losses[1:], losses[0])
    return loss


class Scaling(NamedTuple):
    """What a `GradScaler` has done to the gradients of the step that is running."""

    backward: float = 1.0  # The factor in the loss, and so in the gradients of the backward pass.
    remaining: float = 1.0  # The part of it that a fused optimizer removes by itself.
    has_overflowed: bool = False  # A fused optimizer is called even then, and skips by itself.


def running_scaler() -> "torch.amp.GradScaler | None":
    """Return the `GradScaler` that has called the optimizer's step, if one has."""
    frames = callers(sys._getframe())
    return next((f.f_locals["self"] for f in frames if f.f_code is _SCALER_STEP), None)


def scaling_of(scaler: "torch.amp.GradScaler", optimizer: torch.optim.Optimizer) -> Scaling:
    remaining = getattr(optimizer, "grad_scale", None)
    return Scaling(
        backward=scaler.get_scale(),
        remaining=1.0 if remaining is None else float(remaining),
        has_overflowed=bool(getattr(optimizer, "found_inf", False)),
    )

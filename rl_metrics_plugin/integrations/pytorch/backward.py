"""Records the backward passes that lead to an optimizer's step.

A loop that we do not own makes no call between its backward pass and its clipping. So the gradients
are copied at the end of each backward pass, and the last copy before a step is the unclipped one.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.updates.tensors import Tensors
from rl_metrics_plugin.updates.watcher import UNWATCHED

_BACKWARD = torch.autograd.backward.__code__
_after_backward = torch.autograd.Variable._execution_engine.queue_callback

_SCALER_STEP = torch.amp.GradScaler.step.__code__


class BackwardPass(NamedTuple):
    loss: Tensor | None  # What `backward` was called on, if that was one number.
    gradients: Tensors  # Copies of the accumulated gradients.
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
        self._witness: tuple[Tensor | None, int] = None, 0  # One gradient, and its version.
        self._handles = [
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
            for parameter in weights.values()
            if parameter.requires_grad
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _on_gradient(self, parameter: Tensor) -> None:
        task = torch._C._current_graph_task_id()
        if task != self._task:
            self._task = task
            # DistributedDataParallel averages in a callback of its own, which has to run first.
            _after_backward(lambda: _after_backward(self._on_end))

    def _on_end(self) -> None:
        with self._guard:
            live = gradients_of(self._weights)
            first = next(iter(live.values()))
            (earlier, version) = self._witness
            self._witness = first, first._version
            # Accumulating is one change in place. Clearing is another, or makes a new tensor.
            is_first = first is not earlier or first._version > version + 1
            self._on_pass(
                BackwardPass(
                    _running_loss(), {name: each.clone() for name, each in live.items()}, is_first
                )
            )


def gradients_of(weights: Tensors) -> dict[str, Tensor]:
    return {name: found for name, p in weights.items() if (found := p.grad) is not None}


def scaled(tensors: Tensors, factor: float) -> dict[str, Tensor]:
    """Return copies of `tensors` times `factor`."""
    copies = torch._foreach_mul(list(tensors.values()), factor) if tensors else []
    return dict(zip(tensors, copies, strict=True))


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _running_loss() -> Tensor | None:
    """Return the tensor whose `backward` is running. PyTorch shows it to no hook.

    On a GPU the pass ends in a thread of PyTorch's, so the other threads are searched too.
    """
    for top in _stacks():
        for frame in callers(top):
            if frame.f_code is _BACKWARD:
                roots: Any = frame.f_locals["tensors"]
                is_one = len(roots) == 1 and isinstance(roots[0], Tensor) and roots[0].numel() == 1
                return roots[0] if is_one else None
    return None


def _stacks() -> Iterator[FrameType | None]:
    yield sys._getframe().f_back
    yield from sys._current_frames().values()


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

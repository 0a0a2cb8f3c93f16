"""Measures a loop's gradients before they are clipped, without keeping a copy of them.

A loop makes no call to us between its backward pass and its step. But PyTorch's own functions for
clipping can be made to say when they begin. Clipping scales each layer's gradient, so each layer's
norm at that moment is enough to work the gradient out again.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch.nn.utils.clip_grad
from torch import Tensor

from rl_metrics_plugin.integrations.pytorch.backward import outside_graphs
from rl_metrics_plugin.updates.tensors import Tensors

# Both ways of clipping call this helper first. It is wrapped, since the functions themselves may
# have been imported under other names.
_HELPER = "_group_tensors_by_device_and_dtype"
_CLIPPERS = ("_clip_grads_with_norm_", "clip_grad_value_")
_ROUNDING = 1e-5

_listeners: "WeakSet[ClipListener]" = WeakSet()
_helper = getattr(torch.nn.utils.clip_grad, _HELPER, None)


class NormClip(NamedTuple):
    """The arguments with which PyTorch is about to clip by the global norm."""

    total_norm: Tensor
    max_norm: float


class ClipListener(Protocol):
    def before_clipping(self, gradients: Sequence[Tensor], clip: NormClip | None) -> None: ...


def listen(listener: ClipListener) -> None:
    _listeners.add(listener)
    if _helper:
        setattr(torch.nn.utils.clip_grad, _HELPER, _announcing_helper)


def stop_listening(listener: ClipListener) -> None:
    _listeners.discard(listener)
    if _helper and not _listeners:
        setattr(torch.nn.utils.clip_grad, _HELPER, _helper)


def _announcing_helper(lists: Any, *args: Any, **kwargs: Any) -> Any:
    assert _helper
    if not torch.compiler.is_compiling():
        caller = sys._getframe(1)
        if caller.f_code.co_name in _CLIPPERS:
            _announce(lists[0], caller.f_locals)
    return _helper(lists, *args, **kwargs)


@outside_graphs
def _announce(gradients: Sequence[Tensor], variables: Mapping[str, Any]) -> None:
    clip = None
    if "total_norm" in variables and "max_norm" in variables:
        clip = NormClip(variables["total_norm"], variables["max_norm"])
    for listener in list(_listeners):
        listener.before_clipping(gradients, clip)


def layer_norms(gradients: Tensors) -> Tensor:
    """Return the norm of each gradient, in a vector of float64 on the first one's device."""
    parts = [each.coalesce().values() if each.is_sparse else each for each in gradients.values()]
    is_narrow = any(part.element_size() < 4 for part in parts)
    norms = torch._foreach_norm(parts, dtype=torch.float32 if is_narrow and _alike(parts) else None)
    device = parts[0].device
    return torch.stack(
        [norm if norm.device == device else norm.to(device) for norm in norms]
    ).double()


def _alike(parts: list[Tensor]) -> bool:
    return all(part.element_size() <= 4 and not part.is_complex() for part in parts)


class Unclipped(NamedTuple):
    """What is known of the gradients before they were clipped."""

    layers: list[str]
    norms: Tensor
    copies: Tensors | None  # Only if a norm is not finite, since clipping would spread that.
    is_at_clip: bool  # Or else it is from the end of the backward pass.

    @classmethod
    def of(cls, gradients: Tensors, *, is_at_clip: bool) -> "Unclipped":
        norms = layer_norms(gradients)
        copies = None
        if not math.isfinite(norms.sum()):
            copies = {layer: gradient.clone() for layer, gradient in gradients.items()}
        return cls(list(gradients), norms, copies, is_at_clip)


def has_grown(before: Tensor, after: Tensor) -> bool:
    """Whether any layer's norm has grown, which no way of clipping does."""
    return bool((after > before * (1 + _ROUNDING)).any())


class Rescaled(Mapping[str, Tensor]):
    """Multiplies each gradient by its own factor as it is read, so that no copy is held."""

    def __init__(self, gradients: Tensors, factors: Callable[[], Tensor]) -> None:
        self._gradients = gradients
        self._factors = functools.cache(
            lambda: dict(zip(gradients, factors().nan_to_num(1, 1, 1).tolist(), strict=True))
        )

    def __getitem__(self, layer: str) -> Tensor:
        factor: float = self._factors()[layer]
        return self._gradients[layer] if factor == 1 else self._gradients[layer] * factor

    def __iter__(self) -> Iterator[str]:
        return iter(self._gradients)

    def __len__(self) -> int:
        return len(self._gradients)

"""Computes the norm over all of a model's weights or gradients, as cheaply as their sizes allow.

On the CPU, the overhead of an operation outweighs the arithmetic on a small tensor. So small
tensors are concatenated first. On the CPU, a dot product is also several times as fast as
`vector_norm`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from .hooks import Tensors

_SMALL = 2**15  # Entries.
vector_norm: Callable[..., Tensor] = torch.linalg.vector_norm
_flatten = torch._C._nn.flatten_dense_tensors


def global_norm(tensors: Tensors, *, wide: bool = False) -> Tensor | float:
    """Return the norm of all entries. Float32 overflows from 1e19 on, and `wide` does not."""
    if isinstance(tensors, FlatCopy) and not wide:
        return _norm_by_dots([tensors.flat])
    if not tensors:
        return 0.0
    if not wide and (groups := _by_size(tensors.values())):
        small, large = groups
        return _norm_by_dots([*map(torch.ravel, large), *([_flatten(small)] if small else [])])
    parts = [each.to_dense() if each.is_sparse else each.detach() for each in tensors.values()]
    norms = torch._foreach_norm(parts, dtype=torch.float64 if wide else None)
    device = parts[0].device
    return vector_norm(torch.stack([norm.to(device) for norm in norms]), dtype=torch.float64)


def without_overflow(norm: float, tensors: Tensors) -> float:
    """Return `norm`, or measure it again if it is infinite, since the entries may be finite."""
    return float(global_norm(tensors, wide=True)) if norm == math.inf else norm


class WeightNormMeter:
    """Computes `global_norm` of the same weights again and again, through flat views of them."""

    def __init__(self) -> None:
        self._weights: Tensors | None = None
        self._addresses: list[int] = []  # Empty if the weights cannot be viewed so.
        self._small: list[Tensor] = []
        self._large: list[Tensor] = []

    def of(self, weights: Tensors) -> Tensor | float:
        # An assignment to a weight's `data` moves it, and leaves the views with its old values.
        has_moved = self._addresses and self._addresses != _addresses(weights)
        if has_moved or weights is not self._weights:
            self._view(weights)
        if not self._addresses:
            return global_norm(weights)
        return _norm_by_dots([*self._large, torch.cat(self._small)] if self._small else self._large)

    def _view(self, weights: Tensors) -> None:
        self._weights, self._addresses, self._small, self._large = weights, [], [], []
        groups = _by_size(weights.values())
        if groups and all(each.is_contiguous() for each in weights.values()):
            self._small, self._large = ([x.detach().view(-1) for x in group] for group in groups)
            self._addresses = _addresses(weights)


class FlatCopy(Mapping[str, Tensor]):
    """Copies small tensors into one flat tensor, which is quicker than to copy each."""

    def __init__(self, tensors: Tensors) -> None:
        self._originals, self.flat = tensors, _flatten(list(tensors.values()))
        if len(tensors) == 1:  # PyTorch has returned a view.
            self.flat = self.flat.clone()

    @functools.cached_property
    def _views(self) -> dict[str, Tensor]:
        parts = self.flat.split([each.numel() for each in self._originals.values()])
        pairs = zip(self._originals.items(), parts, strict=True)
        return {name: part.view(original.shape) for (name, original), part in pairs}

    def __getitem__(self, name: str) -> Tensor:
        return self._views[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._originals)

    def __len__(self) -> int:
        return len(self._originals)


def copies_of(tensors: Tensors) -> Tensors:
    """Return copies whose `global_norm` is bit for bit that of the originals."""
    small, large = _by_size(tensors.values()) or ((), ())
    if small and not large:
        return FlatCopy(tensors)
    return {name: each.clone() for name, each in tensors.items()}


def _by_size(tensors: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]] | None:
    """Return the small and the large tensors, or None unless all are dense float32 on the CPU."""
    groups: tuple[list[Tensor], list[Tensor]] = [], []
    for each in tensors:
        if not each.is_cpu or each.dtype is not torch.float32 or each.is_sparse:
            return None
        groups[each.numel() >= _SMALL].append(each)
    return groups


def _norm_by_dots(vectors: list[Tensor]) -> Tensor:
    return functools.reduce(Tensor.add_, [each.dot(each) for each in vectors]).sqrt_()


def _addresses(tensors: Tensors) -> list[int]:
    return list(map(Tensor.data_ptr, tensors.values()))

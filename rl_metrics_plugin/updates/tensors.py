"""Reads and measures a learner's tensors without changing them, and with few transfers."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import tree
from torch import Tensor

Key = TypeVar("Key")
Tensors = Mapping[str, Tensor]  # One for each layer, under the names of `named_parameters`.
Numbers = Mapping[str, Tensor | float]  # Single numbers, of which some may still be on a device.

_SMALL = 2**15  # Entries.
vector_norm: Callable[..., Tensor] = torch.linalg.vector_norm
_flatten = torch._C._nn.flatten_dense_tensors


def to_host(groups: Sequence[Mapping[Key, Tensor | float]]) -> list[dict[Key, float]]:
    """Return the same dicts with floats for their 0-d tensors, in one transfer for each device."""
    copies: list[dict[Key, Any]] = list(map(dict, groups))
    by_device: dict[int, list[tuple[dict[Key, Any], Key]]] = {}  # A `torch.device` is slow to make.
    for group in copies:
        for key, value in group.items():
            if type(value) is not float and isinstance(value, Tensor):
                by_device.setdefault(value.get_device(), []).append((group, key))
    for places in by_device.values():
        tensors = [group[key] for group, key in places]
        numbers = torch.stack(tensors).tolist() if tensors[1:] else [tensors[0].tolist()]
        for (group, key), number in zip(places, numbers, strict=True):
            group[key] = number
    return copies


def local(value: Any) -> Any:
    """Return this process's shard of a `DTensor`, or else `value`. A shard needs no collective."""
    return getattr(value, "_local_tensor", value)


def copy_of(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else copy.copy(leaf)


class CopiedOnRead(Mapping[str, Any]):
    """Copies only what a rule or a diagnostic asks for, so that neither can change the update."""

    def __init__(self, originals: Mapping[str, Any], copy: Callable[[Any], Any] = copy_of) -> None:
        self.originals = originals
        self._copy = copy

    def __getitem__(self, key: str) -> Any:
        if key not in self.originals:
            raise KeyError(f"{key!r} is not among {list(self.originals)}")
        return tree.map_structure(self._copy, self.originals[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.originals)

    def __len__(self) -> int:
        return len(self.originals)

    def __repr__(self) -> str:
        return f"<copies of {', '.join(map(str, self))}>"


def has_blown_up(state: Any) -> bool:
    """Whether a learner's nested tensors hold a value that no training can go on from.

    Only under a key that starts with "optimizer" is an infinity a fault. A model may hold one on
    purpose, as in an attention mask, and one in its weights soon gives a NaN.
    """
    for path, leaf in tree.flatten_with_path(state):
        if isinstance(leaf, Tensor):
            is_moment = any(str(key).startswith("optimizer") for key in path)
            if (~leaf.isfinite() if is_moment else leaf.isnan()).any():
                return True
    return False


def finite_copy(state: Any) -> Any:
    """Return a copy on the CPU of a learner's nested tensors, or None if they have blown up."""
    if has_blown_up(state):
        return None
    return tree.map_structure(
        lambda leaf: leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf, state
    )


def global_norm(tensors: Tensors, *, wide: bool = False) -> Tensor | float:
    """Return the norm of all entries. Float32 overflows from 1e19 on, and `wide` does not.

    On the CPU, the overhead of an operation outweighs the arithmetic on a small tensor, so small
    tensors are concatenated first. A dot product is several times as fast as `vector_norm` there.
    """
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


def _by_size(tensors: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]] | None:
    """Return the small and the large tensors, or None unless all are dense float32 on the CPU."""
    small: list[Tensor] = []
    large: list[Tensor] = []
    for each in tensors:
        if not each.is_cpu or each.dtype is not torch.float32 or each.is_sparse:
            return None
        group = small if each.numel() < _SMALL else large
        group.append(each)
    return small, large


def _norm_by_dots(vectors: list[Tensor]) -> Tensor:
    return functools.reduce(Tensor.add_, [each.dot(each) for each in vectors]).sqrt_()

"""Reads a learner's tensors without changing them, and with few transfers from its device."""

import copy
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import tree
from torch import Tensor

from .hooks import Tensors

Key = TypeVar("Key")

_SMALL = 2**18  # Entries.
vector_norm: Callable[..., Tensor] = torch.linalg.vector_norm
_flatten = torch._C._nn.flatten_dense_tensors


def read(groups: Sequence[Mapping[Key, Tensor | float]]) -> list[dict[Key, float]]:
    """Return the same dicts with floats for their 0-d tensors, in one transfer for each device."""
    values: list[Any] = [value for group in groups for value in group.values()]
    by_device: dict[int, list[int]] = {}  # Indices, since a `torch.device` is slow to make.
    for place, value in enumerate(values):
        if type(value) is not float and isinstance(value, Tensor):
            by_device.setdefault(value.get_device(), []).append(place)
    for places in by_device.values():
        numbers = torch.stack([values[place] for place in places]).tolist()
        for place, number in zip(places, numbers, strict=True):
            values[place] = number
    rest = iter(values)
    return [dict(zip(group, rest, strict=False)) for group in groups]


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


def _are_small(tensors: Collection[Tensor]) -> bool:
    """Whether the overhead of one operation for each tensor outweighs that of a copy of all."""
    room = _SMALL
    for each in tensors:
        room -= each.numel() if each.is_cpu and not each.is_sparse else _SMALL
    return room > 0


def copies_of(tensors: Tensors) -> Tensors:
    if tensors and _are_small(tensors.values()):
        return FlatCopy(tensors)
    return {name: each.clone() for name, each in tensors.items()}


def global_norm(tensors: Tensors, *, wide: bool = False) -> Tensor | float:
    """Return the norm of all entries. Float32 overflows from 1e19 on, and `wide` does not."""
    if isinstance(tensors, FlatCopy) and not wide:
        return _flat_norm(tensors.flat)
    if not (parts := list(tensors.values())):
        return 0.0
    if not wide and _are_small(parts):
        return _flat_norm(_flatten(parts))
    parts = [each.to_dense() if each.is_sparse else each for each in parts]
    norms = torch._foreach_norm(parts, dtype=torch.float64 if wide else None)
    device = parts[0].device
    return vector_norm(torch.stack([norm.to(device) for norm in norms]), dtype=torch.float64)


def _flat_norm(flat: Tensor) -> Tensor:
    """On the CPU, a dot product is several times as fast as `vector_norm`."""
    return flat.dot(flat).sqrt() if flat.dtype == torch.float32 else vector_norm(flat)


def without_overflow(norm: float, tensors: Tensors) -> float:
    """Return `norm`, or measure it again if it is infinite, since the entries may be finite."""
    return float(global_norm(tensors, wide=True)) if norm == math.inf else norm


def copy_of(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else copy.copy(leaf)


class CopiedOnRead(Mapping[str, Any]):
    """Copies only what a rule or a diagnostic asks for, so that neither can change the update."""

    def __init__(self, originals: Mapping[str, Any], copy: Callable[[Any], Any] = copy_of) -> None:
        self.originals, self._copy = originals, copy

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

"""Reads a learner's tensors without changing them, and with few transfers from its device."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import tree
from torch import Tensor

from .hooks import Tensors

Key = TypeVar("Key")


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


def norms(tensors: Tensors, *, wide: bool = False) -> dict[str, Tensor]:
    """Return each tensor's norm. Float32 overflows from 1e19 on, and the slower `wide` does not."""
    if not tensors:
        return {}
    dense = [each.to_dense() if each.is_sparse else each for each in tensors.values()]
    found = torch._foreach_norm([each.double() for each in dense] if wide else dense)
    return dict(zip(tensors, found, strict=True))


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


class LayerTensors(CopiedOnRead):
    """The weights or the gradients of a model, with their norms, which are computed only once."""

    @functools.cached_property
    def norms(self) -> dict[str, Tensor]:
        return norms(self.originals)

    def global_norm(self, layer_norms: Mapping[str, float] | None = None) -> float:
        """Return the norm over all layers. Pass `layer_norms` if `norms` have been read already."""
        layer_norms = read([self.norms])[0] if layer_norms is None else layer_norms
        if math.inf in layer_norms.values():  # The values behind it may be finite.
            self.norms = norms(self.originals, wide=True)
            layer_norms = read([self.norms])[0]
        # Not `math.hypot`, in which an infinity hides a NaN.
        return math.sqrt(sum([norm * norm for norm in layer_norms.values()]))


def finite_copy(state: Any) -> Any:
    """Return a copy on the CPU of a learner's nested tensors, or None if they have blown up.

    Only under a key that starts with "optimizer" is an infinity a fault. A model may hold one on
    purpose, as in an attention mask, and one in its weights soon gives a NaN.
    """
    for path, leaf in tree.flatten_with_path(state):
        if isinstance(leaf, Tensor):
            is_moment = any(str(key).startswith("optimizer") for key in path)
            if (~leaf.isfinite() if is_moment else leaf.isnan()).any():
                return None
    return tree.map_structure(
        lambda leaf: leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf, state
    )

"""Reduces tensors where they are, and brings the figures to the host in one transfer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .hooks import Tensors

Key = TypeVar("Key")


def read(groups: Sequence[Mapping[Key, Tensor | float]]) -> list[dict[Key, float]]:
    """The same dicts with floats for their 0-d tensors. One transfer for each device."""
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
    """Float32 overflows in the norm of finite values from 1e19 on. `wide` is slower, and safe."""
    if not tensors:
        return {}
    dense = [each.to_dense() if each.is_sparse else each for each in tensors.values()]
    found = torch._foreach_norm([each.double() for each in dense] if wide else dense)
    return dict(zip(tensors, found, strict=True))


def total(own_norms: Mapping[str, float]) -> float:
    """The global norm. Not `math.hypot`, in which an infinity hides a NaN."""
    return math.sqrt(sum([norm * norm for norm in own_norms.values()]))

"""Reduces tensors where they are, and brings the figures to the host in one transfer."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .shard import Tensors

Key = TypeVar("Key")


def read(groups: Sequence[Mapping[Key, Tensor | float]]) -> list[dict[Key, float]]:
    """The same dicts with floats for their 0-d tensors. One transfer for each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for group in groups:
        for value in group.values():
            if isinstance(value, Tensor):
                by_device.setdefault(value.device, []).append(value)
    numbers = {device: iter(torch.stack(own).tolist()) for device, own in by_device.items()}
    return [
        {k: next(numbers[v.device]) if isinstance(v, Tensor) else v for k, v in group.items()}
        for group in groups
    ]


def norms(tensors: Tensors, *, wide: bool = False) -> dict[str, Tensor]:
    """Float32 overflows in the norm of finite values from 1e19 on. `wide` is slower, and safe."""
    if not tensors:
        return {}
    dense = [each.to_dense() if each.is_sparse else each for each in tensors.values()]
    found = torch._foreach_norm([each.double() for each in dense] if wide else dense)
    return dict(zip(tensors, found, strict=True))


def total(own_norms: Mapping[str, float]) -> float:
    """The global norm. Not `math.hypot`, in which an infinity hides a NaN."""
    return math.sqrt(sum(norm * norm for norm in own_norms.values()))

"""What a forward pass changes by itself: random generators, and buffers such as running means."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn


def generator_states() -> dict[str, Any]:
    """Of Python, NumPy and PyTorch. Asking a GPU that is not in use would start CUDA."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def set_generator_states(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


@contextmanager
def generators_restored() -> Iterator[None]:
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


class Buffers:
    """Copies of the buffers of `models`, as they are now."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        places = [
            (model.get_submodule(path), name)
            for model in models
            for path, _, name in _buffer_paths(model)
        ]
        self._saved = [(holder, name, holder.get_buffer(name).clone()) for holder, name in places]

    def restore(self) -> None:
        for holder, name, saved in self._saved:
            holder.get_buffer(name).copy_(saved)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Within the block, `state_dict()` holds the copies."""
        current = [holder.get_buffer(name) for holder, name, _ in self._saved]
        try:
            for holder, name, saved in self._saved:
                setattr(holder, name, saved)
            yield
        finally:
            for (holder, name, _), buffer in zip(self._saved, current, strict=True):
                setattr(holder, name, buffer)


_paths: "WeakKeyDictionary[nn.Module, list[tuple[str, str, str]]]" = WeakKeyDictionary()


def _buffer_paths(model: nn.Module) -> list[tuple[str, str, str]]:
    """Kept, since walking a model is slow and most have no buffers."""
    if model not in _paths:
        _paths[model] = [name.rpartition(".") for name, _ in model.named_buffers()]
    return _paths[model]

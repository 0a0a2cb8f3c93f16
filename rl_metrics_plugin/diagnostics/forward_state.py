"""What a forward pass changes by itself: random generators, and buffers such as running means."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

_CHECK_INTERVAL = 100


def generator_states() -> dict[str, Any]:
    return {**_torch_states(), **_other_states()}


def _other_states() -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": np.random.get_state()}


def _torch_states() -> dict[str, Any]:
    """Asking a GPU that is not in use would start CUDA."""
    return {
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


class Generators:
    """Their states before each update.

    Those of Python and NumPy are slow to copy, and few losses draw from them. So that is only
    checked now and then, until one does.
    """

    def __init__(self) -> None:
        self._saved: dict[str, Any] = {}
        self._updates = 0
        self._draws_from_others = False

    def save(self) -> None:
        check = self._draws_from_others or self._updates % _CHECK_INTERVAL == 0
        self._saved = generator_states() if check else _torch_states()
        self._updates += 1

    def after_backward(self) -> None:
        if "python" in self._saved and not self._draws_from_others:
            now, saved = _other_states(), self._saved
            same = all(map(np.array_equal, now["numpy"], saved["numpy"]))
            self._draws_from_others = not same or now["python"] != saved["python"]

    def states(self) -> dict[str, Any]:
        return {**_other_states(), **self._saved}


class Buffers:
    """Copies of the buffers of `models`, as they are now."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        places = [
            (model if inner is None else inner, name)
            for model in models
            for inner, name in _places(model)
        ]
        self._saved = [(holder, name, getattr(holder, name).clone()) for holder, name in places]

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


_Place = tuple[nn.Module | None, str]  # None is the model itself, which must stay collectable.
_known: "WeakKeyDictionary[nn.Module, list[_Place]]" = WeakKeyDictionary()


def _places(model: nn.Module) -> list[_Place]:
    """Kept, since walking a model is slow and most have no buffers."""
    if (places := _known.get(model)) is None:
        paths = [name.rpartition(".") for name, _ in model.named_buffers()]
        places = [(model.get_submodule(path) if path else None, name) for path, _, name in paths]
        _known[model] = places
    return places

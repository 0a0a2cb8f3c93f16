"""Saves and restores what a forward pass changes: random generators and the model's buffers."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

_FIRST_CHECKS, _CHECK_INTERVAL = 8, 251  # A prime, so that policies that take turns are all seen.


def generator_states() -> dict[str, Any]:
    """Return the states of the global random generators of Python, NumPy and PyTorch."""
    return {name: get() for name, get in _GETTERS.items()}


def _cuda_states() -> list[torch.Tensor]:
    """Skip unused GPUs, since asking would start CUDA."""
    return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []


_GETTERS: dict[str, Callable[[], Any]] = {
    "torch": torch.get_rng_state,
    "cuda": _cuda_states,
    "python": random.getstate,
    "numpy": np.random.get_state,
}


def set_generator_states(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


@contextmanager
def generators_restored() -> Iterator[None]:
    """Put the global random generators back to their present states when the block ends."""
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


class Generators:
    """Saves the states of the random generators before an update.

    They are slow to copy, and few losses draw from them. So after the first updates, a generator is
    saved only every `_CHECK_INTERVAL` updates, unless an update has been seen to draw from it.
    """

    def __init__(self) -> None:
        self._saved: dict[str, Any] = {}
        self._updates = 0
        self._drawn_from: set[str] = set()

    def save(self) -> None:
        """Save the states. Call this before the forward pass."""
        checks = self._updates < _FIRST_CHECKS or self._updates % _CHECK_INTERVAL == 0
        self._saved = {
            name: _GETTERS[name]() for name in (_GETTERS if checks else self._drawn_from)
        }
        self._updates += 1

    def forget(self) -> None:
        """Call this instead of `save` before a pass that draws no random number."""
        self._saved = {}

    def after_backward(self) -> None:
        """Detect whether the update has drawn from a generator that was saved."""
        for name, saved in self._saved.items():
            if name not in self._drawn_from and not _are_equal(saved, _GETTERS[name]()):
                self._drawn_from.add(name)

    def states(self) -> dict[str, Any]:
        """Return the saved states, with the current state of any generator that was not saved."""
        return {**generator_states(), **self._saved}


def _are_equal(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor):
        return torch.equal(state, other)
    return len(state) == len(other) and all(map(np.array_equal, state, other))


class Buffers:
    """Holds copies of the buffers of `models`, such as running means, as they are now."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        places = [
            (model if inner is None else inner, name)
            for model in models
            for inner, name in _buffer_places(model)
        ]
        self._saved = [(holder, name, getattr(holder, name).clone()) for holder, name in places]

    @torch.no_grad()
    def restore(self) -> None:
        """Copy the saved values back into the models."""
        for holder, name, saved in self._saved:
            holder.get_buffer(name).copy_(saved)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Swap the copies into the models during the block, so that `state_dict()` holds them."""
        current = [holder.get_buffer(name) for holder, name, _ in self._saved]
        try:
            for holder, name, saved in self._saved:
                setattr(holder, name, saved)
            yield
        finally:
            for (holder, name, _), buffer in zip(self._saved, current, strict=True):
                setattr(holder, name, buffer)


_Place = tuple[nn.Module | None, str]  # None is the model itself, which must stay collectable.
_places_by_model: "WeakKeyDictionary[nn.Module, list[_Place]]" = WeakKeyDictionary()


def _buffer_places(model: nn.Module) -> list[_Place]:
    """Return the submodule and name of each buffer in `model`.

    The list is cached, since walking a model is slow and most models have no buffers.
    """
    if (places := _places_by_model.get(model)) is None:
        paths = [name.rpartition(".") for name, _ in model.named_buffers()]
        places = [(model.get_submodule(path) if path else None, name) for path, _, name in paths]
        _places_by_model[model] = places
    return places

"""Saves and restores what a forward pass changes: random generators and the model's buffers."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.distributions import Distribution

_CHECK_INTERVAL = 100

_Place = tuple[nn.Module | None, str]  # None is the model itself, which must stay collectable.
_places_by_model: "WeakKeyDictionary[nn.Module, list[_Place]]" = WeakKeyDictionary()


def generator_states() -> dict[str, Any]:
    """Return the states of the global random generators of Python, NumPy and PyTorch."""
    return {**_torch_states(), **_python_numpy_states()}


def _python_numpy_states() -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": np.random.get_state()}


def _torch_states() -> dict[str, Any]:
    """Return PyTorch's generator states. Skip unused GPUs, since asking would start CUDA."""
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
    """Put the global random generators back to their present states when the block ends."""
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


class Generators:
    """Saves the states of the random generators before each update.

    The states of Python and NumPy are slow to copy, and few losses draw from them. So those two are
    saved only every `_CHECK_INTERVAL` updates, until an update is seen to draw from one.
    """

    def __init__(self) -> None:
        self._saved: dict[str, Any] = {}
        self._updates = 0
        self._draws_from_others = False

    def save(self) -> None:
        """Save the states. Call this before the forward pass."""
        check = self._draws_from_others or self._updates % _CHECK_INTERVAL == 0
        self._saved = generator_states() if check else _torch_states()
        self._updates += 1

    def after_backward(self) -> None:
        """Detect whether the update drew from Python's or NumPy's generator, if they were saved."""
        if "python" in self._saved and not self._draws_from_others:
            now = _python_numpy_states()
            saved = self._saved
            same = all(map(np.array_equal, now["numpy"], saved["numpy"]))
            self._draws_from_others = not same or now["python"] != saved["python"]

    def states(self) -> dict[str, Any]:
        """Return the saved states, with the current state of any generator that was not saved."""
        return {**generator_states(), **self._saved}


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


def _buffer_places(model: nn.Module) -> list[_Place]:
    """Return the submodule and name of each buffer in `model`.

    The list is cached, since walking a model is slow and most models have no buffers.
    """
    places = _places_by_model.get(model)
    if places is None:
        paths = [name.rpartition(".") for name, _ in model.named_buffers()]
        places = [(model.get_submodule(path) if path else None, name) for path, _, name in paths]
        _places_by_model[model] = places
    return places


@contextmanager
def distributions_unchecked() -> Iterator[None]:
    """Let a NaN through PyTorch's distributions, so that the update gets as far as the rules."""
    checked = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checked)

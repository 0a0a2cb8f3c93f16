"""Converts an extension's state to what JSON can hold and back, with each value's type kept."""

import builtins
from collections import Counter, defaultdict, deque
from importlib import import_module
from typing import Any

import numpy as np

_CONTAINERS = {kind.__name__: kind for kind in (tuple, set, frozenset, dict, Counter)}
_FACTORIES = (int, float, list, set, dict)  # Those that a `defaultdict` may have.


def encode(value: Any) -> Any:
    """Return `value` as JSON's types. All else becomes `{type's name: [items, its option]}`."""
    kind, option = type(value), None
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(encode, value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"numpy": [value.tolist(), value.dtype.name]}
    if kind.__name__ == "Tensor":
        return {"torch": [value.tolist(), [str(value.dtype).partition(".")[2], value.device.type]]}
    if kind is deque:
        option = value.maxlen
    elif kind is defaultdict and value.default_factory in _FACTORIES:
        option = value.default_factory.__name__
    elif kind not in _CONTAINERS.values():
        raise TypeError(f"a {kind.__name__} is not a number, a string, an array or a container")
    items = map(list, value.items()) if isinstance(value, dict) else value
    return {kind.__name__: [list(map(encode, items)), option]}


def decode(encoded: Any) -> Any:
    """Invert `encode`."""
    if not isinstance(encoded, dict):
        return list(map(decode, encoded)) if isinstance(encoded, list) else encoded
    ((name, (items, option)),) = encoded.items()
    if name == "numpy":
        return np.array(items, option)[()]
    if name == "torch":
        torch = import_module("torch")
        return torch.tensor(items, dtype=getattr(torch, option[0]), device=option[1])
    if name == "deque":
        return deque(decode(items), option)
    if name == "defaultdict":
        return defaultdict(getattr(builtins, option), decode(items))
    kind = _CONTAINERS[name]
    return kind(dict(decode(items)) if issubclass(kind, dict) else decode(items))

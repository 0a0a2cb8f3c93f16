"""Converts nested data to what JSON can hold, and back, with each value's type kept.

Whatever JSON lacks becomes a dict with one key that starts with `$`, as in `{"$tuple": [1, 2]}`.
Dumps, the state of a run and the results on their way to Tune's driver all use this form.
"""

import math
import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array

_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}  # Of a `defaultdict`.


class Codec:
    """Keeps arrays within the JSON, and refuses a value that would not come back as it is."""

    def put_array(self, array: Array, path: str) -> Any:
        """Return what stands for `array` in the JSON. `path` leads to it."""
        if array.dtype.kind not in "biuf":
            return self.encode_other(array, path)
        values = self.encode(array.ravel().tolist())
        return [array.dtype.name, list(array.shape), values]

    def get_array(self, reference: Any) -> Array:
        """Invert `put_array`."""
        dtype, shape, values = reference
        return np.array(self.decode(values), dtype).reshape(shape)

    def encode_other(self, value: Any, path: str) -> Any:
        """Encode a value of a type that `encode` does not know."""
        kind = type(value).__name__
        raise TypeError(f"a {kind} is not a number, a string, an array or a container")

    def encode(self, value: Any, path: str = "") -> Any:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return self._encode_items(value, path)
        if kind in _COLLECTIONS.values():
            return {f"${kind.__name__}": self._encode_items(value, path)}
        if kind is deque:
            return {"$deque": [self._encode_items(value, path), value.maxlen]}
        if kind is dict:
            return self._encode_dict(value, path)
        if kind is Counter:
            return {"$counter": self._encode_dict(value, path)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            factory = value.default_factory.__name__
            return {"$defaultdict": [factory, self._encode_dict(value, path)]}
        return self._encode_numbers(value, path)

    def _encode_items(self, items: Iterable[Any], path: str) -> list[Any]:
        return [self.encode(item, f"{path}/{index}") for index, item in enumerate(items)]

    def _encode_dict(self, mapping: Mapping[Any, Any], path: str) -> dict[str, Any]:
        items = [(key, self.encode(part, f"{path}/{key}")) for key, part in mapping.items()]
        if all(type(key) is str and not key.startswith("$") for key in mapping):
            return dict(items)
        return {"$items": [[self.encode(key, path), part] for key, part in items]}

    def _encode_numbers(self, value: Any, path: str) -> Any:
        if isinstance(value, bytes):
            return {"$bytes": self.put_array(np.frombuffer(value, np.uint8), path)}
        if isinstance(value, np.generic):
            return {"$scalar": self.put_array(np.asarray(value), path)}
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return {"$array": self.put_array(value, path)}
        torch = sys.modules.get("torch")  # If there is a tensor, PyTorch is loaded already.
        if torch is None or not isinstance(value, torch.Tensor):
            return self.encode_other(value, path)
        return self.encode_tensor(value, path)

    def encode_tensor(self, tensor: Any, path: str) -> Any:
        on_host = tensor.detach().to_dense().cpu()
        if str(tensor.dtype) == "torch.bfloat16":  # NumPy has no such type, and float32 holds it.
            encoded = {"$bfloat16": self.put_array(on_host.float().numpy(), path)}
        else:
            encoded = {"$tensor": self.put_array(on_host.numpy(), path)}
        return encoded if tensor.is_cpu else {"$device": [tensor.device.type, encoded]}

    def decode(self, encoded: Any) -> Any:
        """Invert `encode`."""
        if isinstance(encoded, list):
            return list(map(self.decode, encoded))
        if not isinstance(encoded, dict):
            return encoded
        mark = next(iter(encoded), "")
        if not mark.startswith("$"):
            return {key: self.decode(part) for key, part in encoded.items()}
        return self._decode_marked(mark, encoded[mark])

    def _decode_marked(self, mark: str, body: Any) -> Any:
        if mark in _COLLECTIONS:
            return _COLLECTIONS[mark](self.decode(body))
        match mark:
            case "$float":
                return float(body)
            case "$items":
                return dict(self.decode(body))
            case "$deque":
                return deque(self.decode(body[0]), body[1])
            case "$counter":
                return Counter(self.decode(body))
            case "$defaultdict":
                return defaultdict(_FACTORIES[body[0]], self.decode(body[1]))
            case "$bytes":
                return self.get_array(body).tobytes()
            case "$scalar":
                return self.get_array(body)[()]
            case "$array":
                return self.get_array(body)
            case "$tensor":
                return _as_tensor(self.get_array(body))
            case "$bfloat16":
                return _as_tensor(self.get_array(body)).bfloat16()
            case "$device":
                return self.decode(body[1]).to(body[0])
        raise ValueError(f"{mark} marks no type that this release knows")


def _as_tensor(array: Array) -> Any:
    import torch  # Only data that holds a tensor needs it.

    return torch.from_numpy(array)


encode = Codec().encode
decode = Codec().decode


def as_plain(value: Any) -> Any:
    """Describe settings as plain data, for a reader. Unlike `encode`, this cannot be inverted.

    A class or a function becomes its import path, and any other object `<its type>`.
    """
    if isinstance(value, np.generic | np.ndarray):
        return as_plain(value.tolist())
    if isinstance(value, Mapping):
        return {k if type(k) is int else str(k): as_plain(part) for k, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return (tuple if isinstance(value, tuple) else list)(map(as_plain, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", "")
    is_importable = module not in (None, "__main__") and name.isidentifier()
    return f"{module}:{name}" if is_importable else f"<{type(value).__name__}>"

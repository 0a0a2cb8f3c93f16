"""Stores nested tensors, arrays and plain data as a zip of `.npy` arrays and one JSON manifest.

Neither writing nor reading pickles anything, and `numpy.load` opens the file too.
"""

import json
import math
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.nested import Array

MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 * 2**20


class Archive:
    """Encodes a tree of tensors, arrays and plain data. Any other object is stored as `None`."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        self._arrays: dict[str, Array] = {}
        self._manifest = json.dumps(self._encode(tree, ""), allow_nan=False).encode()

    @property
    def size(self) -> int:
        """Return an upper bound on the file's bytes. A member has a header and its name twice."""
        members = {MANIFEST: len(self._manifest)} | {k: v.nbytes for k, v in self._arrays.items()}
        return sum(size + 2 * len(name) + 512 for name, size in members.items())

    def write(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(MANIFEST, self._manifest)
            for name, array in self._arrays.items():
                with archive.open(name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    def _encode(self, value: Any, path: str) -> Any:
        """Return `value` as JSON data. A type that JSON lacks becomes `{"$kind": ...}`."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"$bytes": self._member(np.frombuffer(value, np.uint8), path)}
        if isinstance(value, Tensor):
            tensor = value.detach().to_dense().cpu()
            if tensor.dtype == torch.bfloat16:  # NumPy has no such type, and float32 holds it.
                return {"$bfloat16": self._member(tensor.float().numpy(), path)}
            return {"$tensor": self._member(tensor.numpy(), path)}
        if isinstance(value, np.ndarray):
            return None if value.dtype.hasobject else {"$array": self._member(value, path)}
        if isinstance(value, Mapping):
            items = [(key, self._encode(part, f"{path}/{key}")) for key, part in value.items()]
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return dict(items)
            return {"$items": [[self._encode(key, path), part] for key, part in items]}
        if isinstance(value, list | tuple):
            parts = [self._encode(part, f"{path}/{index}") for index, part in enumerate(value)]
            return parts if isinstance(value, list) else {"$tuple": parts}
        return None

    def _member(self, array: Array, path: str) -> str:
        """Register `array` as a member of the zip, and return its unique file name."""
        stem = ascii(path[1:200])[1:-1].replace("\\", "_").replace("..", "_")
        name = f"{stem}.npy" if f"{stem}.npy" not in self._arrays else f"{len(self._arrays)}.npy"
        self._arrays[name] = array
        return name


def read_archive(file: IO[bytes]) -> Any:
    """Return the tree that is stored in `file`, and verify each member's checksum.

    The type of exception that a damaged file raises depends on the damage.
    """
    with zipfile.ZipFile(file) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it is compressed")  # Reading must take no more memory than disk.
        if archive.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"its manifest is over {MAX_MANIFEST_BYTES:,} bytes")

        def array(name: str) -> Array:
            with archive.open(name) as member:
                found: Array = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # The checksum is compared only at the member's end.
                    raise ValueError(f"{name} is longer than its header says")
                return found

        decoders: dict[str, Callable[[Any], Any]] = {
            "$float": float,
            "$tuple": tuple,
            "$items": dict,
            "$array": array,
            "$bytes": lambda name: array(name).tobytes(),
            "$tensor": lambda name: torch.from_numpy(array(name)),
            "$bfloat16": lambda name: torch.from_numpy(array(name)).bfloat16(),
        }

        def decode(node: dict[str, Any]) -> Any:
            kind = next(iter(node), "")
            return decoders[kind](node[kind]) if kind.startswith("$") else node

        return json.loads(archive.read(MANIFEST), object_hook=decode)

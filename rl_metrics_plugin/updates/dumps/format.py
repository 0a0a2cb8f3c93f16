"""Defines the dump's file: a zip of `.npy` arrays and one JSON manifest. The manual has its fields.

Reading it unpickles nothing, and `numpy.load` opens the file too. The config or the custom model
that a replay needs is one field of bytes, which only a replay loads.
"""

import io
import json
import math
import operator
import pickle
import zipfile
from collections.abc import Mapping
from copy import copy as copy_of
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import numpy as np
from torch import Tensor

from rl_metrics_plugin.common.codec import Codec
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.common.secrets import masked, masked_text
from rl_metrics_plugin.compat.checkpoints import upgrade_dump
from rl_metrics_plugin.compat.pickles import PLAIN_CLASSES
from rl_metrics_plugin.updates.dumps.columns import Suspect

FORMAT_VERSION = 2
SAMPLER = "sampler"  # The `trainer` of a dump that a crash in acting has left.
USERS_LOOP = "pytorch"
SB3 = "sb3"

MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 64 * 2**20

_DEEPEST = 4
_NO_FILE = "<no file>"


class DumpError(ValueError):
    """Signals that a dump is damaged, or cannot be used in the way that was asked for."""


class Archive(Codec):
    """Encodes a tree of tensors, arrays and plain data. Any other object is stored as `None`."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        self._arrays: dict[str, Array] = {}
        self._manifest = json.dumps(self.encode(tree), allow_nan=False).encode()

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

    def put_array(self, array: Array, path: str) -> str:
        """Register `array` as a member of the zip, and return its unique file name."""
        stem = ascii(path[1:200])[1:-1].replace("\\", "_").replace("..", "_")
        name = f"{stem}.npy"
        if name in self._arrays:
            name = f"{len(self._arrays)}.npy"
        self._arrays[name] = array
        return name

    def encode(self, value: Any, path: str = "") -> Any:
        return super().encode(value.item() if isinstance(value, np.generic) else value, path)

    def encode_tensor(self, tensor: Any, path: str) -> Any:
        return super().encode_tensor(tensor.cpu(), path)  # A dump opens without a GPU.

    def encode_other(self, value: Any, path: str) -> Any:
        """Store a subclass as its base class, and any other object as None."""
        if isinstance(value, Mapping):
            return self.encode(dict(value.items()), path)
        bases: tuple[Any, ...] = int, float, str, list, tuple
        for kind in bases:
            if isinstance(value, kind):
                return self.encode(kind(value), path)
        return None


@dataclass(frozen=True, kw_only=True)
class Dump:
    """Records one update: its batch, weights and gradients, and the state needed to replay it.

    The names of these fields are part of the file's format. The dump of a sampler's crash has only
    those without a default.
    """

    trainer: str
    written_at: float
    step: int
    number: int
    policy: str
    tower: int
    loss: float | None
    error: str | None  # What the forward pass raised, if it did.
    batch: dict[str, Any]
    weights: dict[str, Tensor]

    rules: list[str] = field(default_factory=list)
    terms: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0
    weight_norm: float = 0.0
    log_std: Tensor | None = None
    limits: dict[str, float] = field(default_factory=dict)  # Larger magnitudes are outliers.
    history: list[dict[str, float]] = field(default_factory=list)  # Oldest first.
    labels: dict[str, Any] = field(default_factory=dict)
    train_batch: dict[str, Any] = field(default_factory=dict)  # What `batch` was cut from.
    train_batch_labels: dict[str, Any] = field(default_factory=dict)
    normalizer: dict[str, Any] = field(default_factory=dict)
    train_batch_suspects: list[Suspect] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)  # In the forward pass's order.
    sharing_towers: int = 1
    sees_all_towers: bool = True  # Whether those towers are watched together with this one.
    optimizers: dict[str, Any] = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    code: bytes | None = None
    device: str = "cpu"
    precision: str = "float32"  # Or "tf32" or "bfloat16". It says how exact a replay can be.
    left_out: list[str] = field(default_factory=list)  # The fields that the size limit has emptied.
    cause: dict[str, Any] | None = None  # Then this is the root cause that the whole dump showed.

    @property
    def is_finite(self) -> bool:
        return math.isfinite((self.loss or 0) + self.grad_norm)

    def archive(self) -> Archive:
        """Encode the dump for writing, with the format's version."""
        suspects = list(map(vars, self.train_batch_suspects))
        fields = {**vars(self), "train_batch_suspects": suspects}
        return Archive({"format_version": FORMAT_VERSION, **fields})


def read_dump(file: IO[bytes], name: str) -> Dump:
    """Read a dump from `file`, or raise a `DumpError` that refers to the file as `name`."""
    try:
        fields = read_archive(file)
        version = fields.pop("format_version")
        if version in range(1, FORMAT_VERSION + 1):
            fields = upgrade_dump(fields, version)
            suspects = [Suspect(**item) for item in fields.pop("train_batch_suspects")]
            return Dump(**fields, train_batch_suspects=suspects)
    except Exception as error:
        raise damaged(name, error) from error
    raise DumpError(
        f"{name} has format version {version!r}, and this release reads versions up to"
        f" {FORMAT_VERSION}. Upgrade rl_metrics_plugin."
    )


def damaged(name: str, error: Exception) -> DumpError:
    """Return the error to raise when reading the dump called `name` has failed with `error`."""
    cause = f"{type(error).__name__}: {error}"
    return DumpError(f"{name} is damaged, or is no dump of rl_metrics_plugin ({cause:.200}).")


def read_archive(file: IO[bytes]) -> Any:
    """Return the tree that is stored in `file`, and verify each member's checksum.

    The type of exception that a damaged file raises depends on the damage.
    """
    with zipfile.ZipFile(file) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it is compressed")  # Reading must take no more memory than disk.
        if archive.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"its manifest is over {MAX_MANIFEST_BYTES:,} bytes")

        return _ArchiveReader(archive).decode(json.loads(archive.read(MANIFEST)))


class _ArchiveReader(Codec):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def get_array(self, reference: str) -> Array:
        with self._archive.open(reference) as member:
            array: Array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # The checksum is compared only at the member's end.
                raise ValueError(f"{reference} is longer than its header says")
        return array


class _MaskingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a masked copy in the place of each dict or text that holds a secret.

    `persistent_id` is the only hook that sees built-in types, and so every object's attributes.
    """

    def reducer_override(self, value: Any) -> Any:
        """Keep the name of the code's file, which cloudpickle drops and a replay prints."""
        if isinstance(value, CodeType) and value.co_filename != _NO_FILE:
            with_name = operator.methodcaller("replace", co_filename=value.co_filename)
            return with_name, (value.replace(co_filename=_NO_FILE),)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str):
            text = masked_text(value)
            return None if text == value else text
        if isinstance(value, dict):
            plain = {key: part for key, part in value.items() if _is_plain(part)}
            secrets = {key: part for key, part in masked(plain).items() if part != plain[key]}
            if secrets:
                copy = copy_of(value)
                copy.update(secrets)
                return copy
        return None


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` holds only texts and whole numbers, so that it can be copied and compared."""
    if type(value) in (dict, list, tuple) and depth < _DEEPEST:
        parts = value.values() if isinstance(value, dict) else value
        return all(_is_plain(part, depth + 1) for part in parts)
    return value is None or type(value) in (str, bytes, int, bool)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in PLAIN_CLASSES:
            return SimpleNamespace
        return super().find_class(module, name)

    def persistent_load(self, masked_copy: Any) -> Any:
        return masked_copy


def pickle_code(code: Any) -> bytes:
    """Pickle a config or a custom model, without the secrets in it."""
    # The first pass only learns the secrets, since a closure may hold one before its key is met.
    for _ in range(2):
        stream = io.BytesIO()
        _MaskingPickler(stream).dump(code)
    return stream.getvalue()


def unpickle_code(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()

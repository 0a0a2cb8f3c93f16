"""Pickles the config or the custom model that a replay needs, without the secrets in it."""

import io
import pickle
from copy import copy as copy_of
from typing import Any

import cloudpickle

from rl_metrics_plugin.common.secrets import masked, masked_text

_DEEPEST = 4


class _MaskingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a masked copy in the place of each dict or text that holds a secret.

    `persistent_id` is the only hook that sees built-in types, and so every object's attributes.
    """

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
    def persistent_load(self, masked_copy: Any) -> Any:
        return masked_copy


def dumps(code: Any) -> bytes:
    # The first pass only learns the secrets, since a closure may hold one before its key is met.
    for _ in range(2):
        stream = io.BytesIO()
        _MaskingPickler(stream).dump(code)
    return stream.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()

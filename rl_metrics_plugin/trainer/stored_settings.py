"""Keeps a run's config in its checkpoints as plain data, so that commands need no more."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_CLASS = re.compile(r"<class '(?!__main__)([\w.]+)\.(\w+)'>")  # As Tune writes one in params.json.
_CODE = re.compile(r"<.*>|functools\.partial\(.*", re.DOTALL)


def as_plain(value: Any) -> Any:
    """Replace a class or a function by its import path, and any other object by `<its type>`."""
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
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    is_importable = module not in (None, "__main__") and name.isidentifier()
    return f"{module}:{name}" if is_importable else f"<{type(value).__name__}>"


def usable(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Split stored settings into those that can be used again, and the names of the others."""
    restored = {key: _with_import_paths(value) for key, value in settings.items()}
    lost = [key for key, value in restored.items() if _holds_code(value)]
    return {key: value for key, value in restored.items() if key not in lost}, lost


def _with_import_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_import_paths(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_with_import_paths, value))
    match = isinstance(value, str) and _CLASS.fullmatch(value)
    return f"{match[1]}:{match[2]}" if match else value


def _holds_code(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_code, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_CODE.fullmatch(value))

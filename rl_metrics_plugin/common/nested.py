"""Reads numbers out of nested dicts, sequences, arrays and tensors, without importing PyTorch."""

import math
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
KeyPath = tuple[Any, ...]

_FLOATS = (float, np.floating)

MAX_DEPTH = 32
MAX_KEYS = 20_000
MAX_SEQUENCES = 100_000
SEQUENCES = (list, tuple, deque)
NUMBERS = (float, int, np.floating, np.integer, np.bool_, Real, Decimal)
# The types of nearly all values in a result. A lookup here is faster than `isinstance`.
PLAIN_NUMBERS = frozenset({float, np.float64, np.float32, np.int64, bool})


class TooLargeError(ValueError):
    """Signals that a value is nested past a limit, or contains itself."""


def is_mapping(value: object) -> bool:
    kind = type(value)
    return kind is dict or (kind not in PLAIN_NUMBERS and isinstance(value, Mapping))


def mapping_at(tree: Any, *path: Any) -> Mapping[Any, Any]:
    """Return the mapping at `path`, or an empty mapping if there is none."""
    for key in path:
        if not (type(tree) is dict or is_mapping(tree)) or (tree := tree.get(key)) is None:
            return {}
    return tree if type(tree) is dict or is_mapping(tree) else {}


def with_value(tree: Mapping[Any, Any], path: KeyPath, value: Any) -> dict[Any, Any]:
    """Return a copy of `tree` that has `value` at `path`. Other branches are shared with `tree`."""
    inner = with_value(mapping_at(tree, path[0]), path[1:], value) if path[1:] else value
    return {**tree, path[0]: inner}


def to_float(number: Any) -> float:
    """Convert `number` to a float, or to an infinity if it is too large for one."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def to_array(value: Any) -> Array | None:
    """Convert a real-valued array or tensor to a NumPy array. Return None for anything else."""
    if isinstance(value, np.ma.MaskedArray):
        value = value.compressed()
    elif hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16
            value = value.float()
        value = value.numpy()
    elif not hasattr(value, "__array__"):
        return None
    array = np.asarray(value)
    return array if array.dtype.kind in "biuf" else None


def all_numbers(value: Any) -> Array | None:
    """Return the numbers in a number, array, tensor or ragged sequence as a flat float64 array.

    Return None if `value` holds anything else. Raise `TooLargeError` past `MAX_DEPTH` levels or
    `MAX_SEQUENCES` sequences.
    """
    parts = []
    pending = [(value, 0)]
    sequences = 0
    while pending:
        item, depth = pending.pop()
        if isinstance(item, NUMBERS):
            parts.append(np.array([to_float(item)]))
        elif isinstance(item, SEQUENCES):
            sequences += 1
            if depth > MAX_DEPTH or sequences > MAX_SEQUENCES:
                raise TooLargeError(
                    f"it contains itself, or more than {MAX_DEPTH} levels"
                    f" or {MAX_SEQUENCES:,} lists"
                )
            kinds = set(map(type, item))
            if all(issubclass(kind, NUMBERS) for kind in kinds):
                parts.append(_floats(item))
            elif dict in kinds or str in kinds:
                return None
            else:
                pending.extend((child, depth + 1) for child in reversed(item) if child is not None)
        elif (array := to_array(item)) is not None:
            parts.append(array.astype(np.float64).ravel())
        else:
            return None
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0), *parts])


def _floats(numbers: Any) -> Array:
    try:
        return np.fromiter(numbers, np.float64, len(numbers))
    except OverflowError:
        return np.array([to_float(number) for number in numbers])


def scalar(value: Any) -> float | None:
    """Return the one number that `value` holds, or None if it holds none or several."""
    if value is None or type(value) is float:
        return value
    if isinstance(value, NUMBERS):
        return to_float(value)
    numbers = None if is_mapping(value) else all_numbers(value)
    return float(numbers[0]) if numbers is not None and numbers.size == 1 else None


def count(value: Any) -> int | None:
    """Return `value` as a count of steps or episodes, or None if it cannot be one."""
    number = None if value is None else scalar(value)
    if number is None or not 0 <= number < 2**63:
        return None
    return int(value) if isinstance(value, int) else round(number)


def is_nan(value: object) -> bool:
    return isinstance(value, _FLOATS) and math.isnan(value)


def flatten(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """Join nested keys with `/`, level by level as Tune does. An empty dict stays as a value."""
    flat: dict[str, Any] = {}
    branches: list[tuple[KeyPath, Any]] = [((), tree)]
    for path, branch in branches:
        for key, value in branch.items():
            if is_mapping(value) and value and len(path) < MAX_DEPTH:
                branches.append(((*path, str(key)), value))
            else:
                flat["/".join((*path, str(key)))] = value
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Nest the keys that Tune joined with `/`. A key that is also a prefix of others is lost."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = str(key).split("/")
        branch = nested
        for parent in parents:
            if not isinstance(branch.get(parent), dict):
                branch[parent] = {}
            branch = branch[parent]
        branch.setdefault(name, dict(value) if is_mapping(value) else value)
    return nested

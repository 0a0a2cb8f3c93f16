"""Measures how large the values in a batch's columns are, and finds the row with the worst one."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_metrics_plugin.common.nested import Array

Columns = Mapping[str, Any]  # A batch: tensors or arrays, perhaps nested in dicts and tuples.

# In these columns only a NaN is a fault. A healthy policy gives a masked action -inf or float32's
# lowest value, and the density of a narrow distribution has no upper bound.
UNBOUNDED = frozenset(
    {"outputs", "target_outputs", "magnet_outputs", "action_dist_inputs", "q_values", "action_prob"}
)


def float_columns(batch: Columns) -> dict[str, Tensor | Array]:
    """Return the floating-point columns by path, such as `obs/position`.

    Integers cannot blow up and `infos` feed no loss, so both are left out.
    """
    found: dict[str, Tensor | Array] = {}
    _add_float_leaves(found, "", (item for item in batch.items() if item[0] != "infos"))
    return found


def _add_float_leaves(found: dict[str, Tensor | Array], prefix: str, items: Iterable[Any]) -> None:
    for key, value in items:
        if isinstance(value, Tensor):
            if value.is_floating_point() and value.numel():
                found[f"{prefix}{key}"] = value
        elif isinstance(value, np.ndarray):
            if value.dtype.kind == "f" and value.size:
                found[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping | tuple | list):
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            _add_float_leaves(found, f"{prefix}{key}/", parts)


def magnitudes(batch: Columns) -> dict[str, Tensor | float]:
    """Return each column's largest absolute value, or NaN. Tensors stay on their device."""
    return {
        path: column.abs().max() if isinstance(column, Tensor) else float(np.abs(column).max())
        for path, column in float_columns(batch).items()
    }


@dataclass(frozen=True)
class Suspect:
    """Locates the first non-finite value of a column, or else its largest value."""

    column: str
    row: tuple[int, ...]
    entry: tuple[int, ...]  # The index within that row.
    value: float
    count: int  # How many values are not finite, or else how many are past the limit.
    size: int
    labels: dict[str, Any]  # Where the row came from.
    details: dict[str, Any] = field(default_factory=dict)  # Such as its episode, and its `info`.


def suspects(
    batch: Columns, labels: Columns, limits: Mapping[str, float], real_sequences: int | None = None
) -> list[Suspect]:
    """Return a `Suspect` for each column with a value that is not finite or is past its limit.

    A batch [T, B, ...] that ends with padding gives `real_sequences`, and the rest is left out.
    """
    found = []
    sources = {name: _array(label) for name, label in labels.items()}
    row_axes = max((source.ndim for source in sources.values()), default=1)
    for path, column in float_columns(batch).items():
        values = np.atleast_1d(_array(column))
        if real_sequences is not None:
            values = values[:, :real_sequences]
        broken = np.isnan(values) if path in UNBOUNDED else ~np.isfinite(values)
        sizes = np.abs(values)
        bad = broken if broken.any() else sizes > np.float64(limits.get(path, math.inf))
        if bad.any():
            worst = (broken if broken.any() else sizes).argmax()
            index = tuple(map(int, np.unravel_index(worst, values.shape)))
            row = index[:row_axes]
            entry = index[row_axes:]
            known = {k: v[row].item() for k, v in sources.items() if _has_row(v, row)}
            value = float(values[index])
            found.append(Suspect(path, row, entry, value, int(bad.sum()), values.size, known))
    return found


def _has_row(source: Array, row: tuple[int, ...]) -> bool:
    return len(row) == source.ndim and all(np.less(row, source.shape))


def _array(value: Any) -> Array:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

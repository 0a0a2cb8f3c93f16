"""Reads RLlib's batches, losses and coefficients, on either API stack."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LABELS = {"episode": "eps_id", "step": "t"}


def columns_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the raw columns. Reading a `SampleBatch` would convert them and mark them as used."""
    return dict(dict.items(batch)) if isinstance(batch, dict) else dict(batch)


def labels_of(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that say where each row came from."""
    return {label: columns[key] for label, key in _LABELS.items() if key in columns}


def log_std_of(outputs: Any, distribution: Any) -> Tensor | None:
    """Return the log standard deviations in a Gaussian policy's outputs, or None for another."""
    kind = getattr(distribution, "func", distribution)  # The old stack's is a `partial`.
    is_gaussian = "Gaussian" in getattr(kind, "__name__", "")
    return outputs.chunk(2, -1)[1] if is_gaussian and isinstance(outputs, Tensor) else None


def real_steps(columns: Mapping[str, Any]) -> Any:
    """Return the mask of the rows that are real steps, or None if a batch has no other rows."""
    if "loss_mask" in columns or (lengths := columns.get("seq_lens")) is None or not len(lengths):
        return columns.get("loss_mask")
    lengths = torch.as_tensor(lengths)  # The old stack pads sequences, and lays them end to end.
    steps = torch.arange(len(columns["rewards"]) // len(lengths), device=lengths.device)
    return (steps < lengths[:, None]).ravel()


def coefficients_of(owner: Any) -> dict[tuple[Any, ...], Any]:
    """Return the numbers and tensors in a learner's or a policy's public attributes, by path.

    That is where losses find their KL and entropy coefficients, and SAC its temperature.
    """
    public = {name: value for name, value in vars(owner).items() if not name.startswith("_")}
    return dict(_numbers(public, ()))


def _numbers(holder: Mapping[Any, Any], path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    for key, value in list(holder.items()):
        if isinstance(value, Real | Tensor):
            yield (*path, key), value
        elif hasattr(value, "_curr_value"):  # A `Scheduler`.
            yield (*path, key, "_curr_value"), value._curr_value
        elif isinstance(value, dict) and not path and key != "config":
            yield from _numbers(value, (key,))


def set_coefficients(owner: Any, coefficients: Mapping[tuple[Any, ...], Any]) -> None:
    for (*parents, key), value in coefficients.items():
        holder = vars(owner)
        for parent in parents:
            holder = holder[parent] if isinstance(holder[parent], dict) else vars(holder[parent])
        with suppress(KeyError):
            if isinstance(holder[key], nn.Parameter):  # An optimizer holds this very object.
                holder[key].data.copy_(value)
                continue
        holder[key] = value


def forget_td_errors(td_errors: Iterable[Any]) -> None:
    """Zero the TD errors of a skipped update, which would become replay priorities.

    A NaN would crash the replay buffer, and a step with a priority of 1e30 would never leave it.
    """
    for errors in td_errors:
        if isinstance(errors, Tensor):
            errors.detach().zero_()


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    is_array = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "fiu"
    return is_array or isinstance(value, Real)


def as_number(value: Any) -> Tensor | float:
    """Return a single number as a float, or as a 0-d tensor that stays on its device."""
    if isinstance(value, Tensor):
        return value.reshape(()) if value.ndim else value
    return float(np.asarray(value).item())

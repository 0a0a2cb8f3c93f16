"""What dumps need from RLlib, on either API stack."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from ray import cloudpickle
from torch import Tensor, nn

_LABELS = {"episode": "eps_id", "step": "t"}


def columns_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Past a `SampleBatch`'s own access, which converts each column and notes it as used."""
    return dict(dict.items(batch)) if isinstance(batch, dict) else dict(batch)


def labels_of(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {label: columns[key] for label, key in _LABELS.items() if key in columns}


def log_std_of(outputs: Any, distribution: Any) -> Tensor | None:
    kind = getattr(distribution, "func", distribution)  # The old stack's is a `partial`.
    is_gaussian = "Gaussian" in getattr(kind, "__name__", "")
    return outputs.chunk(2, -1)[1] if is_gaussian and isinstance(outputs, Tensor) else None


def pickled(code: object) -> bytes | None:
    with suppress(Exception):  # Without it, a dump can still be explained.
        return bytes(cloudpickle.dumps(code))
    return None


def coefficients_of(owner: Any) -> dict[tuple[Any, ...], Any]:
    """The numbers and tensors that a learner or policy keeps in public attributes, by path.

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
    """After a skip. As replay priorities, a NaN would crash the buffer, and 1e30 never leave."""
    for each in td_errors:
        if isinstance(each, Tensor):
            each.detach().zero_()


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    is_array = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "fiu"
    return is_array or isinstance(value, Real)


def as_number(value: Any) -> Tensor | float:
    """A tensor stays on its device."""
    if isinstance(value, Tensor):
        return value.reshape(()) if value.ndim else value
    return float(np.asarray(value).item())

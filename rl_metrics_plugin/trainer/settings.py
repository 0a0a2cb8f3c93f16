"""Fills a dataclass of settings from a plain dict, and says exactly what is wrong with one."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.validate import ExpectedError, Validator, nearest, number, sequence


class ConfigError(ValueError):
    """A setting cannot be used. `path` leads to its key in the dict."""

    def __init__(self, message: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain `ValueError`, since Tune stores a trial's error in its folder."""
        return ValueError, self.args


def setting(default: Any, check: Validator, help_: str, *, keys: str = "") -> Any:
    """A dataclass field. `keys` are its names in the dict, if not just the field's name."""
    metadata = {"check": check, "help": help_, "keys": tuple(keys.split())}
    return dataclasses.field(default=default, metadata=metadata)


def keys_of(field: "dataclasses.Field[Any]") -> tuple[str, ...]:
    return field.metadata["keys"] or (field.name,)


def settings_of(kind: Any) -> list["dataclasses.Field[Any]"]:
    """Return the fields of a dataclass that `setting` has made."""
    return [field for field in dataclasses.fields(kind) if field.metadata]


def parse(kind: type, given: Mapping[Any, Any], within: tuple[str, ...] = ()) -> dict[str, Any]:
    """Validate the given settings, and return them under the names of their fields."""
    fields = {key: field for field in settings_of(kind) for key in keys_of(field)}
    values: dict[str, Any] = {}
    for key, value in given.items():
        path = (*within, str(key))
        name = ".".join(path)
        if key not in fields:
            hint = f"The nearest valid one is {nearest(str(key), fields)!r}."
            raise ConfigError(f"There is no setting {name!r}. {hint}", path)
        field = fields[key]
        try:
            value = (
                None if value is None and field.default is None else field.metadata["check"](value)
            )
        except ExpectedError as expected:
            raise ConfigError(f"{name} must be {expected}, not {value!r}.", path) from None
        if field.name in values and values[field.name] != value:
            both = " and ".join(each for each in keys_of(field) if each in given)
            raise ConfigError(f"{both} are one setting, and differ. Give only one.", path)
        values[field.name] = value
    return values


def schedule(value: Any) -> tuple[tuple[float, float], ...]:
    description = "a list of [step, value] with rising steps and no negative number"
    points = sequence(sequence(number(), description, 2), description)(value)
    if not points or any(a[0] >= b[0] for a, b in itertools.pairwise(points)):
        raise ExpectedError(description)
    return points  # type: ignore[no-any-return]

"""Fills a dataclass of settings from a plain dict, and says exactly what is wrong with one."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.common.validate import (
    ExpectedError,
    Validator,
    number,
    sequence,
    spelling_hint,
)


class ConfigError(ValueError):
    """A setting cannot be used. `path` leads to its key in the dict."""

    def __init__(self, message: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(masked_text(message))
        self.path, self.parts = path, [self]

    @classmethod
    def of_all(cls, errors: Sequence["ConfigError"]) -> "ConfigError":
        """Join errors into one, with a line for each. `parts` lists them."""
        parts = [part for error in errors for part in error.parts]
        joined = cls("\n".join(map(str, parts)), parts[0].path)
        joined.parts = parts
        return joined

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
    values, errors = parse_valid(kind, given, within)
    if errors:
        raise ConfigError.of_all(errors)
    return values


def parse_valid(
    kind: type, given: Mapping[Any, Any], within: tuple[str, ...] = ()
) -> tuple[dict[str, Any], list[ConfigError]]:
    """Return the settings that are valid, and an error for each of the others."""
    fields = {key: field for field in settings_of(kind) for key in keys_of(field)}
    values: dict[str, Any] = {}
    errors = []
    for key, value in given.items():
        path = (*within, str(key))
        try:
            if key not in fields:
                hint = spelling_hint(str(key), fields)
                raise ConfigError(f"There is no setting {'.'.join(path)!r}.{hint}", path)
            field = fields[key]
            checked = _checked(field, value, path)
            if values.setdefault(field.name, checked) not in [checked]:
                both = " and ".join(each for each in keys_of(field) if each in given)
                raise ConfigError(f"{both} are one setting, and differ. Give only one.", path)
        except ConfigError as error:
            errors += error.parts
    return values, errors


def _checked(field: "dataclasses.Field[Any]", value: Any, path: tuple[str, ...]) -> Any:
    try:
        return None if value is None and field.default is None else field.metadata["check"](value)
    except ExpectedError as expected:
        raise ConfigError(f"{'.'.join(path)} must be {expected}, not {value!r}.", path) from None


def schedule(value: Any) -> tuple[tuple[float, float], ...]:
    description = "a list of [step, value] with rising steps and no negative number"
    points = sequence(sequence(number(), description, 2), description)(value)
    if not points or any(a[0] >= b[0] for a, b in itertools.pairwise(points)):
        raise ExpectedError(description)
    return points  # type: ignore[no-any-return]

"""Fills a dataclass of settings from a plain dict, and says exactly what is wrong with one."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Validator = Callable[[Any], Any]  # Returns the value in its stored form, or raises `ExpectedError`.


class ConfigError(ValueError):
    """A setting cannot be used. `path` leads to its key in the dict."""

    def __init__(self, message: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.path = path


class ExpectedError(Exception):
    """Its text completes "<key> must be ..."."""


def setting(default: Any, check: Validator, help_: str, *, keys: str = "") -> Any:
    """A dataclass field. `keys` are its names in the dict, if not just the field's name."""
    metadata = {"check": check, "help": help_, "keys": tuple(keys.split())}
    return dataclasses.field(default=default, metadata=metadata)


def keys_of(field: "dataclasses.Field[Any]") -> tuple[str, ...]:
    return field.metadata["keys"] or (field.name,)


def parse(kind: type[T], given: Mapping[Any, Any], within: tuple[str, ...] = ()) -> T:
    fields = {key: f for f in dataclasses.fields(kind) for key in keys_of(f)}  # type: ignore[arg-type]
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
    return kind(**values)


def nearest(word: str, words: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(words), n=1, cutoff=0)[0]


def number(low: float = 0, high: float = math.inf, *, above: bool = False) -> Validator:
    span = f"above {low:g}" if above else f"of {low:g} or more"
    span = span if high == math.inf else f"{span}, up to {high:g}"
    expected = "a number" if low == -math.inf else f"a number {span}"

    def check(value: Any) -> float:
        if not (_is_number(value) and low <= value <= high) or (above and value == low):
            raise ExpectedError(expected)
        return float(value)

    return check


def whole(low: int) -> Validator:
    def check(value: Any) -> int:
        if not (_is_number(value) and value >= low and value == int(value)):
            raise ExpectedError(f"a whole number of {low} or more")
        return int(value)

    return check


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(value) < 1e300  # type: ignore[operator]


def flag(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ExpectedError("True or False")
    return bool(value)


def one_of(*choices: str) -> Validator:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ExpectedError(" or ".join(map(repr, choices)))
        return value

    return check


def instance(kinds: Any, description: str) -> Validator:
    def check(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise ExpectedError(description)
        return value

    return check


def sequence(item: Validator, description: str, length: int | None = None) -> Validator:
    def check(value: Any) -> tuple[Any, ...]:
        try:
            if isinstance(value, list | tuple) and length in (None, len(value)):
                return tuple(map(item, value))
        except ExpectedError:
            pass
        raise ExpectedError(description)

    return check


def schedule(value: Any) -> tuple[tuple[float, float], ...]:
    description = "a list of [step, value] with rising steps and no negative number"
    points = sequence(sequence(number(), description, 2), description)(value)
    if not points or any(a[0] >= b[0] for a, b in itertools.pairwise(points)):
        raise ExpectedError(description)
    return points  # type: ignore[no-any-return]

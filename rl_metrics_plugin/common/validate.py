"""Validators for the arguments of callbacks and the settings of the trainer.

A validator takes a value and returns it in its normal form, or raises `ExpectedError`.
"""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

Validator = Callable[[Any], Any]

_MOST_DIFFERENCES = 3  # The letters that a misspelling lacks, plus those that it adds.


class ExpectedError(Exception):
    """A value is not valid. The text completes the sentence "<name> must be ..."."""

    def __init__(self, expected: str, kind: type[Exception] = TypeError) -> None:
        super().__init__(expected)
        self.kind = kind  # What to raise if the value is an argument.


def check_arguments(owner: str, values: Mapping[str, Any], /, **validators: Validator) -> None:
    """Raise a `TypeError` or a `ValueError`, which names `owner`, for the first invalid value."""
    for name, validator in validators.items():
        try:
            validator(values[name])
        except ExpectedError as error:
            raise error.kind(f"{owner}: {name} must be {error}, not {values[name]!r}") from None


def spelling_hint(word: str, words: Iterable[str]) -> str:
    """Return a sentence that names the one of `words` that `word` misspells, or else nothing.

    The sentence starts with a space. Names that merely share a part, such as `num_`, do not count.
    """

    def differences(other: str) -> int:
        if sorted(other) == sorted(word.lower()):  # Letters are swapped.
            return 0
        blocks = difflib.SequenceMatcher(None, word.lower(), other).get_matching_blocks()
        return len(word) + len(other) - 2 * sum(block.size for block in blocks)

    best = min(words, key=differences)
    is_close = differences(best) <= min(_MOST_DIFFERENCES, len(word) // 2)
    return f" The nearest valid one is {best!r}." if is_close else ""


def within(low: float, high: float, expected: str = "") -> Validator:
    """Accept a number from `low` to `high`, both included. `expected` rewords the error."""
    expected = expected or f"a number from {low} to {high}"

    def check(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise ExpectedError(expected)
        if not low <= value <= high:  # type: ignore[operator]
            raise ExpectedError(expected, ValueError)
        return float(value)

    return check


def number(low: float = 0, high: float = math.inf, *, above: bool = False) -> Validator:
    """Accept a finite number from `low` to `high`. With `above`, `low` itself is refused."""
    span = f"above {low:g}" if above else f"of {low:g} or more"
    span = span if high == math.inf else f"{span}, up to {high:g}"
    lowest = math.nextafter(low, math.inf) if above else max(low, -1e300)
    return within(lowest, min(high, 1e300), "a number" if low == -math.inf else f"a number {span}")


def whole(low: int, high: float = math.inf) -> Validator:
    """Accept a whole number, also when it is written as a float such as `1e5`."""
    expected = f"a whole number of {low} or more" + f", up to {high:,}" * (high < math.inf)

    def check(value: Any) -> int:
        if not within(low, min(high, 1e300), expected)(value).is_integer():
            raise ExpectedError(expected)
        return int(value)

    return check


def seconds(*, above_zero: bool = True) -> Validator:
    """Accept a duration of up to a day."""
    return number(0, 86_400, above=above_zero)


def optional(validator: Validator) -> Validator:
    return lambda value: None if value is None else validator(value)


def flag(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ExpectedError("True or False")
    return bool(value)


def one_of(*choices: str) -> Validator:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ExpectedError(" or ".join(map(repr, choices)), ValueError)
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

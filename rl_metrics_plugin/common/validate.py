"""Checks the numbers that a callback is built with."""

import math
from numbers import Integral, Real
from typing import Any

DAY_S = 86_400


def check_whole(owner: str, name: str, value: Any, low: int, high: float = math.inf) -> None:
    span = f"of {low} or more" if high == math.inf else f"from {low} to {high:,}"
    _check(f"{owner}: {name} must be a whole number {span}", value, Integral, low, high)


def check_number(owner: str, name: str, value: Any, low: float, high: float) -> None:
    _check(f"{owner}: {name} must be a number from {low} to {high}", value, Real, low, high)


def check_seconds(owner: str, name: str, value: Any, *, allow_zero: bool = False) -> None:
    low, span = (0, "0 or more") if allow_zero else (math.ulp(0), "above 0")
    _check(f"{owner}: {name} must be {span}, up to a day", value, Real, low, DAY_S)


def _check(expected: str, value: Any, kind: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{expected}, not {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{expected}, not {value!r}")

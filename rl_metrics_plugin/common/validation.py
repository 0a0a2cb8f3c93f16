"""Validates settings and options with pydantic, and words its errors for a reader.

A field is annotated with what is expected of it, as in `Annotated[int, whole(1)]`.
"""

import difflib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    InstanceOf,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import PydanticCustomError, core_schema

_MOST_DIFFERENCES = 3  # The letters that a misspelling lacks, plus those that it adds.
_WRONG_TYPE = "wrong_type"
_WRONG_VALUE = "wrong_value"
_ERRORS_OF_VALUE = {"greater_than", "greater_than_equal", "less_than_equal", "finite_number"}
_ERRORS_OF_VALUE |= {"literal_error"}

M = TypeVar("M", bound=BaseModel)


class Validated(BaseModel):
    """A frozen model that refuses unknown keys. `model_fields_set` names those that were given."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)


@dataclass(frozen=True, eq=False)
class Expected:
    """A type for pydantic, with the words that complete the sentence "<name> must be ..."."""

    kind: Any
    words: str

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        schema = handler.generate_schema(self.kind)
        return core_schema.no_info_wrap_validator_function(self._validate, schema)

    def _validate(self, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value.item() if isinstance(value, np.generic) else value)
        except ValidationError as error:
            first = error.errors()[0]
            words = self.words
            if first["type"] == "value_error":  # A validator of ours says what it has found.
                words += f" ({first['ctx']['error']})"
            kind = _WRONG_VALUE if first["type"] in _ERRORS_OF_VALUE else _WRONG_TYPE
            raise PydanticCustomError(kind, "{words}", {"words": words}) from None

    @functools.cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(Annotated[Any, self])


class Problem(NamedTuple):
    """One thing that is wrong. `path` leads to its key."""

    path: tuple[str, ...]
    text: str
    is_wrong_type: bool = False


def problems_in(
    error: ValidationError, model: type[BaseModel], written_as: Mapping[str, str] | None = None
) -> list[Problem]:
    """Word each of pydantic's errors. `written_as` has the user's own spelling of some keys."""
    problems = []
    for detail in error.errors():
        path = tuple(map(str, detail["loc"]))
        key = ".".join(path)
        key = (written_as or {}).get(key, key)
        if detail["type"] in ("extra_forbidden", "invalid_key"):
            hint = spelling_hint(path[-1], _keys_at(model, path[:-1]))
            if path[-1] in _keys_at(model, ()):
                hint = f" Move it up, out of {path[0]}."
            text = f"There is no setting {key!r}.{hint}"
        else:
            words = "a dict" if detail["type"] == "model_type" else detail["msg"]
            text = f"{key} must be {words}, not {detail['input']!r}."
        problems.append(Problem(path, text, detail["type"] != _WRONG_VALUE))
    return problems


def _keys_at(model: Any, path: tuple[str, ...]) -> list[str]:
    for key in path:
        model = model.model_fields[key].annotation
    return [each.alias or name for name, each in model.model_fields.items()]


def validated(model: type[M], owner: str, arguments: Mapping[str, Any]) -> M:
    """Build `model` from the arguments of `owner`, or raise an error that names every bad one."""
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        raise _error_of(owner, problems_in(error, model)) from None


def check_arguments(owner: str, values: Mapping[str, Any], /, **expected: Expected) -> None:
    """Do what `validated` does, for a few arguments that have no model of their own."""
    problems = []
    for name, expectation in expected.items():
        try:
            expectation.adapter.validate_python(values[name])
        except ValidationError as error:
            detail = error.errors()[0]
            text = f"{name} must be {detail['msg']}, not {values[name]!r}."
            problems.append(Problem((name,), text, detail["type"] != _WRONG_VALUE))
    if problems:
        raise _error_of(owner, problems)


def _error_of(owner: str, problems: Sequence[Problem]) -> Exception:
    kind = TypeError if any(problem.is_wrong_type for problem in problems) else ValueError
    return kind("\n".join(f"{owner}: {problem.text.removesuffix('.')}" for problem in problems))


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


def within(low: float, high: float) -> Expected:
    """Expect a number from `low` to `high`, both included."""
    kind = Annotated[float, Field(strict=True, ge=low, le=high)]
    return Expected(kind, f"a number from {low} to {high}")


def number(low: float = 0, high: float = math.inf, *, above: bool = False) -> Expected:
    """Expect a finite number from `low` to `high`. With `above`, `low` itself is refused."""
    if low == -math.inf:
        words = "a number"
    elif above:
        words = f"a number above {low:g}"
    else:
        words = f"a number of {low:g} or more"
    if high < math.inf:
        words += f", up to {high:g}"
    lower_bound = Field(gt=low) if above else Field(ge=low)
    bounds = Field(strict=True, allow_inf_nan=False, le=high)
    return Expected(Annotated[float, bounds, lower_bound], words)


def whole(low: int, high: int | None = None) -> Expected:
    """Expect a whole number, also when it is written as a float such as `1e5`."""
    words = f"a whole number of {low} or more"
    if high is not None:
        words += f", up to {high:,}"
    bounds = Field(strict=True, ge=low, le=high)
    return Expected(Annotated[int, bounds, BeforeValidator(_as_int_if_whole)], words)


def _as_int_if_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def seconds(*, above_zero: bool = True) -> Expected:
    """Expect a duration of up to a day."""
    return number(0, 86_400, above=above_zero)


def one_of(*choices: str | None) -> Expected:
    words = " or ".join(repr(choice) for choice in choices if choice is not None)
    return Expected(Literal[choices], words)


FLAG = Expected(Annotated[bool, Field(strict=True)], "True or False")
TEXT = Expected(Annotated[str, Field(strict=True)], "a string")
DICT = Expected(InstanceOf[Mapping], "a dict")  # type: ignore[type-arg]

Flag = Annotated[bool, FLAG]
Count = Annotated[int, whole(1)]
CountOrZero = Annotated[int, whole(0)]
Positive = Annotated[float, number(above=True)]
PositiveOrZero = Annotated[float, number()]
Share = Annotated[float, number(0, 1)]

"""The forms that the trainer's settings take, each with the words for an error."""

import itertools
import os
import pkgutil
from collections.abc import Callable, Mapping, Set
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf
from pydantic_core import PydanticCustomError

from rl_metrics_plugin.common.validation import DICT, TEXT, Count, Expected, PositiveOrZero
from rl_metrics_plugin.trainer.curriculum import parse_stages

Schedule = tuple[tuple[float, float], ...]

Arguments = Annotated[Mapping[str, Any], DICT]
_NameOrCallable = Annotated[str, Field(strict=True)] | Callable[..., Any]
_Layer = tuple[Count, Count, Count] | tuple[Count, Count, Count, Literal["same", "valid"]]

CALLABLE = Expected(Callable[..., Any], "a callable")
ENV_OR_NONE = Expected(_NameOrCallable | None, "a gymnasium id, a registered name or a callable")

LOCATION = Expected(InstanceOf[str] | InstanceOf[os.PathLike], "a path or a URI")  # type: ignore[type-arg]
MAPPING = Expected(Callable[..., Any] | Arguments, "a function or a dict from agent to policy")


def _require(holds: object) -> None:
    """Refuse a value in a validator. Its `Expected` says what is wanted."""
    if not holds:
        raise PydanticCustomError("invalid", "invalid")


def _as_list(value: Any) -> Any:
    """pydantic would also make a tuple of a set or of a generator."""
    _require(isinstance(value, list | tuple))
    return value


def _list_of(item: Any) -> Any:
    return Annotated[tuple[item, ...], BeforeValidator(_as_list)]


def _without_valid(layer: tuple[Any, ...]) -> tuple[Any, ...]:
    return layer[:3] if layer[3:] == ("valid",) else layer


def _imported(value: Any) -> Any:
    if not (isinstance(value, str) and ":" in value):
        return value
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError) as error:
        raise ValueError(str(error)) from None


def _rising(points: Schedule) -> Schedule:
    _require(points and all(a[0] < b[0] for a, b in itertools.pairwise(points)))
    return points


def _whole_above_one(gpus: float) -> float:
    _require(gpus <= 1 or gpus.is_integer())
    return gpus


def _policy_ids(value: Any) -> tuple[str, ...]:
    """RLlib's dict of policies will do, as long as it says nothing about them."""
    _require(isinstance(value, list | tuple | Set | Mapping) and value)
    _require(not isinstance(value, Mapping) or not any(value.values()))
    _require(all(isinstance(each, str) for each in value))
    return tuple(sorted(set(value)))


def _settings_by_policy(value: Any) -> dict[str, Mapping[str, Any]]:
    given = value if isinstance(value, Mapping) else {}
    settings = {policy: given.get(policy) or {} for policy in _policy_ids(list(given) or value)}
    _require(all(isinstance(own, Mapping) for own in settings.values()))
    return settings


def _with_arguments(wrapper: Any) -> tuple[Any, Any]:
    if isinstance(wrapper, Mapping) and len(wrapper) == 1:
        ((path, arguments),) = wrapper.items()
        return path, arguments or {}
    return wrapper, {}


def dict_if_none(value: Any) -> Any:
    return {} if value is None else value


_Wrapper = Annotated[tuple[_NameOrCallable, Arguments], BeforeValidator(_with_arguments)]
GPUS = Expected(
    Annotated[PositiveOrZero, AfterValidator(_whole_above_one)],
    "a number from 0 to 1, or a whole number",
)
POLICY_IDS = Expected(
    Annotated[Any, AfterValidator(_policy_ids)], "a list of one or more policy ids"
)
SIZES = Expected(_list_of(Count), "a list of layer sizes")
FILTERS = Expected(
    _list_of(Annotated[_Layer, AfterValidator(_without_valid)]),
    'a list of [channels, kernel size, stride], each with "same" after it to pad it',
)
MODULE_CLASS = Expected(
    Annotated[Callable[..., Any], BeforeValidator(_imported)],
    "an nn.Module class, or its import path as module:Class",
)
SCHEDULE = Expected(
    Annotated[_list_of(tuple[PositiveOrZero, PositiveOrZero]), AfterValidator(_rising)],
    "a list of [step, value] with rising steps and no negative number",
)
WRAPPERS = Expected(
    _list_of(_Wrapper), "a list of import paths, each alone or as {path: {argument: value}}"
)


POLICIES = Expected(
    Annotated[Any, AfterValidator(_settings_by_policy)],
    "a list of one or more policy ids, or a dict from each id to its own settings",
)
KEYS = Expected(_list_of(Annotated[str, TEXT]), "a list of keys of the observation")
WEIGHTS = Expected(LOCATION.kind | InstanceOf[Mapping], "a path, a URI or a state dict")  # type: ignore[type-arg]
OPPONENT = Expected(
    LOCATION.kind | Callable[..., Any], '"random", a function, module:function or a checkpoint'
)
STAGES = Expected(Annotated[Any, AfterValidator(parse_stages)], "a list of stages")

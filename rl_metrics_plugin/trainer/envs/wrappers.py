"""Finds the wrappers around an environment, since a stored policy holds none of them."""

from collections.abc import Iterator
from typing import Any

from ..settings import ConfigError

# These change no observation and no action.
_BOOKKEEPING = {
    "ClipReward",
    "Monitor",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "TimeLimit",
    "TransformReward",
}


def wrappers_of(env: Any) -> Iterator[Any]:
    """Yield each wrapper, outermost first. In a vector environment, go on with the first copy."""
    seen = set()
    while id(env) not in seen:
        seen.add(id(env))
        attributes = getattr(env, "__dict__", {})  # A wrapper may forward `getattr`.
        if hasattr(attributes.get("env"), "step"):
            yield env
            env = attributes["env"]
        elif isinstance(attributes.get("envs"), list) and attributes["envs"]:
            env = attributes["envs"][0]


def preprocessing_of(env: Any) -> list[str]:
    """Name the wrappers that may change observations or actions, innermost first."""
    names = [type(wrapper).__name__ for wrapper in wrappers_of(env)]
    return [name for name in reversed(names) if name not in _BOOKKEEPING]


def refuse_running_normalizers(env: Any) -> None:
    """Raise if a wrapper scales observations by statistics that it gathers as it goes."""
    for wrapper in filter(_is_running_normalizer, wrappers_of(env)):
        raise ConfigError(
            f"The wrapper {type(wrapper).__name__} scales observations by running statistics,"
            " which no checkpoint or exported policy would hold. Leave it out. The trainer"
            " standardizes observations itself, by default or with observation_filter:"
            ' "MeanStdFilter", and stores those statistics with the policy.',
            ("env",),
        )


def _is_running_normalizer(wrapper: Any) -> bool:
    if not getattr(wrapper, "update_running_mean", True):  # Its statistics are frozen.
        return False
    attributes = vars(wrapper)
    if "obs_rms" in attributes or "ob_rms" in attributes:
        return True
    changes_observations = hasattr(type(wrapper), "observation") or hasattr(
        type(wrapper), "observations"
    )
    return changes_observations and any(map(_has_running_moments, [wrapper, *attributes.values()]))


def _has_running_moments(holder: Any) -> bool:
    """Whether an object keeps a mean beside a count of samples."""
    words = {word for name in getattr(holder, "__dict__", {}) for word in name.split("_")}
    return "mean" in words and not words.isdisjoint({"count", "n"})

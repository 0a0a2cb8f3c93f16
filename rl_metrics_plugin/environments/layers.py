"""Looks into an environment's wrappers, and copies it."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

_PLAIN = (bool, int, float, str, np.ndarray, np.generic)


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> str:
    """Return "nextstep", "samestep" or "disabled"."""
    # Environments of one class share their metadata, and RLlib 2.44 writes its own spelling there.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get(
        "autoreset_mode", "NextStep"
    )
    return str(getattr(mode, "value", mode)).lower().replace("_", "")


def is_env_pool(env: Any) -> bool:
    """Whether this is one of EnvPool's environments, whose `reset` ignores its seed."""
    return any(kind.__module__.startswith("envpool.") for kind in type(env).__mro__)


def has_unseeded_pool(layers: Sequence[Any]) -> bool:
    """Whether these layers hold an EnvPool environment, and no wrapper that seeds it."""
    is_seeded = any(getattr(type(layer), "seeds_its_pool", False) for layer in layers)
    return any(map(is_env_pool, layers)) and not is_seeded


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


def is_running_normalizer(wrapper: Any) -> bool:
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


def layers_of(env: Any) -> list[Any]:
    """Return the wrappers, outermost first, and then the environment inside them."""
    layers = list(wrappers_of(env))
    inner = vars(layers[-1])["env"] if layers else env
    copies = getattr(inner, "__dict__", {}).get("envs")
    return [*layers, copies[0] if isinstance(copies, list) and copies else inner]


def below_running_statistics(env: Any) -> Any:
    """Return what lies inside all wrappers that scale by statistics of earlier episodes."""
    for wrapper in wrappers_of(env):
        if is_running_normalizer(wrapper) or "return_rms" in vars(wrapper):
            env = vars(wrapper)["env"]
    return env


def same_object_twice(envs: Iterable[Any]) -> str | None:
    """Return a sentence if these environments, or the copies in them, are one object."""
    copies = [each for env in envs for each in getattr(_unwrapped(env), "envs", None) or [env]]
    if len({id(_unwrapped(each)) for each in copies}) == len(copies):
        return None
    name = type(_unwrapped(copies[0])).__name__
    return f"The function that makes an environment returns the same {name} more than once."


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def copy_of_env(env: Any, leave_out: Iterable[Any] = ()) -> Any:
    """Return a copy that has None in place of each object in `leave_out`."""
    twin = copy.deepcopy(env, dict.fromkeys(map(id, leave_out)))
    originals, copies = (getattr(_unwrapped(each), "envs", [each]) for each in (env, twin))
    for original, copied in zip(originals, copies, strict=True):
        with_settings(copied, settings_of_env(original))
    return twin


def settings_of_env(env: Any) -> dict[str, Any]:
    """Return what an `EzPickle` environment loses when it is copied, since it is built anew."""
    inner = _unwrapped(env)
    if not isinstance(inner, gym.utils.EzPickle):
        return {}
    return {
        name: value
        for name, value in vars(inner).items()
        if isinstance(value, _PLAIN) or type(value).__name__ in ("MjModel", "MjData")
    }


def with_settings(env: Any, settings: Mapping[str, Any]) -> Any:
    vars(_unwrapped(env)).update(copy.deepcopy(settings))
    return env

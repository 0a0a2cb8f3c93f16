"""Steps a vector environment, or a list of single ones, behind one interface."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import VectorEnv

from rl_metrics_plugin.common.action_masks import MASK, find_mask, flat_mask
from rl_metrics_plugin.common.nested import Array

from ..settings import ConfigError
from .spaces import Observations, Space, action_at

Outcome = tuple[list[Array], Array, Array, Array]  # Observations, rewards, terminated, truncated.


class Stepper(Protocol):
    """Steps `count` Gymnasium environments together."""

    count: int
    observation_space: Space
    action_space: Space
    resets_at_once: bool = False  # The step that ends an episode returns the next one's start.

    def reset(self, seed: int) -> list[Array]: ...

    def step(self, actions: Any, ended: Array) -> Outcome:
        """Step the environments, but only reset those whose episode has `ended` before."""

    def masks(self) -> Array | None:
        """Return the action masks that go with the latest observations, if there are any."""

    def info(self, index: int) -> Mapping[str, Any]:
        """Return the `info` of one environment's latest step."""

    def final_observation(self, index: int) -> list[Array]:
        """With `resets_at_once`, return the last observation of the episode that has just ended."""
        return []

    def close(self) -> None: ...


class ListStepper(Stepper):
    """Steps single environments in turn. Gymnasium's `SyncVectorEnv` would also merge all infos."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self._envs, self.count = envs, len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._stack = Observations(self.observation_space).stack

    def reset(self, seed: int) -> list[Array]:
        starts = (env.reset(seed=seed + index) for index, env in enumerate(self._envs))
        self._observations, self._infos = zip(*starts, strict=True)
        return self._stack(self._observations)

    def step(self, actions: Any, ended: Array, waiting: Collection[int] = ()) -> Outcome:
        """Step as `Stepper` says, but leave the environments that are `waiting` as they are."""
        steps = []
        for index, (env, has_ended) in enumerate(zip(self._envs, ended.tolist(), strict=True)):
            if has_ended:
                observation, info = env.reset()
                steps.append((observation, 0.0, False, False, info))
            elif index in waiting:
                steps.append((self._observations[index], 0.0, False, False, self._infos[index]))
            else:
                steps.append(env.step(action_at(actions, index)))
        self._observations, rewards, terminated, truncated, self._infos = zip(*steps, strict=True)
        outcome = _column(rewards, np.float64), _column(terminated, bool), _column(truncated, bool)
        return self._stack(self._observations), *outcome

    def masks(self) -> Array | None:
        first = self._observations[0]
        if not (isinstance(first, Mapping) and MASK in first) and not any(
            MASK in i for i in self._infos
        ):
            return None
        return stack_masks(list(map(find_mask, self._observations, self._infos)))

    def info(self, index: int) -> Mapping[str, Any]:
        info: Mapping[str, Any] = self._infos[index]
        return info

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _column(values: Sequence[Any], dtype: Any) -> Array:
    """Stack numbers, some of which an environment may have given as arrays of one element."""
    try:
        return np.array(values, dtype).reshape(len(values))
    except ValueError:
        return np.array([np.asarray(value).item() for value in values], dtype)


def stack_masks(masks: Sequence[Array | None]) -> Array | None:
    """Stack the masks of several agents. One that has none may take any action."""
    example = next((mask for mask in masks if mask is not None), None)
    return (
        None
        if example is None
        else np.stack([np.ones_like(example) if m is None else m for m in masks])
    )


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> str:
    """Return "nextstep", "samestep" or "disabled"."""
    # Environments of one class share their metadata, and RLlib 2.44 writes its own spelling there.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get(
        "autoreset_mode", "NextStep"
    )
    return str(getattr(mode, "value", mode)).lower().replace("_", "")


class VectorStepper(Stepper):
    """Steps a vector environment, which resets its own episodes."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._env, self.count = env, env.num_envs
        self.observation_space, self.action_space = (
            env.single_observation_space,
            env.single_action_space,
        )
        self._flatten = Observations(self.observation_space).flatten
        self.resets_at_once = autoreset_mode(env) == "samestep"
        if autoreset_mode(env) == "disabled":
            self.close()
            message = "env must be a vector environment with autoreset_mode NEXT_STEP or SAME_STEP."
            raise ConfigError(message, ("env",))

    def reset(self, seed: int) -> list[Array]:
        self._observations, self._infos = self._env.reset(seed=seed)
        return self._flatten(self._observations)

    def step(self, actions: Any, ended: Array) -> Outcome:
        self._observations, rewards, terminated, truncated, self._infos = self._env.step(actions)
        return self._flatten(self._observations), rewards, np.asarray(terminated, bool), truncated

    def masks(self) -> Array | None:
        if isinstance(self._observations, Mapping) and MASK in self._observations:
            return flat_mask(self._observations[MASK], (self.count,))
        if MASK not in self._infos:
            return None
        return stack_masks(
            [find_mask(None, _part(self._infos, i, MASK)) for i in range(self.count)]
        )

    def info(self, index: int) -> Mapping[str, Any]:
        info = _part(self._infos, index)
        # With `resets_at_once`, the top level is the new episode's, but for what wrappers add.
        return (
            {**info["final_info"], **_part(self._infos, index, "episode")}
            if "final_info" in info
            else info
        )

    def final_observation(self, index: int) -> list[Array]:
        return self._flatten(self._infos["final_obs"][index])

    def close(self) -> None:
        self._env.close()


def _part(infos: Mapping[str, Any], index: int, only: str | None = None) -> dict[str, Any]:
    """Take one environment's `info` out of merged ones, where `_key` says who has `key`."""
    info = {}
    for key, values in infos.items():
        has_key = infos.get(f"_{key}")
        if (
            only in (None, key)
            and not str(key).startswith("_")
            and (has_key is None or has_key[index])
        ):
            if isinstance(values, Mapping):
                info[key] = _part(values, index)
            elif np.ndim(values):
                info[key] = values[index]
    return info

"""Steps a vector environment, or a list of single ones, behind one interface."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from rl_metrics_plugin.common.action_masks import MASK, find_mask, flat_mask, stack_masks
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.environments.layers import autoreset_mode, is_running_normalizer, wrappers_of
from rl_metrics_plugin.trainer.config import ConfigError
from rl_metrics_plugin.trainer.envs.spaces import Observations, ReadingRules, Space, action_at

Outcome = tuple[list[Array], Array, Array, Array]  # Observations, rewards, terminated, truncated.

_ATARI_CLOCKS = {"frame_number", "episode_frame_number"}

# These change no observation and no action.
_BOOKKEEPING = {
    "ClipReward",
    "Monitor",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "SeedablePool",
    "TimeLimit",
    "TransformReward",
}


class Stepper(Protocol):
    """Steps `count` Gymnasium environments together."""

    count: int
    observation_space: Space
    action_space: Space
    reader: Observations
    resets_at_once: bool = False  # The step that ends an episode returns the next one's start.

    def reset(self, seed: int) -> list[Array]: ...

    def step(self, actions: Any, ended: Array) -> Outcome:
        """Step the environments, but only reset those whose episode has `ended` before."""

    def masks(self) -> Array | None:
        """Return the action masks that go with the latest observations, if there are any."""

    def info(self, index: int) -> Mapping[str, Any]:
        """Return the `info` of one environment's latest step."""

    def as_given(self, index: int) -> tuple[Any, Mapping[str, Any], Any]:
        """Return one environment's latest observation, the `info` with it, and the environment."""

    def recorded_return(self, index: int) -> float | None:
        """Return a running episode's return from before any scaling, if a wrapper records it."""

    def final_observation(self, index: int) -> list[Array]:
        """With `resets_at_once`, return the last observation of the episode that has just ended."""
        return []

    def has_only_lost_a_life(self, index: int) -> bool:
        """With `resets_at_once`, whether the Atari game goes on whose episode has just ended."""
        return False

    def close(self) -> None: ...


class ListStepper(Stepper):
    """Steps single environments in turn. Gymnasium's `SyncVectorEnv` would also merge all infos."""

    def __init__(self, envs: Sequence[Any], rules: ReadingRules) -> None:
        self._envs = envs
        self.count = len(envs)
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self.reader = rules.reader_for(self.observation_space)
        self._mask_methods = [method for env in envs if (method := _mask_method(env))]

    def reset(self, seed: int) -> list[Array]:
        starts = (env.reset(seed=seed + index) for index, env in enumerate(self._envs))
        self._observations, self._infos = zip(*starts, strict=True)
        self._ask_for_masks([False] * self.count)
        return self.reader.stack(self._observations)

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
        outcome = (
            _sequence(rewards, np.float64),
            _sequence(terminated, bool),
            _sequence(truncated, bool),
        )
        self._ask_for_masks(outcome[1])
        return self.reader.stack(self._observations), *outcome

    def _ask_for_masks(self, terminated: Iterable[bool]) -> None:
        """Put what `action_masks()` returns into each `info` that has no mask of its own."""
        if self._mask_methods:
            self._infos = tuple(
                info if is_over else {MASK: method(), **info}
                for info, method, is_over in zip(
                    self._infos, self._mask_methods, terminated, strict=True
                )
            )

    def masks(self) -> Array | None:
        first = self._observations[0]
        if not (isinstance(first, Mapping) and MASK in first) and not any(
            MASK in i for i in self._infos
        ):
            return None
        return stack_masks(map(find_mask, self._observations, self._infos), self.action_space)

    def info(self, index: int) -> Mapping[str, Any]:
        info: Mapping[str, Any] = self._infos[index]
        return info

    def as_given(self, index: int) -> tuple[Any, Mapping[str, Any], Any]:
        return self._observations[index], self._infos[index], self._envs[index]

    def recorded_return(self, index: int) -> float | None:
        return _recorded_return(self._envs[index])

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """Return the outermost `action_masks` method, as sb3-contrib's MaskablePPO calls it."""
    is_vector = isinstance(env, VectorEnv)
    layers = [each for each in wrappers_of(env) if isinstance(each, VectorEnv) == is_vector]
    layers.append(env.unwrapped)
    methods = (getattr(layer, "action_masks", None) for layer in layers)
    return next((method for method in methods if callable(method)), None)


def _mask_method_of_vector(env: VectorEnv[Any, Any, Any]) -> Callable[[], Any] | None:
    """Return a function that gives a mask for each environment, if they have `action_masks`."""
    if method := _mask_method(env):
        return method
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        has_method = _mask_method(inner.envs[0]) is not None
    else:
        has_method = (
            isinstance(inner, AsyncVectorEnv) and inner.call("has_wrapper_attr", "action_masks")[0]
        )
    return (lambda: inner.call("action_masks")) if has_method else None


def _recorded_return(env: Any) -> float | None:
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, gymnasium.wrappers.RecordEpisodeStatistics):
            return float(wrapper.episode_returns)
    return None


def _sequence(values: Sequence[Any], dtype: Any) -> Array:
    """Stack numbers, some of which an environment may have given as arrays of one element."""
    try:
        return np.array(values, dtype).reshape(len(values))
    except ValueError:
        return np.array([np.asarray(value).item() for value in values], dtype)


class VectorStepper(Stepper):
    """Steps a vector environment, which resets its own episodes."""

    def __init__(self, env: VectorEnv[Any, Any, Any], rules: ReadingRules) -> None:
        self._env = env
        self.count = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.reader = rules.reader_for(self.observation_space)
        self._mask_method = _mask_method_of_vector(env)
        self.resets_at_once = autoreset_mode(env) == "samestep"
        if autoreset_mode(env) == "disabled":
            message = "env must be a vector environment with autoreset_mode NEXT_STEP or SAME_STEP."
            raise ConfigError(message, ("env",))
        self._recorders = [
            wrapper
            for wrapper in wrappers_of(env)
            if self.resets_at_once and isinstance(wrapper, RecordEpisodeStatistics)
        ]

    def reset(self, seed: int) -> list[Array]:
        self._observations, self._infos = self._env.reset(seed=seed)
        return self.reader.flatten_batch(self._observations)

    def step(self, actions: Any, ended: Array) -> Outcome:
        self._previous_infos = self._infos
        self._observations, rewards, terminated, truncated, self._infos = self._env.step(actions)
        for recorder in self._recorders:
            _start_next_episodes(recorder)
        return (
            self.reader.flatten_batch(self._observations),
            rewards,
            np.asarray(terminated, bool),
            truncated,
        )

    def masks(self) -> Array | None:
        if isinstance(self._observations, Mapping) and MASK in self._observations:
            return flat_mask(self._observations[MASK], self.action_space, (self.count,))
        if MASK not in self._infos:
            return self._mask_method and stack_masks(self._mask_method(), self.action_space)
        infos = (_part(self._infos, index, MASK) for index in range(self.count))
        return stack_masks((info.get(MASK) for info in infos), self.action_space)

    def info(self, index: int) -> Mapping[str, Any]:
        info = _part(self._infos, index)
        if "final_obs" not in info:
            return info
        # The environment has been reset, so the top level is the new episode's, but for what
        # wrappers add.
        return {**info.get("final_info", {}), **_part(self._infos, index, "episode")}

    def as_given(self, index: int) -> tuple[Any, Mapping[str, Any], Any]:
        (observation,) = islice(
            iterate(self._env.observation_space, self._observations), index, index + 1
        )
        copies = getattr(self._env.unwrapped, "envs", None)
        return observation, _part(self._infos, index), copies[index] if copies else self._env

    def recorded_return(self, index: int) -> float | None:
        for wrapper in wrappers_of(self._env):
            if isinstance(wrapper, RecordEpisodeStatistics):
                return float(wrapper.episode_returns[index])
        copies = getattr(self._env.unwrapped, "envs", None)
        return _recorded_return(copies[index]) if copies else None

    def has_only_lost_a_life(self, index: int) -> bool:
        if not self._infos.keys() & self._previous_infos.keys() >= _ATARI_CLOCKS:
            return False
        return _start_of_game(self._infos, index) == _start_of_game(self._previous_infos, index)

    def final_observation(self, index: int) -> list[Array]:
        return self.reader.flatten(self._infos["final_obs"][index])

    def close(self) -> None:
        self._env.close()


def _start_of_game(infos: Mapping[str, Any], index: int) -> int:
    """Return the emulator's frame at which an Atari environment began its current game."""
    return int(infos["frame_number"][index] - infos["episode_frame_number"][index])


def _start_next_episodes(recorder: RecordEpisodeStatistics) -> None:
    """Have a recorder count the next step of each environment that has just been reset.

    Gymnasium's wrapper takes that step for the reset, whatever the mode, and drops its reward.
    """
    ended = recorder.prev_dones
    recorder.episode_returns[ended] = 0
    recorder.episode_lengths[ended] = 0
    recorder.prev_dones = np.zeros_like(ended)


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


def preprocessing_of(env: Any) -> list[str]:
    """Name the wrappers that may change observations or actions, innermost first."""
    names = [type(wrapper).__name__ for wrapper in wrappers_of(env)]
    return [name for name in reversed(names) if name not in _BOOKKEEPING]


def refuse_running_normalizers(env: Any) -> None:
    """Raise if a wrapper scales observations by statistics that it gathers as it goes."""
    for wrapper in filter(is_running_normalizer, wrappers_of(env)):
        raise ConfigError(
            f"The wrapper {type(wrapper).__name__} scales observations by running statistics,"
            " which no checkpoint or exported policy would hold. Leave it out. The trainer"
            " standardizes observations itself, by default or with observation_filter:"
            ' "MeanStdFilter", and stores those statistics with the policy.',
            ("env",),
        )

"""Builds Gymnasium vector environments, and keeps track of their episodes."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from ..settings import ConfigError
from .spaces import Observations

Built = VectorEnv[Any, Any, Any] | list[Any]  # Or a list of PettingZoo parallel environments.


class EnvContext(dict[str, Any]):
    """Carries `env_config` to an env creator, with the attributes of the same class in RLlib."""

    def __init__(self, config: Mapping[str, Any], worker: int, index: int, num_envs: int) -> None:
        super().__init__(config)
        self.worker_index, self.vector_index, self.num_envs = worker, index, num_envs


@dataclass(frozen=True)
class EnvSource:
    """Describes how to build the environment.

    It holds a Gymnasium spec instead of an id, because a spec means the same in another process.
    """

    creator: EnvSpec | Callable[..., Any]
    config: Mapping[str, Any]
    policy_of: Callable[[Any], str] = lambda agent: DEFAULT_POLICY

    @property
    def is_atari(self) -> bool:
        return isinstance(self.creator, EnvSpec) and "ale_py" in str(self.creator.entry_point)

    def build(self, num_envs: int, worker: int = 0) -> Built:
        """Build a vector environment, or a list of PettingZoo parallel environments."""
        if not isinstance(self.creator, EnvSpec):
            return self._from_callable(self.creator, num_envs, worker)
        if self.is_atari:
            from ale_py.vector_env import AtariVectorEnv

            # AtariVectorEnv does the standard preprocessing. Rewards are clipped later, so that
            # episodes report the true score. An actor has one CPU, but by default the environment
            # would start a thread for every CPU of the node.
            defaults = {"frameskip": 4, "reward_clipping": False, "num_threads": min(worker, 1)}
            return AtariVectorEnv(
                num_envs=num_envs, **{**self.creator.kwargs, **defaults, **self.config}
            )
        if self.creator.vector_entry_point and not self.creator.additional_wrappers:
            try:
                env = gym.make_vec(self.creator, num_envs, **self.config)
            except TypeError:  # The vector env may lack an argument that the single env has.
                if not self.creator.entry_point:
                    raise
            else:
                if _resets_on_next_step(env) or not self.creator.entry_point:
                    return env
                env.close()
        return gym.make_vec(self.creator, num_envs, "sync", **self.config)

    def _from_callable(self, creator: Callable[..., Any], num_envs: int, worker: int) -> Built:
        """Call `creator` once per environment, or just once if it builds a vector environment."""
        by_keyword = _takes_keywords(creator)

        def create(index: int) -> Any:
            context = EnvContext(self.config, worker, index, num_envs)
            return creator(**context) if by_keyword else creator(context)

        first = create(0)
        if isinstance(first, VectorEnv):
            return first
        is_parallel = isinstance(first, getattr(sys.modules.get("pettingzoo"), "ParallelEnv", ()))
        if not is_parallel and not isinstance(first, gym.Env):
            message = f"env must build a gymnasium.Env or a pettingzoo.ParallelEnv, not {first!r}."
            raise ConfigError(message, ("env",))
        envs = [first, *map(create, range(1, num_envs))]
        if len({id(env.unwrapped) for env in envs}) < num_envs:
            raise ConfigError("env must build a new environment on each call.", ("env",))
        return (
            envs
            if is_parallel
            else SyncVectorEnv([lambda env=env: env for env in envs], copy=False)
        )


def _takes_keywords(creator: Callable[..., Any]) -> bool:
    """Return whether `creator` takes `env_config` as keyword arguments.

    Gymnasium's classes do, whereas RLlib's creators take one dict.
    """
    first = next(iter(inspect.signature(creator).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return True
    return first.default is not first.empty and not re.search("config|cfg|context|ctx", first.name)


def find_spec(env_id: str) -> EnvSpec:
    """Return the Gymnasium spec of `env_id`. As in Gymnasium, `module:id` imports the module."""
    module, _, name = env_id.rpartition(":")
    is_atari = name.startswith("ALE/") or "NoFrameskip" in name
    try:
        if module or is_atari:
            importlib.import_module(module or "ale_py")
        return gym.spec(name)
    except (ImportError, gym.error.Error) as error:
        hint = ' Atari needs the extra "atari".' if is_atari and name not in gym.registry else ""
        raise ConfigError(f"env {env_id!r} is not found: {error}{hint}", ("env",)) from None


def _resets_on_next_step(env: VectorEnv[Any, Any, Any]) -> bool:
    mode = env.metadata.get("autoreset_mode", "NextStep")
    # RLlib 2.44 writes its own spelling into the metadata that all environments share.
    return getattr(mode, "value", mode) in ("NextStep", "next_step")


class GymEnvs:
    """Adapts a vector environment to `BatchedEnv`, and to the `PolicySlots` of its one policy.

    The step after an episode's end ignores its action and only resets the environment.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._env = env
        if not _resets_on_next_step(self._env):
            self.close()
            message = "env must be a vector environment with autoreset_mode NEXT_STEP, the default."
            raise ConfigError(message, ("env",))
        self.count: int = self._env.num_envs
        self.observation_space = self._env.single_observation_space
        self.action_space = self._env.single_action_space
        self._flatten = Observations(self.observation_space).flatten
        self.environments = np.arange(self.count)

    @property
    def slots(self) -> dict[str, "GymEnvs"]:
        return {DEFAULT_POLICY: self}

    def reset(self, seed: int) -> None:
        self.observations = self._flatten(self._env.reset(seed=seed)[0])
        self.first = np.ones(self.count, bool)
        self.ended = np.zeros(self.count, bool)
        self._returns = np.zeros(self.count)
        self._started = np.zeros(self.count, np.int64)
        self._calls = self.steps = 0
        self._finished: list[tuple[int, Episode]] = []

    def step(self, actions: Mapping[str, Any]) -> dict[str, tuple[Array, Array]]:
        observations, rewards, terminated, truncated, _ = self._env.step(actions[DEFAULT_POLICY])
        terminated = np.asarray(terminated, bool)
        previous, self.observations = self.observations, self._flatten(observations)
        if terminated.any():
            # Nothing depends on a terminal observation, so it may be invalid input for a model:
            # NaN, or a board with no legal move. Replace it with the previous observation.
            for leaf, previous_leaf in zip(self.observations, previous, strict=True):
                leaf[terminated] = previous_leaf[terminated]
        self.first = self.ended
        self.ended = np.logical_or(terminated, truncated) & ~self.first
        self._returns += np.where(self.first, 0, rewards)
        self._calls += 1
        self.steps += self.count - int(np.count_nonzero(self.first))
        for index in self.ended.nonzero()[0].tolist():
            length = self._calls - int(self._started[index])
            self._finished.append((index, Episode(float(self._returns[index]), length)))
            self._returns[index], self._started[index] = 0, self._calls + 1
        return {DEFAULT_POLICY: (rewards, terminated)}

    def take_finished(self) -> list[tuple[int, Episode]]:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        self._env.close()

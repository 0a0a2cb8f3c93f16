"""Reads the episodes of a `VecEnv`, and makes a second one for step zero."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

from ..pytorch.adapter import own_env

# A wrapper's inner environments, a monitor's open file, and a table of the class's methods.
_UNCOPIED = ("venv", "results_writer", "class_attributes")


def is_monitored(envs: Any) -> bool:
    """Whether `info["episode"]` marks the real episodes, which may be of several lives."""
    if vec_env.is_vecenv_wrapped(envs, vec_env.VecMonitor):
        return True
    with suppress(Exception):  # Other libraries' `VecEnv`s often lack this method.
        if all(envs.env_is_wrapped(Monitor)):
            return True
        if all(envs.env_is_wrapped(RecordEpisodeStatistics)):
            return set(envs.get_attr("_stats_key")) == {"episode"}
    return False


def real_ends(dones: Any, infos: Any, monitored: bool) -> Any:
    return np.array(["episode" in info for info in infos]) if monitored else dones


def raw_rewards(normalizer: Any, rewards: Any) -> Any:
    """Return the rewards of the last step as they were before `VecNormalize`, if there is one."""
    return rewards if normalizer is None else normalizer.old_reward


def second_env(envs: Any, given: Any) -> Any:
    """Return a `VecEnv` like `envs`, whose steps do not affect it.

    Each of its wrappers is copied. The environments inside are copied too, or made from `given`.
    """
    if isinstance(envs, vec_env.VecVideoRecorder):
        return second_env(envs.venv, given)
    if isinstance(envs, vec_env.VecEnvWrapper):
        # Not `deepcopy`, with which `VecNormalize` would leave out its environment's fields.
        twin = object.__new__(type(envs))
        fields = {name: value for name, value in vars(envs).items() if name not in _UNCOPIED}
        vars(twin).update(copy.deepcopy(fields), results_writer=None, class_attributes={})
        twin.venv = second_env(envs.venv, given)
        return twin
    if given is not None:
        return vec_env.DummyVecEnv([lambda: _own_env(given)] * envs.num_envs)
    if not isinstance(envs, vec_env.DummyVecEnv):
        hint = "Give attach an env= that is a gymnasium id, or a function which makes one"
        raise TypeError(f"the environments of a {type(envs).__name__} cannot be copied. {hint}")
    return vec_env.DummyVecEnv([lambda env=env: _own_env(env) for env in envs.envs])  # type: ignore[misc]


def _own_env(env: Any) -> Any:
    """Copy an environment without the files that its monitors write to."""
    writers, layer = [], env
    while hasattr(layer, "env"):
        writers += [layer.results_writer] if isinstance(layer, Monitor) else []
        layer = layer.env
    return own_env(env, leave_out=writers)

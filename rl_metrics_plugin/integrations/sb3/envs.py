"""Reads true returns from a `VecEnv`, and builds a second one for step zero."""

import copy
import functools
import pickle
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

from rl_metrics_plugin.environments.layers import settings_of_env, with_settings
from rl_metrics_plugin.integrations.pytorch.backward import callers
from rl_metrics_plugin.integrations.pytorch.episodes import own_env
from rl_metrics_plugin.updates.audit.transitions import Recorder

# A wrapper's inner environments, a monitor's open file, and a table of the class's methods.
_UNCOPIED = ("venv", "results_writer", "class_attributes")
_PROBE = "_rl_metrics_copy"
_GIVE_ENV = "Give attach an env= that is a gymnasium id, or a function which makes one"


class TrueEpisodes:
    """Says where a `VecEnv`'s real episodes end, and what they have paid before any scaling."""

    def __init__(self, envs: Any) -> None:
        self.normalizer = vec_env.unwrap_vec_normalize(envs)
        # Such a monitor adds up scaled rewards, and overwrites what any other has recorded.
        self._has_scaled_monitor = self.normalizer is not None and _wraps(
            envs, vec_env.VecMonitor, self.normalizer
        )
        self.is_monitored = not self._has_scaled_monitor and _is_monitored(envs)

    def rewards(self, rewards: Any) -> Any:
        return rewards if self.normalizer is None else self.normalizer.old_reward

    def step(self, rewards: Any, dones: Any, infos: Any) -> tuple[Any, Any, Any]:
        """Return the true rewards, ends and infos of the last step."""
        if self.is_monitored:
            dones = np.array(["episode" in info for info in infos])
        elif self._has_scaled_monitor:
            infos = [{key: info[key] for key in info if key != "episode"} for info in infos]
        return self.rewards(rewards), dones, infos


def _wraps(envs: Any, kind: type, inner: Any) -> bool:
    """Whether a wrapper of this kind lies between `envs` and `inner`."""
    return envs is not inner and (isinstance(envs, kind) or _wraps(envs.venv, kind, inner))


def _is_monitored(envs: Any) -> bool:
    """Whether `info["episode"]` marks the real episodes, which may be of several lives."""
    if vec_env.is_vecenv_wrapped(envs, vec_env.VecMonitor):
        return True
    with suppress(Exception):  # Other libraries' `VecEnv`s often lack this method.
        if all(envs.env_is_wrapped(Monitor)):
            return True
        if all(envs.env_is_wrapped(RecordEpisodeStatistics)):
            return set(envs.get_attr("_stats_key")) == {"episode"}
    return False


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
    if isinstance(envs, vec_env.SubprocVecEnv):
        copies = _copies_from_workers(envs)
        return vec_env.DummyVecEnv([functools.partial(with_settings, *each) for each in copies])
    if not isinstance(envs, vec_env.DummyVecEnv):
        raise TypeError(
            f"the environments of a {type(envs).__name__} cannot be copied. {_GIVE_ENV}"
        )
    return vec_env.DummyVecEnv([lambda env=env: _own_env(env) for env in envs.envs])  # type: ignore[misc]


def one_env(envs: Any, given: Any) -> Any:
    """Return a gymnasium environment like the first in `envs`, or one made from `given`."""
    inner = envs.unwrapped
    if given is None and isinstance(inner, vec_env.SubprocVecEnv):
        return with_settings(*_copies_from_workers(inner, indices=[0])[0])
    return _own_env(inner.envs[0] if given is None else given)


def _own_env(env: Any) -> Any:
    """Copy an environment without the files that its monitors write to."""
    writers = []
    layer = env
    while hasattr(layer, "env"):
        writers += [layer.results_writer] if isinstance(layer, Monitor) else []
        layer = layer.env
    return own_env(env, leave_out=writers)


def _copies_from_workers(envs: Any, indices: list[int] | None = None) -> list[Any]:
    """Have each worker process pickle its own environment, as it is now.

    Asking for an attribute that cannot be pickled would kill the worker. So we send an object that
    does the pickling as it arrives, and that becomes an attribute which is safe to ask for.
    """
    envs.set_attr(_PROBE, _Probe(), indices)
    pickles = envs.get_attr(_PROBE, indices)
    envs.set_attr(_PROBE, None, indices)
    if errors := [each for each in pickles if isinstance(each, str)]:
        raise TypeError(f"the environment cannot be copied ({errors[0]}). {_GIVE_ENV}")
    return list(map(pickle.loads, pickles))


class _Probe:
    def __reduce__(self) -> tuple[Any, ...]:
        return _pickled_env_of_worker, ()


def _pickled_env_of_worker() -> bytes | str:
    try:
        worker = next(each for each in callers(sys._getframe()) if each.f_code.co_name == "_worker")
        twin = _own_env(worker.f_locals["env"])
        # Its own way of pickling would build it anew, so what has been set since goes beside it.
        return bytes(cloudpickle.dumps((twin, settings_of_env(twin))))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def env_id(envs: Any) -> str | None:
    """Read the id from how the environment prints. Its `spec` may hold what cannot be pickled."""
    found = re.search(r"<([^<>]+)>+$", envs.env_method("__str__", indices=0)[0])
    return found[1] if found and not found[1].endswith(" instance") else None


def record_step(recorder: Recorder, envs: Any, variables: Mapping[str, Any]) -> None:
    """Show an audit one step, from the variables of the model's `collect_rollouts`.

    Time limits are read below all wrappers of the `VecEnv`, since one of those may lose them.
    """
    dones = variables["dones"]
    infos = variables["infos"]
    truncated: Any = False
    if True in dones.tolist():
        own_infos = getattr(envs.unwrapped, "buf_infos", infos)
        truncated = dones & [bool(info.get("TimeLimit.truncated")) for info in own_infos]
    actions = recorder.before_step(variables.get("clipped_actions", variables["actions"]))
    outcome = variables["new_obs"], variables["rewards"], dones > truncated, truncated
    recorder.step(actions, outcome, lambda index: infos[index].get("terminal_observation"))

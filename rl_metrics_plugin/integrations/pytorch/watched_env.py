"""Wrappers that show an audit what a loop's environments really return. They change nothing."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from rl_metrics_plugin.environments.layers import autoreset_mode, wrappers_of
from rl_metrics_plugin.updates.audit.transitions import Autoreset, Recorder
from rl_metrics_plugin.updates.watcher import UpdateWatcher


class _Recording:
    """Does the work of both wrappers. A copy or a pickle of one records nothing."""

    env: Any

    def _record_for(self, watcher: UpdateWatcher, copies: int, autoreset: Autoreset) -> None:
        assert watcher.auditor
        self._tap: _Tap | None = _Tap(watcher, Recorder(watcher.auditor.record, copies, autoreset))

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        mask = (kwargs.get("options") or {}).get("reset_mask")  # A vector environment removes it.
        returned = self.env.reset(*args, **kwargs)
        if tap := self._tap:
            tap.call(lambda: tap.recorder.reset(returned[0], mask))
        return returned

    def step(self, actions: Any) -> Any:
        tap = self._tap
        if tap is None:
            return self.env.step(actions)
        taken = tap.call(lambda: tap.recorder.before_step(actions))
        returned = self.env.step(actions)
        tap.call(
            lambda: tap.recorder.step(taken, returned[:4], lambda index: _final(returned[4], index))
        )
        return returned

    def __getattr__(self, name: str) -> Any:
        """Pass on what the loop asks of its environment, as if this wrapper were not there."""
        if name.startswith("__") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tap": None}


class _Tap(NamedTuple):
    watcher: UpdateWatcher
    recorder: Recorder

    def call(self, record: Callable[[], Any]) -> Any:
        try:
            return record() if self.watcher.auditor else None
        except Exception as error:
            self.watcher.end_audit(error)


def _final(infos: Any, index: int) -> Any:
    finals = infos.get("final_obs") if isinstance(infos, Mapping) else None
    if isinstance(infos, list):
        return infos[index].get("final_obs")
    return None if finals is None else finals[index]


class WatchedEnv(_Recording, gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], watcher: UpdateWatcher) -> None:
        gym.Wrapper.__init__(self, env)
        resets_itself = any(isinstance(each, gym.wrappers.Autoreset) for each in wrappers_of(env))
        self._record_for(watcher, 1, "nextstep" if resets_itself else "disabled")

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec


class WatchedVectorEnv(_Recording, VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], watcher: UpdateWatcher) -> None:
        VectorWrapper.__init__(self, env)
        self._record_for(watcher, env.num_envs, cast(Autoreset, autoreset_mode(env)))

"""What RLlib's two API stacks share: the set-up of a throwaway env runner.

`Algorithm.evaluate()` will not do for step zero: it changes seeded weights, observation filters
and the next result.
"""

from collections.abc import Iterable
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

# The callbacks that take part in building environments and policies. The others may count or
# record episodes, so they must not see ours.
_BUILDING = ("on_environment_created", "on_sub_environment_created", "on_create_policy")


def throwaway_config(algorithm: Any) -> Any:
    """Copy the config for one local runner that has one environment and no side effects."""
    config = algorithm.config.copy(copy_frozen=False)
    if config.framework_str != "torch":
        raise NotImplementedError("only PyTorch policies can be played without changing the run")
    if config.env is None:
        raise ValueError("the algorithm has no environment")
    settings = {
        "num_env_runners": 0,
        "num_envs_per_env_runner": 1,
        "remote_worker_envs": False,
        "num_gpus": 0,
        "_fake_gpus": False,
        "seed": None,  # RLlib's seeding also switches PyTorch to deterministic algorithms.
        "input_": "sampler",
        "output": None,
        "render_env": False,
        "disable_env_checking": True,
        "restart_failed_sub_environments": False,
        "callbacks_class": _building_callbacks(config.callbacks_class),
    }
    for name in vars(config):
        if name.startswith("callbacks_on_") and name.removeprefix("callbacks_") not in _BUILDING:
            settings[name] = None
    vars(config).update(settings)
    return config


def _building_callbacks(classes: Any) -> type:
    class BuildingCallbacks(RLlibCallback):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            users = [kind() for kind in (classes if isinstance(classes, list) else [classes])]
            for name in _BUILDING:
                setattr(self, name, _call_each(users, name))

    return BuildingCallbacks


def _call_each(users: list[Any], name: str) -> Any:
    def call(**kwargs: Any) -> None:
        for user in users:
            getattr(user, name)(**kwargs)

    return call


def refuse_shared(env: Any, live_envs: Iterable[Any]) -> None:
    """Raise if `env` is one that trains. Stepping it, or even closing it, would change the run."""
    if any(_unwrapped(env) is _unwrapped(live) for live in live_envs):
        raise RuntimeError("the environment's creator returns the same object on every call")


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)

"""Builds Atari games as ale-py's vector environment, which does the standard preprocessing."""

import inspect
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from ..settings import ConfigError

_SET_BY_THE_TRAINER = ("num_envs", "batch_size")
_GRAYSCALE_BY_OBS_TYPE = {"grayscale": True, "rgb": False}


def vector_env(
    spec: EnvSpec, config: Mapping[str, Any], num_envs: int, threads: int
) -> VectorEnv[Any, Any, Any]:
    from ale_py.vector_env import AtariVectorEnv

    # Rewards are clipped later, so that episodes report the true score.
    defaults = {"frameskip": 4, "reward_clipping": False, "num_threads": threads}
    arguments = {**spec.kwargs, **defaults, **config}
    if steps := arguments.pop("max_episode_steps", spec.max_episode_steps):
        arguments["max_num_frames_per_episode"] = steps * arguments["frameskip"]
    if arguments.pop("episodic_life", False):  # It would start a new game after one life.
        arguments["life_loss_info"] = True
    if arguments.get("obs_type") in _GRAYSCALE_BY_OBS_TYPE:
        is_grayscale = _GRAYSCALE_BY_OBS_TYPE[arguments.pop("obs_type")]
        if "obs_type" in config and not is_grayscale:
            arguments["grayscale"] = False
    if arguments.get("render_mode") in (None, "rgb_array"):  # A video needs no such argument.
        arguments.pop("render_mode", None)

    known = inspect.signature(AtariVectorEnv).parameters.keys() - _SET_BY_THE_TRAINER
    if refused := [f"{key}: {arguments[key]!r}" for key in arguments if key not in known]:
        raise ConfigError(
            f"ale-py's vector environment cannot take {', '.join(refused)}. With env_wrappers, such"
            " as [gymnasium.wrappers.RecordEpisodeStatistics], the game is built by gymnasium.make"
            " instead. It then takes all of that function's arguments, and gets no preprocessing"
            " but that of your wrappers.",
            ("env_config",),
        )
    return AtariVectorEnv(num_envs=num_envs, **arguments)

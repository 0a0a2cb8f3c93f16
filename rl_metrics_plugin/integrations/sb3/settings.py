"""Reads a Stable-Baselines3 model's settings, for the health checks and to tell runs apart."""

import inspect
from contextlib import suppress
from typing import Any

from rl_metrics_plugin.trainer.stored_settings import as_plain

_NOT_SETTINGS = {"env", "policy", "device", "verbose", "tensorboard_log", "stats_window_size"}


def settings_of(model: Any) -> dict[str, Any]:
    """Return the arguments of the model's constructor, which it keeps under the same names."""
    kinds = (kind for kind in type(model).__mro__ if "__init__" in vars(kind))
    names = {name for kind in kinds for name in inspect.signature(kind).parameters}
    settings = {"algorithm": type(model).__name__, "n_envs": model.n_envs}
    for name in sorted(names & vars(model).keys() - _NOT_SETTINGS):
        value: Any = vars(model)[name]
        if callable(value) and name.startswith(("learning_rate", "clip_range")):
            # A schedule is a function of the share of the run that remains.
            value, last = [float(vars(model)[name](share)) for share in (1.0, 0.0)]
            settings |= {f"final_{name}": last} if last != value else {}
        settings[name] = as_plain(value)
    with suppress(Exception):  # Not each `VecEnv` has this method, nor each environment an id.
        settings["env"] = model.env.get_attr("spec", 0)[0].id
    return settings

"""The private parts of Tune that the trainer uses. Without one, only its feature is lost."""

from collections.abc import Callable
from typing import Any

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import StoragePath

_faults = Faults()


def registered_env(name: str) -> Callable[..., Any] | None:
    """Return the creator that was given to `tune.register_env` under `name`, if there is one."""
    try:
        from ray.tune.registry import ENV_CREATOR, _global_registry

        get: Callable[..., Any] = _global_registry.get
        is_registered = _global_registry.contains(ENV_CREATOR, name)
    except (ImportError, AttributeError, TypeError) as error:
        _faults.report_error("Names from tune.register_env are not found", error)
        return None
    return get(ENV_CREATOR, name) if is_registered else None


def trial_folder(trainable: Any) -> StoragePath:
    """Return the folder of a trainable's trial in Tune's storage."""
    storage = trainable._storage
    if storage is None:
        raise ValueError("it needs a Tuner. In a loop of your own, call save()")
    return StoragePath.of(storage.trial_fs_path, storage.storage_filesystem)


def clock_of(trainable: Any) -> tuple[int, float]:
    """Return a trainable's iteration, and the seconds for which it has trained."""
    seconds = 0.0
    with _faults.guard("A checkpoint lacks the seconds of training"):
        seconds = float(trainable._time_total)
    return int(trainable.iteration), seconds


def set_clock(trainable: Any, clock: tuple[int, float]) -> None:
    """Set the clock of a trainable that is at iteration 0."""
    with _faults.guard("The restored run counts its iterations and seconds from 0"):
        trainable._iteration += clock[0]  # Unlike an assignment, this raises if the name has gone.
        trainable._time_total = clock[1]

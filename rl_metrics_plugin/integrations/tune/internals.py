"""Every use of Tune's private parts. Each raises `AttributeError` if its part has gone."""

from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.fs
import ray


def call_in_trial(trial: Any, function: Callable[[Any], None]) -> "ray.ObjectRef[None]":
    """Queue `function(trainable)` in a trial's actor.

    From `on_trial_start`, it runs after construction, and before any restore or training.
    """
    actor = trial.temporary_state.ray_actor
    return actor.__ray_call__.remote(function)  # type: ignore[no-any-return]


def checkpoint_result(trial: Any) -> Mapping[str, Any] | None:
    """The result saved with the checkpoint that a trial starts from; None without a checkpoint.

    For a PBT clone it is the donor's, flattened.
    """
    saved = trial.latest_checkpoint_result
    return dict(saved.metrics or {}) if saved else None


def fetch_from_storage(trial: Any, wanted: Callable[[str], object]) -> None:
    """Bring back the files of a trial that its storage has and its staging folder lacks."""
    filesystem, staging = trial.storage.storage_filesystem, Path(trial.local_path)
    listing = pyarrow.fs.FileSelector(trial.storage.trial_fs_path, allow_not_found=True)
    for stored in filesystem.get_file_info(listing):
        name = PurePosixPath(stored.path).name
        if wanted(name) and not (staging / name).exists():
            staging.mkdir(parents=True, exist_ok=True)
            # Tune syncs this folder back, so half a copy must never bear the real name.
            partial = staging / ".fetching"
            pyarrow.fs.copy_files(stored.path, str(partial), source_filesystem=filesystem)
            partial.rename(staging / name)


def storage_of(trainable: Any) -> tuple[pyarrow.fs.FileSystem, str]:
    """In a trial's actor: where its files last. Those in its `logdir` are lost in a crash."""
    return trainable._storage.storage_filesystem, str(trainable._storage.trial_fs_path)


def registered_env(name: str) -> Callable[..., Any] | None:
    """The creator given to `tune.register_env` under `name`, if any."""
    from ray.tune.registry import ENV_CREATOR, _global_registry

    if not _global_registry.contains(ENV_CREATOR, name):
        return None
    creator: Callable[..., Any] = _global_registry.get(ENV_CREATOR, name)
    return creator


def clock_of(trainable: Any) -> tuple[int, float]:
    """A trainable's iteration and total time."""
    return int(trainable._iteration), float(trainable._time_total)


def set_clock(trainable: Any, clock: tuple[int, float]) -> None:
    trainable._iteration, trainable._time_total = clock

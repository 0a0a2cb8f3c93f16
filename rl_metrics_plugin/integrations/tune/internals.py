"""The private parts of Tune that the callbacks use. Each caller guards against a missing one."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.fs
import ray

from rl_metrics_plugin.common.storage import StoragePath


def call_in_trial(trial: Any, function: Callable[[Any], None]) -> "ray.ObjectRef[None]":
    """Queue `function(trainable)` in a trial's actor.

    From `on_trial_start`, it runs after construction, and before any restore or training.
    """
    actor = trial.temporary_state.ray_actor
    return actor.__ray_call__.remote(function)  # type: ignore[no-any-return]


def running_controller() -> Any:
    """Return the `TuneController` that is calling a callback, or None. Tune does not pass it."""
    frame = inspect.currentframe()
    while frame and type(frame.f_locals.get("self")).__name__ != "TuneController":
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def checkpoint_result(trial: Any) -> Mapping[str, Any] | None:
    """Return the result saved with the checkpoint that a trial starts from, or None without one.

    For a PBT clone it is the donor's, flattened.
    """
    saved = trial.latest_checkpoint_result
    return dict(saved.metrics or {}) if saved else None


def start_from(trial: Any, folder: StoragePath | None, result: Mapping[str, Any]) -> None:
    """From `on_trial_start`, have Tune restore a checkpoint of which it has no record."""
    from ray.train._internal.session import _TrainingResult

    saved = None
    if folder is not None:
        checkpoint = ray.tune.Checkpoint(folder.path, folder.filesystem)
        saved = _TrainingResult(checkpoint=checkpoint, metrics=dict(result))
    trial.run_metadata.checkpoint_manager._latest_checkpoint_result = saved


def fetch_from_storage(trial: Any, wanted: Callable[[str], object]) -> None:
    """Bring back the files of a trial that its storage has and its staging folder lacks."""
    filesystem = trial.storage.storage_filesystem
    staging = Path(trial.local_path)
    listing = pyarrow.fs.FileSelector(trial.storage.trial_fs_path, allow_not_found=True)
    for stored in filesystem.get_file_info(listing):
        name = PurePosixPath(stored.path).name
        if wanted(name) and not (staging / name).exists():
            # Tune syncs this folder back, so half a copy must never bear the real name.
            with StoragePath.of(staging / name).replacing() as partial:
                pyarrow.fs.copy_files(stored.path, partial.path, source_filesystem=filesystem)


def storage_of(trainable: Any) -> StoragePath:
    """Return a trial's storage, from inside the trial. A crash would lose files in `logdir`."""
    return StoragePath.of(trainable._storage.trial_fs_path, trainable._storage.storage_filesystem)


def storage_of_trial(trial: Any) -> StoragePath:
    """Return a trial's storage, from the driver."""
    return StoragePath.of(trial.storage.trial_fs_path, trial.storage.storage_filesystem)


def traceback_of(trial: Any) -> str:
    """Return what Tune has recorded of a trial's errors."""
    return Path(trial.error_file).read_text(errors="replace") if trial.error_file else ""


def is_in_function_trainable() -> bool:
    from ray.train._internal.session import get_session

    return get_session() is not None


def storage_of_session() -> StoragePath:
    """Return a trial's storage, from inside its function trainable."""
    storage = ray.tune.get_context().get_storage()
    return StoragePath.of(storage.trial_fs_path, storage.storage_filesystem)

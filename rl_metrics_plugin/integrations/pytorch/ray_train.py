"""What a worker of Ray Train knows by itself: its group, and where its run is stored."""

import sys
from pathlib import Path
from typing import Any

from rl_metrics_plugin.common.storage import StoragePath

_FOLDER = "rl_metrics"


def is_train_worker() -> bool:
    """Ray Train has two implementations, and an earlier release has only the first."""
    newer = sys.modules.get("ray.train.v2._internal.execution.context")
    if getattr(newer, "_train_context", None) is not None:
        return True
    older = sys.modules.get("ray.train._internal.session")
    return getattr(older and older.get_session(), "world_rank", None) is not None


def default_logdir() -> Path:
    """Return a folder within the run's own storage."""
    import ray.train

    storage = ray.train.get_context().get_storage()
    has_trial = getattr(storage, "trial_dir_name", None)
    run = storage.trial_fs_path if has_trial else storage.experiment_fs_path
    place = StoragePath.of(run, storage.storage_filesystem)
    if place.filesystem:
        raise TypeError(f"attach needs a local logdir=, since this run is stored in {place}.")
    return Path(place.path, _FOLDER)


def report_to_train(result: dict[str, Any], checkpoint: Any) -> None:
    """Every rank has to call this. Inside a Tuner, Tune fills in the other keys itself."""
    import ray.train

    left_out = ("config", "training_iteration", "time_total_s", "time_this_iter_s", "timestamp")
    metrics = {key: value for key, value in result.items() if key not in left_out}
    ray.train.report(metrics, checkpoint=checkpoint)

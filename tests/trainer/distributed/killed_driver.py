"""A driver that is killed in mid-run: `python -m tests.trainer.killed_driver ADDRESS FOLDER`."""

import os
import signal
import sys
import time
from pathlib import Path

import ray
from ray import tune

from rl_metrics_plugin import IMPALA, default_callbacks
from tests.trainer.probes import SMALL


class KillOnce(tune.Callback):
    def __init__(self, folder):
        self.marker = Path(folder, "killed")

    def on_trial_result(self, iteration, trials, trial, result, **info):
        time.sleep(0.3)  # For Tune to save its state, which it does between results.
        if result["training_iteration"] == 6 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    address, folder = sys.argv[1:]
    os.environ["TUNE_GLOBAL_CHECKPOINT_S"] = "0"
    ray.init(address)
    run = tune.RunConfig(
        name="run",
        storage_path=folder,
        callbacks=[*default_callbacks(), KillOnce(folder)],
        stop={"training_iteration": 8},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=2),
        sync_config=tune.SyncConfig(sync_period=0),
        verbose=0,
    )
    tune.Tuner(IMPALA, param_space=SMALL, run_config=run).fit()

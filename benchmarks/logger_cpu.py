"""CPU time per result: Tune's stock TensorBoard logger against ours, on the recorded results.

Ours includes normalization, as a trial and the driver do it together. The time is the process's,
so that the stock logger's background threads count.
"""

import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial
from ray.tune.logger import TBXLoggerCallback

from rl_metrics_plugin import TensorBoardLogger
from rl_metrics_plugin.integrations.tune.trial import send
from rl_metrics_plugin.run.monitor import RunMonitor

RECORDINGS = Path(__file__).parents[1] / "tests/recordings"
RESULTS_PER_ROUND = 100
ROUNDS = 3


def with_numpy(value):
    """Give a recorded array or NumPy number its type back, since that affects its cost."""
    numbers = value.get("__ndarray__", value.get("__npscalar__"))
    return (
        value.get("__tuple__", value) if numbers is None else np.array(numbers, value["dtype"])[()]
    )


def a_long_run(results):
    """Yield the recording over and over, with its counters going on."""
    for i, result in zip(range(1, RESULTS_PER_ROUND + 1), itertools.cycle(results)):
        counters = ("timesteps_total", "num_env_steps_sampled", "num_env_steps_sampled_lifetime")
        yield {
            **result,
            **{key: 256 * i for key in counters if key in result},
            "training_iteration": i,
        }


def cpu_ms(logger, results, folder, normalize):
    trial = Trial("PPO", stub=True, storage=StorageContext(folder, "benchmark"))
    trial.init_local_path()
    logger.log_trial_start(trial)
    start = time.process_time()
    for result in map(dict, results):
        normalize(result)
        logger.log_trial_result(0, trial, result)
    logger.log_trial_end(trial)
    return 1000 * (time.process_time() - start) / len(results)


def process_in_trial(monitor):
    def process(result):
        send(result, monitor.process(result), monitor.state)

    return process


def main():
    ray.init(num_cpus=1, include_dashboard=False)  # A trial's staging folder is in Ray's session.
    rows = []
    print(f"{'recording':44} stock ms  ours ms  ratio")
    with tempfile.TemporaryDirectory() as folder:
        for file in sorted(RECORDINGS.glob("*.json")):
            recording = json.loads(file.read_text(), object_hook=with_numpy)
            if recording["kind"] != "train_result":
                continue
            name, results = file.stem, list(a_long_run(recording["payloads"]))
            rounds = [
                (
                    cpu_ms(TBXLoggerCallback(), results, folder, lambda result: None),
                    cpu_ms(TensorBoardLogger(), results, folder, process_in_trial(RunMonitor())),
                )
                for _ in range(ROUNDS)
            ]
            stock, ours = map(statistics.median, zip(*rounds, strict=True))
            rows.append((stock, ours))
            print(f"{name:44} {stock:8.2f} {ours:8.3f} {stock / ours:6.1f}")
    stock, ours = map(statistics.mean, zip(*rows, strict=True))
    print(f"{'all':44} {stock:8.2f} {ours:8.3f} {stock / ours:6.1f}")


if __name__ == "__main__":
    main()

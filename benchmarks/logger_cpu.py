"""CPU time per result: Tune's stock TensorBoard logger against ours, on the recorded results.

Ours includes normalization, as a trial and the driver do it together. The time is the process's,
so that the stock logger's background threads count.
"""

import itertools
import statistics
import tempfile
import time
from functools import partial

import ray
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial
from ray.tune.logger import TBXLoggerCallback

from rl_metrics_plugin import TensorBoardLogger
from rl_metrics_plugin.core.monitor import RunMonitor
from tests import recorded

RESULTS_PER_ROUND = 100
ROUNDS = 3


def a_long_run(name):
    """The recording over and over, with its counters going on."""
    for i, result in zip(range(1, RESULTS_PER_ROUND + 1), itertools.cycle(recorded.results(name))):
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


def main():
    ray.init(num_cpus=1, include_dashboard=False)  # A trial's staging folder is in Ray's session.
    rows = []
    print(f"{'recording':44} stock ms  ours ms  ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name in recorded.names("train_result"):
            results = list(a_long_run(name))
            rounds = [
                (
                    cpu_ms(TBXLoggerCallback(), results, folder, lambda result: None),
                    cpu_ms(
                        TensorBoardLogger(), results, folder, partial(RunMonitor().process, None)
                    ),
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

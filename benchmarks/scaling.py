"""What ten times the keys, towers, policies or trials cost: `python -m benchmarks.scaling`.

The time is the CPU's, for all that happens to a result: normalization, checks and both loggers.
"""

import statistics
import tempfile
import time

import ray
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial

from rl_metrics_plugin import CSVLogger, HealthChecks, TensorBoardLogger
from rl_metrics_plugin.integrations.tune.trial import send
from rl_metrics_plugin.run.monitor import RunMonitor
from rl_metrics_plugin.run.options import options_of

SMALL = {"keys": 1000, "towers": 8, "policies": 10, "trials": 10}
RESULTS, ROUNDS = 20, 3
STATS = ("total_loss", "policy_loss", "vf_loss", "kl", "entropy", "vf_explained_var", "cur_lr")


def result(iteration: int, keys: int = 0, towers: int = 1, policies: int = 1) -> dict:
    fetches = {f"tower_{n}": {"learner_stats": dict.fromkeys(STATS, 0.1)} for n in range(towers)}
    return {
        "training_iteration": iteration,
        "timesteps_total": 100 * iteration,
        "episode_reward_mean": 1.0,
        "info": {"learner": {f"p{n}": fetches for n in range(policies)}},
        "custom_metrics": {f"k{n}": 1.0 for n in range(keys)},
    }


def cpu_seconds(folder: str, trials: int = 1, **sizes: int) -> float:
    storage = StorageContext(folder, "scaling")
    loggers = [TensorBoardLogger(), CSVLogger()]
    options = options_of(HealthChecks())
    monitors = {
        Trial("PPO", stub=True, storage=storage): RunMonitor(options) for _ in range(trials)
    }
    for trial in monitors:
        trial.init_local_path()
        for logger in loggers:
            logger.log_trial_start(trial)
    start = time.process_time()
    for iteration in range(1, RESULTS + 1):
        for trial, monitor in monitors.items():
            processed = result(iteration, **sizes)
            send(processed, monitor.process(processed), monitor.state)
            for logger in loggers:
                logger.log_trial_result(iteration, trial, processed)
    return time.process_time() - start


def main() -> None:
    ray.init(num_cpus=1, include_dashboard=False)  # A trial's staging folder is in Ray's session.
    with tempfile.TemporaryDirectory() as folder:
        for name, size in SMALL.items():
            ratios = [
                cpu_seconds(folder, **{name: 10 * size}) / cpu_seconds(folder, **{name: size})
                for _ in range(ROUNDS)
            ]
            print(
                f"{size:,} to {10 * size:,} {name}: {statistics.median(ratios):.1f} times the time"
            )


if __name__ == "__main__":
    main()

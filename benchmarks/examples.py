"""Steps until each example experiment reaches its return, over three seeds.

Name example files to run only those: `python -m benchmarks.examples pendulum_appo`.
"""

import math
import statistics
import sys
from pathlib import Path

import ray

from rl_metrics_plugin.cli.document import Document
from rl_metrics_plugin.cli.experiment_file import read_experiments

EXAMPLES = Path(__file__).parents[1] / "examples"
TASKS = ("cartpole_impala", "cartpole_appo", "blind_cartpole_lstm", "pendulum_appo")
SEEDS = (0, 1, 2)


def steps_to_goal(experiment, seed):
    """The steps and the seconds of training. The steps are infinite if the goal is missed."""
    trainer = experiment.trainer(config={**experiment.param_space, "seed": seed})
    try:
        while (result := trainer.train())["rl"]["step"] <= experiment.stop["rl/step"]:
            if result["episode_reward_mean"] >= experiment.stop["rl/sampling/return_mean"]:
                return result["rl"]["step"], result["time_total_s"]
        return math.inf, result["time_total_s"]
    finally:
        trainer.stop()


def main(tasks):
    experiments = [read_experiments(Document.from_file(EXAMPLES / f"{t}.yaml"))[0] for t in tasks]
    ray.init(num_cpus=2, include_dashboard=False)
    missed = False
    for experiment in experiments:
        steps, seconds = zip(*(steps_to_goal(experiment, seed) for seed in SEEDS), strict=True)
        missed |= statistics.median(steps) == math.inf
        print(
            f"{experiment.name}: return {experiment.stop['rl/sampling/return_mean']:g} in a median"
            f" of {statistics.median(steps):,} steps and {statistics.median(seconds):.0f} s;"
            f" by seed {steps}",
            flush=True,
        )
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or TASKS))

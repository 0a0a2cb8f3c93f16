"""What the defaults learn, with only `env` and `seed` given: `python -m benchmarks.learning`.

Name parts of tasks to run only those, as in `python -m benchmarks.learning APPO-Hopper`. Each run's
curve is kept in `results/learning/`, and a run that is there already is not repeated.
"""

import json
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ray
from matplotlib.figure import Figure
from ray import tune

import rl_metrics_plugin

ROOT = Path(__file__).parents[1]
CURVES, PLOT = ROOT / "results/learning", ROOT / "docs/learning.png"


class Task(NamedTuple):
    """An APPO run is judged at the end of its budget. An IMPALA run ends once it is at its goal.

    The median of three seeds has to reach the goal. With more seeds, all of them have to.
    """

    algorithm: str
    env: str
    steps: int
    goal: float
    seeds: range = range(3)

    def is_met_by(self, returns: Sequence[float]) -> bool:
        judged = statistics.median(returns) if len(self.seeds) == 3 else min(returns)
        return judged >= self.goal

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env.rpartition(':')[2].replace('/', '-')}"

    def file(self, seed: int) -> Path:
        return CURVES / f"{self.name}-{seed}.json"


TASKS = (
    Task("APPO", "CartPole-v1", 300_000, 475),
    Task("APPO", "Acrobot-v1", 400_000, -90),
    Task("APPO", "Pendulum-v1", 500_000, -230),
    Task("APPO", "LunarLander-v3", 1_000_000, 240),
    Task("APPO", "HalfCheetah-v5", 1_000_000, 3500, range(8)),
    Task("APPO", "Ant-v5", 1_000_000, 2500),
    Task("APPO", "Hopper-v5", 1_000_000, 2300),
    Task("APPO", "benchmarks.minatar_ids:MinAtar/Breakout-v1", 3_000_000, 15),
    Task("APPO", "minigrid:MiniGrid-DoorKey-5x5-v0", 300_000, 0.9),
    Task("IMPALA", "CartPole-v1", 500_000, 450, range(8)),
    Task("IMPALA", "LunarLander-v3", 3_000_000, 200),
    Task("IMPALA", "HalfCheetah-v5", 3_000_000, 2500),
)


class Recorder(tune.Callback):
    """Writes a trial's curve and its random baseline, once it ends."""

    def __init__(self, tasks: dict[str, Task]) -> None:
        self._tasks, self._points = tasks, {}

    def on_trial_result(self, iteration, trials, trial, result, **info) -> None:
        point = result["rl"]["step"], result["rl"]["sampling"]["return_mean"]
        self._points.setdefault(trial.trial_id, []).append(point)

    def on_trial_complete(self, iteration, trials, trial, **info) -> None:
        rl = trial.last_result["rl"]
        run = {
            "points": [p for p in self._points[trial.trial_id] if not math.isnan(p[1])],
            "random": rl["step_zero"]["random"]["return_mean"],
        }
        self._tasks[trial.config["env"]].file(trial.config["seed"]).write_text(json.dumps(run))


def train(algorithm: str, tasks: dict[str, Task]) -> None:
    def is_over(trial_id, result) -> bool:
        task, rl = tasks[result["config"]["env"]], result["rl"]
        has_arrived = algorithm == "IMPALA" and rl["sampling"]["return_mean"] >= task.goal
        return has_arrived or rl["step"] >= task.steps

    missing = [
        {"env": t.env, "seed": s} for t in tasks.values() for s in t.seeds if not t.file(s).exists()
    ]
    if not missing:
        return
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [*rl_metrics_plugin.default_callbacks(), Recorder(tasks)]
        search = tune.search.BasicVariantGenerator(points_to_evaluate=missing)
        tune.Tuner(
            getattr(rl_metrics_plugin, algorithm),
            param_space={"env": tune.choice(list(tasks)), "seed": tune.randint(0, 100)},
            tune_config=tune.TuneConfig(
                search_alg=search, num_samples=len(missing), reuse_actors=True
            ),
            run_config=tune.RunConfig(
                storage_path=folder, stop=is_over, callbacks=callbacks, verbose=0
            ),
        ).fit()


def kept_share(run: dict) -> float:
    """Return the share of its best gain over the random policy that a run has at its end."""
    gains = [mean - run["random"] for _, mean in run["points"]]
    return gains[-1] / max(gains)


def print_table(runs: dict[Task, list[dict]]) -> bool:
    """Print a row for each task, and return whether every goal is met."""
    print("| task | steps | goal | median | by seed | least gain kept |")
    print("| --- " * 6 + "|")
    are_met = []
    for task, seeds in runs.items():
        steps, returns = zip(*(run["points"][-1] for run in seeds), strict=True)
        are_met.append(task.is_met_by(returns))
        cells = (
            task.name.replace("-", ", ", 1),
            f"{statistics.median(steps) / 1e6:.1f}M",
            f"{task.goal:g}" if are_met[-1] else f"{task.goal:g}, missed",
            f"{statistics.median(returns):.4g}",
            ", ".join(f"{mean:.4g}" for mean in returns),
            f"{min(map(kept_share, seeds)):.0%}",
        )
        print(f"| {' | '.join(cells)} |")
    return all(are_met)


def plot(runs: dict[Task, list[dict]]) -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    for axes, (task, seeds) in zip(figure.subplots(3, 4).flat, runs.items(), strict=False):
        for run in seeds:
            steps, returns = zip(*run["points"], strict=True)
            axes.plot([step / 1e6 for step in steps], returns, linewidth=1)
        axes.axhline(task.goal, color="grey", linestyle=":")
        axes.set_title(task.name.replace("-", ", ", 1), fontsize=9)
    figure.supxlabel("millions of environment steps")
    figure.supylabel("mean return of the last 100 episodes")
    figure.savefig(PLOT, dpi=100)


def main(names: list[str]) -> bool:
    chosen = [task for task in TASKS if any(name in task.name for name in names or [""])]
    CURVES.mkdir(parents=True, exist_ok=True)
    ray.init(num_cpus=4, include_dashboard=False)  # Two trials at once: each has idle moments.
    for algorithm in ("APPO", "IMPALA"):
        train(algorithm, {task.env: task for task in chosen if task.algorithm == algorithm})
    runs = {
        task: [json.loads(task.file(seed).read_text()) for seed in task.seeds]
        for task in TASKS
        if all(task.file(seed).exists() for seed in task.seeds)
    }
    plot(runs)
    return print_table(runs) and runs.keys() >= set(chosen)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))

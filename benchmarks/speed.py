"""Default APPO's steps per second, beside the last release's: `python -m benchmarks.speed`.

The two take turns within each seed, each in a fresh process, so that the machine's slow spells hit
both alike. The release is read from this repository's history.
"""

import statistics
import subprocess
import sys
import tempfile

from .peers import spread
from .runs import HERE, Entrant, Point, run, steps_per_second

RELEASE = "9d3f1fa"
TASKS = ("CartPole-v1", "Ant-v5")
SEEDS = (0, 1, 2)
WARM_UP_S = 1
SECONDS = 10
LIMIT_S = 120


def speed_of(entrant: Entrant, task: str, seed: int) -> float:
    def is_over(points: list[Point]) -> bool:
        return points[-1].seconds - points[0].seconds > WARM_UP_S + SECONDS

    return steps_per_second(run(entrant, task, seed, is_over, LIMIT_S), WARM_UP_S)


def print_rows(task: str, release_folder: str) -> None:
    today = Entrant("today", "learners.ours", {})
    ways = {
        "the last release": (Entrant("release", "learners.ours", {}, release_folder), task),
        "today": (today, task),
        "today, on EnvPool": (today, f"envpool:{task}"),
    }
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    for seed in SEEDS:
        for name, (entrant, env) in ways.items():
            speeds[name].append(speed_of(entrant, env, seed))
    first = statistics.median(speeds["the last release"])
    for name, values in speeds.items():
        ratio = statistics.median(values) / first
        print(f"| {task} | {name} | {spread(values)} | {ratio:.2f} |", flush=True)


def main(tasks: list[str]) -> None:
    command = ["git", "archive", RELEASE, "rl_metrics_plugin"]
    archive = subprocess.run(command, cwd=HERE.parent, check=True, capture_output=True).stdout
    print("| task | trainer | steps/s | ratio |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
        for task in tasks:
            print_rows(task, folder)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))

"""Throughput beside RLlib and Sample Factory: `python -m benchmarks.peers [task ...]`.

The systems take turns within each seed, so that the machine's slow spells hit all alike.
"""

import statistics
import sys

from .entrants import ENTRANTS
from .runs import Point, run, steps_per_second

SEEDS = (0, 1, 2)
WARM_UP_S = 1
SECONDS = {"ordinary": 8, "vector": 8, "pong": 12}  # Measured, after start-up and warm-up.
START_LIMIT_S = 120

Runs = dict[str, list[list[Point]]]  # By entrant, then by seed.


def race(task: str) -> Runs:
    def is_over(points: list[Point]) -> bool:
        return points[-1].seconds - points[0].seconds > WARM_UP_S + SECONDS[task]

    runs: Runs = {}
    for seed in SEEDS:
        for entrant in ENTRANTS[task]:
            print(f"{task}, seed {seed}: {entrant.name}", file=sys.stderr)
            points = run(entrant, task, seed, is_over, START_LIMIT_S)
            runs.setdefault(entrant.name, []).append(points)
    return runs


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def print_table(task: str, runs: Runs) -> None:
    """Print a row for each system. The ratio is how many times faster the first row's median is."""
    speeds = {
        name: [steps_per_second(points, WARM_UP_S) for points in seeds]
        for name, seeds in runs.items()
    }
    first = statistics.median(next(iter(speeds.values())))
    print(f"\n| {task} | trained steps/s | ratio | start-up, s |\n{'| --- ' * 4}|")
    for name, values in speeds.items():
        ratio = first / statistics.median(values)
        starts = spread([points[0].seconds for points in runs[name]])
        print(f"| {name} | {spread(values)} | {ratio:.2f} | {starts} |", flush=True)


def main(tasks: list[str]) -> None:
    if unknown := set(tasks) - ENTRANTS.keys():
        sys.exit(f"{', '.join(unknown)}: the tasks are {', '.join(ENTRANTS)}.")
    for task in tasks:
        print_table(task, race(task))


if __name__ == "__main__":
    main(sys.argv[1:] or list(ENTRANTS))

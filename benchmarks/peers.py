"""The bundled trainer beside RLlib and Sample Factory: `python -m benchmarks.peers [task ...]`.

The systems take turns within each seed, so that the machine's slow spells hit all alike.
"""

import math
import statistics
import sys

from matplotlib.figure import Figure

from .entrants import ENTRANTS
from .runs import HERE, SAMPLE_FACTORY_PYTHON, Point, run, seconds_to, steps_per_second

SEEDS = (0, 1, 2)
WARM_UP_S = 1
SECONDS = {"ordinary": 8, "vector": 8, "pong": 12}  # Measured, after start-up and warm-up.
START_LIMIT_S = 120
GOAL, GOAL_LIMIT_S = 450, 70
PLOT = HERE.parent / "docs/return_against_time.png"

Runs = dict[str, list[list[Point]]]  # By entrant, then by seed.


def race(task: str) -> Runs:
    def is_over(points: list[Point]) -> bool:
        if task == "solve":
            return points[-1].mean_return >= GOAL
        return points[-1].seconds - points[0].seconds > WARM_UP_S + SECONDS[task]

    runs: Runs = {}
    for seed in SEEDS:
        for entrant in ENTRANTS[task]:
            print(f"{task}, seed {seed}: {entrant.name}", file=sys.stderr)
            limit_s = GOAL_LIMIT_S if task == "solve" else START_LIMIT_S
            runs.setdefault(entrant.name, []).append(run(entrant, task, seed, is_over, limit_s))
    return runs


def spread(values: list[float], digits: int = 0) -> str:
    middle, low, high = (
        f"over {GOAL_LIMIT_S}" if value == math.inf else f"{value:,.{digits}f}"
        for value in (statistics.median(values), min(values), max(values))
    )
    return f"{middle} ({low} to {high})"


def print_table(task: str, runs: Runs) -> None:
    """The ratio is how many times better the first row's median is."""
    is_timed = task == "solve"
    figures = {
        name: [
            seconds_to(each, GOAL) if is_timed else steps_per_second(each, WARM_UP_S)
            for each in own
        ]
        for name, own in runs.items()
    }
    first = statistics.median(next(iter(figures.values())))
    measure = f"seconds to {GOAL}" if is_timed else "trained steps/s"
    print(f"\n| {task} | {measure} | ratio | start-up, s |\n{'| --- ' * 4}|")
    for name, values in figures.items():
        median = statistics.median(values)
        ratio = median / first if is_timed else first / median
        starts = spread([each[0].seconds for each in runs[name]])
        print(f"| {name} | {spread(values, int(is_timed))} | {ratio:.2f} | {starts} |", flush=True)


def plot(runs: Runs) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for index, (name, own) in enumerate(runs.items()):
        for seed, points in enumerate(own):
            seconds, _, returns = zip(*points, strict=True)
            axes.plot(seconds, returns, f"C{index}", label=None if seed else name, linewidth=1.3)
    axes.axhline(GOAL, color="grey", linestyle=":")
    axes.set(
        xlabel="seconds since the process started", ylabel="mean return", xlim=(0, GOAL_LIMIT_S)
    )
    axes.set_title(f"CartPole-v1 on two cores, {len(SEEDS)} seeds each")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(PLOT, dpi=110)


def main(tasks: list[str]) -> None:
    if unknown := set(tasks) - ENTRANTS.keys():
        sys.exit(f"{', '.join(unknown)}: the tasks are {', '.join(ENTRANTS)}.")
    if not SAMPLE_FACTORY_PYTHON.exists():
        sys.exit("Sample Factory is not installed. Run `make benchmark`, which installs it.")
    for task in tasks:
        print_table(task, runs := race(task))
        if task == "solve":
            plot(runs)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ENTRANTS))

"""Default APPO's steps per second, beside the last release's: `python -m benchmarks.speed`.

Each runs in a process of its own, and they take short turns, so that the machine's slow spells hit
all alike. The release is read from this repository's history.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from scipy import stats

from .runs import HERE, end_with_children
from .systems.task import REPORT_MARK

RELEASE = "9d3f1fa"
TURNS = {"CartPole-v1": 20, "Ant-v5": 10}


@contextmanager
def started(source: str, env: str) -> Iterator[Callable[[], float]]:
    """Yield a function that lets the package in `source` take a turn, and returns its speed."""
    command = [sys.executable, "-m", "systems.learners.ours_in_turns", env, "0", "{}"]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
        subprocess.Popen(
            command,
            cwd=HERE,
            env={**os.environ, "PYTHONPATH": source, "RAY_TMPDIR": scratch},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):

        def take_turn() -> float:
            print(file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith(REPORT_MARK):
                    return float(line.removeprefix(REPORT_MARK))
            sys.exit(f"The trainer in {source} has failed on {env}.")

        try:
            take_turn()  # It includes the start.
            yield take_turn
        finally:
            end_with_children(process.pid)


def print_rows(task: str, release_folder: str) -> None:
    ways = {
        "the last release": (release_folder, task),
        "today": (str(HERE.parent), task),
        "today, on EnvPool": (str(HERE.parent), f"envpool:{task}"),
    }
    with ExitStack() as stack:
        trainers = [stack.enter_context(started(*way)) for way in ways.values()]
        turns = [[take_turn() for take_turn in trainers] for _ in range(TURNS[task])]
    for index, name in enumerate(ways):
        speed = statistics.median(turn[index] for turn in turns)
        ratios = [turn[index] / turn[0] for turn in turns]
        low, high = stats.quantile_test(ratios).confidence_interval()
        ratio = f"{statistics.median(ratios):.2f} | {low:.2f} to {high:.2f}" if index else " | "
        print(f"| {task} | {name} | {speed:,.0f} | {ratio} |", flush=True)


def main(tasks: list[str]) -> None:
    command = ["git", "archive", RELEASE, "rl_metrics_plugin"]
    archive = subprocess.run(command, cwd=HERE.parent, check=True, capture_output=True).stdout
    print("| task | trainer | steps/s | ratio | its 95% interval |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
        for task in tasks:
            print_rows(task, folder)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TURNS))

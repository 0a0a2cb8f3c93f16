"""Runs one system on one task, in a process of its own, and keeps what it reports."""

import itertools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from .systems.task import REPORT_MARK

HERE = Path(__file__).parent
# These need other releases of NumPy, gymnasium or JAX than the package's own environment has.
OWN_ENVIRONMENTS = {"sample_factory": ".venv-sample-factory", "sbx": ".venv-sbx"}


@dataclass(frozen=True)
class Entrant:
    name: str
    system: str  # A module of `systems`.
    settings: dict


class Point(NamedTuple):
    seconds: float  # Since the process was started.
    trained_steps: float
    mean_return: float


def run(
    entrant: Entrant, task: str, seed: int, is_over: Callable[[list[Point]], bool], limit_s: float
) -> list[Point]:
    """Return the reports from the first update on."""
    python = Path(sys.executable)
    if folder := OWN_ENVIRONMENTS.get(entrant.system.rpartition(".")[2]):
        python = HERE.parent / folder / "bin/python"
    if not python.exists():
        sys.exit(f"{entrant.name} is not installed. Run `make benchmark`, which installs it.")
    module = f"systems.{entrant.system}"
    command = [python, "-m", module, task, str(seed), json.dumps(entrant.settings)]
    start, points = time.time(), []
    with tempfile.TemporaryFile("w+") as errors, tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        environment = {**os.environ, "TMPDIR": scratch, "RAY_TMPDIR": scratch}
        environment["PYTHONPATH"] = str(HERE.parent)
        process = subprocess.Popen(
            command, cwd=HERE, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
        )
        timer = threading.Timer(limit_s, _end, [process])
        timer.start()
        try:
            for line in process.stdout:
                if line.startswith(REPORT_MARK):
                    now, steps, mean_return = json.loads(line.removeprefix(REPORT_MARK))
                    points += [Point(now - start, steps, mean_return)] if steps else []
                    if points and is_over(points):
                        return points
        finally:
            timer.cancel()
            _end(process)
        if not points or time.time() - start < limit_s:
            errors.seek(0)
            raise RuntimeError(f"{entrant.name} has failed on {task}:\n{errors.read()[-3000:]}")
    return points


def _end(process: subprocess.Popen) -> None:
    end_with_children(process.pid)
    process.wait()


def end_with_children(process_id: int) -> None:
    """End a process and its descendants, so that they take no time from the next run."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process_id)
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)


def steps_per_second(points: list[Point], warm_up_s: float) -> float:
    """Between two reports that each follow an update, so that no partial batch counts."""
    moved = [b for a, b in itertools.pairwise(points) if b.trained_steps > a.trained_steps]
    steady = [point for point in moved if point.seconds >= points[0].seconds + warm_up_s]
    first, last = steady[0], steady[-1]
    return (last.trained_steps - first.trained_steps) / (last.seconds - first.seconds)


def seconds_to(points: list[Point], goal: float) -> float:
    return next((point.seconds for point in points if point.mean_return >= goal), math.inf)

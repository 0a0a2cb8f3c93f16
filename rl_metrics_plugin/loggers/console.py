"""Prints a line on the progress of each run every few seconds."""

import functools
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from rl_metrics_plugin.common.display import as_number, printable
from rl_metrics_plugin.common.nested import flatten, mapping_at, scalar
from rl_metrics_plugin.loggers.base import LoggedRun, Logger
from rl_metrics_plugin.metrics.episodes import best_return
from rl_metrics_plugin.metrics.record import Record
from rl_metrics_plugin.metrics.typed import Episodes, Metrics

_SECONDS_BETWEEN_LINES = 2
_RETURN = "rl/sampling/return_mean"
# The stop keys that count up from 0, so that progress towards them is a share.
_BUDGET = re.compile(r"(step|_total|_total_s|_lifetime|_iteration|/episodes|_sampled)$")


@dataclass
class _Progress:
    best_return: float | None
    printed_at: float = -math.inf


class ConsoleOutput(Logger):
    """`ConsoleLogger` is this logger."""

    output = "the console"

    @functools.cached_property
    def _runs(self) -> dict[Path, _Progress]:
        return {}

    def on_start(self, run: LoggedRun) -> None:
        self._runs[run.folder] = _Progress(run.best_return)

    def on_result(self, run: LoggedRun, record: Record) -> None:
        progress = self._runs[run.folder]
        progress.best_return = best_return(progress.best_return, mapping_at(record.result, "rl"))
        is_due = time.monotonic() - progress.printed_at >= _SECONDS_BETWEEN_LINES
        if is_due or record.result.get("done"):
            progress.printed_at = time.monotonic()
            print(printable(_line(run, record.result, progress.best_return), keep=""), flush=True)

    def on_end(self, run: LoggedRun, failed: bool) -> None:
        del self._runs[run.folder]


def _line(run: LoggedRun, result: Mapping[str, Any], best: float | None) -> str:
    metrics = Metrics.from_result(result)
    counts = metrics.step, metrics.throughput.sampled_steps_per_s
    step, speed = ("-" if number is None else f"{number:,.0f}" for number in counts)
    random = metrics.step_zero.random if metrics.step_zero else None
    parts = (
        f"step {step:>11}",
        f"return {format_return(metrics.sampling):>8}",
        f"best {as_number(best):>8}",
        f"random {format_return(random)}",
        f"{speed:>7} steps/s",
        str(timedelta(seconds=round(result.get("time_total_s", 0)))),
        _distance_to_stop(run.stop, flatten(result)),
        f"trial {run.name}",
    )
    return "  ".join(filter(None, parts))


def _distance_to_stop(stop: Mapping[str, Any], flat: Mapping[str, Any]) -> str:
    """Give the share of the nearest budget that is used up, and each other stop's goal."""
    shares = []
    goals = []
    for key, goal in stop.items():
        if _BUDGET.search(key) and goal > 0:
            shares.append((scalar(flat.get(key)) or 0) / goal)
        else:
            goals.append(f"{'return' if key == _RETURN else key} {goal:g}")
    budget = [f"{min(max(shares), 1):.0%} of the budget"] if shares else []
    return ", ".join([*budget, *(f"stops at {goal}" for goal in goals)])


def format_return(episodes: Episodes | None) -> str:
    return as_number(None if episodes is None else episodes.return_mean)

"""Prints a line on the progress of each run every few seconds."""

import functools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from rl_metrics_plugin.common.display import as_number, printable
from rl_metrics_plugin.common.nested import flatten
from rl_metrics_plugin.health.goal import (
    RETURN,
    WIN_RATE,
    Goal,
    at_step_zero,
    is_in_later_stage,
    noun_for,
)
from rl_metrics_plugin.loggers.base import LoggedRun, Logger
from rl_metrics_plugin.metrics.budget import is_budget, used_share
from rl_metrics_plugin.metrics.record import Record
from rl_metrics_plugin.metrics.typed import Metrics

_SECONDS_BETWEEN_LINES = 2


@dataclass
class _Progress:
    goal: Goal
    best: float | None = None  # Of the judged metric, in the current stage.
    stage: str | None = None
    is_in_later_stage: bool = False  # Without health checks, no result says so.
    printed_at: float = -math.inf

    def add(self, result: Mapping[str, Any]) -> None:
        stage = self.goal.stage_in(result)
        self.is_in_later_stage |= is_in_later_stage(result)
        if stage not in (None, self.stage):
            self.is_in_later_stage |= self.stage is not None
            self.stage = stage
            self.best = None
        value = self.goal.value_in(result)
        if value is not None and not math.isnan(value):
            self.best = value if self.best is None else max(value, self.best)


class ConsoleOutput(Logger):
    """`ConsoleLogger` is this logger."""

    output = "the console"

    @functools.cached_property
    def _runs(self) -> dict[Path, _Progress]:
        return {}

    def on_start(self, run: LoggedRun) -> None:
        goal = Goal.in_options(run.options)
        self._runs[run.folder] = _Progress(goal, run.best_return if goal == Goal() else None)

    def on_result(self, run: LoggedRun, record: Record) -> None:
        progress = self._runs[run.folder]
        progress.add(record.result)
        is_due = time.monotonic() - progress.printed_at >= _SECONDS_BETWEEN_LINES
        if is_due or record.result.get("done"):
            progress.printed_at = time.monotonic()
            print(printable(_line(run, record.result, progress), keep=""), flush=True)

    def on_end(self, run: LoggedRun, failed: bool) -> None:
        del self._runs[run.folder]


def _line(run: LoggedRun, result: Mapping[str, Any], progress: _Progress) -> str:
    metrics = Metrics.from_result(result)
    counts = metrics.step, metrics.throughput.sampled_steps_per_s
    step, speed = ("-" if number is None else f"{number:,.0f}" for number in counts)
    metric = progress.goal.metric_for(result)
    random = at_step_zero(result, "random", metric)
    parts = (
        f"step {step:>11}",
        f"stage {progress.stage}" if progress.stage else "",
        f"{noun_for(metric)} {as_number(progress.goal.value_in(result)):>8}",
        _rest_of_match(metrics) if metric == WIN_RATE else "",
        f"best {as_number(progress.best):>8}",
        "" if progress.is_in_later_stage else f"random {as_number(random)}",
        f"{speed:>7} steps/s",
        str(timedelta(seconds=round(result.get("time_total_s", 0)))),
        _distance_to_stop(run.stop, flatten(result)),
        f"trial {run.name}",
    )
    return "  ".join(filter(None, parts))


def _rest_of_match(metrics: Metrics) -> str:
    match = metrics.evaluation
    if match is None or match.rating is None:
        return ""
    draws = as_number(match.draw_rate)
    return f"draws {draws}  losses {as_number(match.loss_rate)}  rating {match.rating:.0f}"


def _distance_to_stop(stop: Mapping[str, Any], flat: Mapping[str, Any]) -> str:
    """Give the share of the nearest budget that is used up, and each other stop's goal."""
    share = used_share(stop, flat)
    parts = [] if share is None else [f"{share:.0%} of the budget"]
    for key, goal in stop.items():
        if not (is_budget(key) and goal > 0):
            parts.append(f"stops at {'return' if key == RETURN else key} {goal:g}")
    return ", ".join(parts)

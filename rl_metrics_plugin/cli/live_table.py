"""Shows the trials of `train` in a table that is drawn anew as their results come."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.table import Table

from rl_metrics_plugin.cli.run_table import RUNNING, RunRow, table_of
from rl_metrics_plugin.common.nested import count, flatten, scalar
from rl_metrics_plugin.health.checks.values import NON_FINITE_RULE, NanOrInf
from rl_metrics_plugin.health.goal import Goal, comparable_baseline, noun_for
from rl_metrics_plugin.loggers.base import LoggedRun, Logger
from rl_metrics_plugin.metrics.budget import used_share
from rl_metrics_plugin.metrics.record import Event, Record
from rl_metrics_plugin.run.stalls.watchdog import STALL

_LINES_AROUND_ROWS = 3
_NAMES_OF_PROBLEMS = {
    NON_FINITE_RULE: "NaN",
    NanOrInf.name: "NaN",
    STALL: "stalled",
    "crash": "crashed",
}


@dataclass
class _Trial:
    state: str
    goal: Goal = field(default_factory=Goal)
    result: Mapping[str, Any] = field(default_factory=dict)
    stop: Mapping[str, Any] = field(default_factory=dict)
    values: list[float] = field(default_factory=list)
    problems: dict[str, Event] = field(default_factory=dict)  # The first event of each that lasts.


class LiveTable(Logger):
    """Within its `with` block, whatever else is printed goes above the table."""

    output = "the console"

    def __init__(self, states: Mapping[str, str]) -> None:
        """`states` has every trial, by its name."""
        self._trials = {name: _Trial(state) for name, state in states.items()}
        self._console = Console(highlight=False)
        self._live = Live(
            console=self._console, get_renderable=self._table, refresh_per_second=1, transient=True
        )

    def __enter__(self) -> "LiveTable":
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def on_start(self, run: LoggedRun) -> None:
        goal = Goal.in_options(run.options)
        self._trials[run.name] = _Trial(RUNNING, goal, run.restored, run.stop)

    def on_event(self, run: LoggedRun, event: Event) -> None:
        trial = self._trials[run.name]
        name = _NAMES_OF_PROBLEMS.get(event.name, event.name)
        over = {"recovery": name, "rollback": "NaN"}.get(event.kind)
        # The table is drawn in another thread, so it gets a new dict.
        problems = {known: each for known, each in trial.problems.items() if known != over}
        if event.severity != "info" and not event.follows_from:
            problems.setdefault(name, event)
        trial.problems = problems

    def on_result(self, run: LoggedRun, record: Record) -> None:
        trial = self._trials[run.name]
        trial.result = record.result
        value = trial.goal.value_in(record.result)
        if value is not None:
            trial.values.append(value)

    def on_end(self, run: LoggedRun, failed: bool) -> None:
        trial = self._trials[run.name]
        is_stopped = trial.result.get("stop_reason")
        trial.state = "crashed" if failed else "stopped" if is_stopped else "done"

    def _table(self) -> Table:
        return table_of(self.rows(), self._console.height - _LINES_AROUND_ROWS)

    def rows(self) -> Sequence[RunRow]:
        return [_row_of(name, trial) for name, trial in self._trials.items()]


def _row_of(name: str, trial: _Trial) -> RunRow:
    flat = flatten({**trial.result, "config": None})
    metric = trial.goal.metric_for(trial.result)
    problems = sorted(trial.problems.items(), key=lambda item: item[1].severity != "error")
    return RunRow(
        name=name,
        state="stalled" if "stalled" in trial.problems and trial.state == RUNNING else trial.state,
        step=count(flat.get("rl/step")),
        share=used_share(trial.stop, flat),
        seconds=scalar(flat.get("time_total_s")),
        speed=scalar(flat.get("rl/throughput/sampled_steps_per_s")),
        values=np.array(trial.values),
        random=comparable_baseline(trial.result, "random", metric),
        problems=[f"NaN from {e.step:,}" if each == "NaN" else each for each, e in problems],
        severity=problems[0][1].severity if problems else "info",
        metric=noun_for(metric),
        remark="none" if trial.result else "-",
    )

"""The command `watch`: a live table of stored runs, and alerts for them."""

import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.live import Live

from rl_metrics_plugin.cli.run_table import RUNNING, RunRow, table_of
from rl_metrics_plugin.cli.runs import exit_status
from rl_metrics_plugin.cli.terminal import say
from rl_metrics_plugin.common.display import as_duration
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.health.goal import EVALUATION_RETURN, noun_for
from rl_metrics_plugin.loggers.alerts.logger import Alerts
from rl_metrics_plugin.loggers.base import LoggedRun
from rl_metrics_plugin.loggers.endings import run_end_event
from rl_metrics_plugin.loggers.run_folder import State
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.run.stalls.watchdog import STALL
from rl_metrics_plugin.stored.following import FollowedRun, FollowedRuns
from rl_metrics_plugin.stored.table import RunTable
from rl_metrics_plugin.stored.trial_reader import ReadOptions

_SECONDS_BETWEEN_LOOKS = 1
_IDLE_SHARE = 4  # Times as long as a look has taken, so that watching leaves the CPU to training.
_LINES_AROUND_ROWS = 3
_WIDTH_OF_A_LOG = 200
_RECENT_SHARE = 0.1  # Of the results, over which the speed is taken.
_STATES_OF_ENDS: dict[str, State] = {
    "done": "done",
    "stopped": "diverged",
    "interrupted": "interrupted",
}


def watch(
    paths: Sequence[StoragePath], options: ReadOptions, alerts: Alerts | None, *, once: bool
) -> int:
    """Show the table until the user interrupts it, or only `once`. Return the exit status."""
    runs = FollowedRuns(paths, options, follows=not once)
    news = _News(alerts) if alerts else None
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_LOG

    def look() -> list[FollowedRun]:
        followed = runs.refresh()
        if news:
            for run in followed:
                news.tell_of(run)
        return followed

    if once:
        followed = look()
        reports = [run.table.report for run in followed]
        console.print(table_of(list(map(row_of, followed))))
        for report in (each for each in reports if each.error):
            say(f"Error: {report.error}", err=True)
        return exit_status(reports)
    shown: object = None
    with Live(console=console, auto_refresh=False) as live:
        while True:
            started = time.monotonic()
            rows = list(map(row_of, look()))
            content = [(row.name, row.step, row.state.split()[0], row.problems) for row in rows]
            if console.is_terminal:
                live.update(table_of(rows, console.height - _LINES_AROUND_ROWS), refresh=True)
            elif content != shown:
                console.print(table_of(rows), "")
            shown = content
            time.sleep(max(_SECONDS_BETWEEN_LOOKS, _IDLE_SHARE * (time.monotonic() - started)))


def row_of(run: FollowedRun) -> RunRow:
    table = run.table
    report = table.report
    has_values = report.judged_by in table.columns or EVALUATION_RETURN not in table.columns
    metric = report.judged_by if has_values else EVALUATION_RETURN
    problems = report.problems
    if problems[:1] == ["NaN"]:
        problems[0] = f"NaN from {report.nan_step:,}"
    is_unchecked = report.is_mostly_unchecked or not report.results
    seconds = table.seconds[np.isfinite(table.seconds)]
    return RunRow(
        name=run.trial.name,
        state=_state_of(run),
        step=report.axis_end,
        share=run.share,
        seconds=float(seconds[-1]) if len(seconds) else None,
        speed=_recent_speed(table),
        values=table.curve(metric).values,
        random=report.random,
        problems=problems,
        severity="error" if report.has_error else "warning" if problems else "info",
        unit=table.axis,
        metric=noun_for(metric),
        remark="mostly unchecked" if is_unchecked else "none",
    )


def _state_of(run: FollowedRun) -> str:
    report = run.table.report
    if report.error:
        return "-"
    if report.crash or run.state == "failed":
        return "crashed"
    if report.stop_reason:
        return "stopped"
    if run.state in ("interrupted", "killed"):
        return run.state
    if run.has_ended:
        return "done"
    if report.stall:
        return "stalled"
    if run.is_overdue:
        return f"quiet {as_duration(run.quiet_s)}"
    # A log that nobody has seen grow may as well have ended a moment ago.
    return RUNNING if run.state or run.has_grown else f"written {as_duration(run.quiet_s)} ago"


def _recent_speed(table: RunTable) -> float | None:
    is_timed = np.isfinite(table.seconds)
    steps = table.steps[is_timed]
    seconds = table.seconds[is_timed]
    first = -2 - int(_RECENT_SHARE * len(steps))
    if len(steps) < 2 or seconds[-1] <= seconds[first]:
        return None
    return float((steps[-1] - steps[first]) / (seconds[-1] - seconds[first]))


class _News:
    """Hands each problem of a stored run to `Alerts` once, although every reading finds it."""

    def __init__(self, alerts: Alerts) -> None:
        self._alerts = alerts
        self._faults = Faults()
        self._told: set[Hashable] = set()
        self._seen_going: set[str] = set()

    def tell_of(self, run: FollowedRun) -> None:
        name = run.trial.name
        logged = LoggedRun(name, Path(name), self._faults)
        for event in _problems_of(run):
            is_repeatable = event.kind in ("stall", "crash")
            key = name, event.kind, event.name, event.severity, is_repeatable and event.step
            if key not in self._told:
                self._told.add(key)
                if event.kind == "stall":  # The one before, if there was any, is over.
                    self._alerts.forget(logged, STALL)
                self._alerts.on_event(logged, event)
        if not run.has_ended:
            self._seen_going.add(name)
        elif name in self._seen_going:
            self._seen_going.remove(name)
            if state := _STATES_OF_ENDS.get(_state_of(run)):
                step = run.table.report.axis_end or 0
                self._alerts.on_finish(run_end_event(name, state, step))


def _problems_of(run: FollowedRun) -> Iterator[Event]:
    report = run.table.report
    step = report.axis_end or 0
    yield from (each for each in report.events if each.kind in ("rule", "rollback", "finding"))
    yield from (each.as_event() for each in report.findings if each.recovered_at is None)
    if report.crash or run.state == "killed":
        cause = report.crash or report.unfinished or "It was killed."
        yield Event("crash", "crash", step, cause, "error", seen=cause)
    elif report.stall and not run.has_ended:
        yield Event("stall", STALL, step, report.stall, "error")
    elif run.has_grown and run.is_overdue and not run.has_ended:
        text = (
            f"Its logs have not grown for {as_duration(run.quiet_s)}. They do not tell whether it"
            " hangs, has died or has ended."
        )
        yield Event("stall", STALL, step, text)

"""Draws the table of runs that `watch` and `train` show on a terminal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from rich.table import Table
from rich.text import Text

from rl_metrics_plugin.common.display import as_duration, as_number, printable
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.record import Severity

RUNNING = "running"

_BARS = "▁▂▃▄▅▆▇█"
_NOT_FINITE = "!"
_SPARKLINE_WIDTH = 12
_STYLES = {"error": "bold red", "warning": "yellow", "info": "dim"}


@dataclass(frozen=True)
class RunRow:
    """What is shown of one run. Whatever is not known is None."""

    name: str
    state: str
    step: int | None
    share: float | None  # Of its budget.
    seconds: float | None  # Spent training so far.
    speed: float | None
    values: Array  # Of the metric by which it is judged.
    random: float | None
    problems: Sequence[str]  # The gravest first.
    severity: Severity = "info"  # That of the first problem.
    unit: str = "steps"
    metric: str = "return"
    remark: str = "none"  # What stands in the place of the problems, if there are none.


def table_of(rows: Sequence[RunRow], most_rows: int | None = None) -> Table:
    """If not all runs fit, those with problems and those that are running are shown."""
    shown = list(rows)
    caption = None
    if most_rows is not None and len(rows) > most_rows:
        shown.sort(
            key=lambda row: (row.severity != "error", not row.problems, row.state != RUNNING)
        )
        shown = shown[:most_rows]
        caption = f"and {len(rows) - most_rows:,} more runs"
    table = Table(box=None, pad_edge=False, padding=(0, 1), collapse_padding=True, caption=caption)
    metrics = {row.metric for row in rows}
    table.add_column("run", overflow="fold")
    for heading in ("state", "progress", "left", "curve"):
        table.add_column(heading, no_wrap=True)
    table.add_column(
        Text(metrics.pop() if len(metrics) == 1 else "value"), justify="right", no_wrap=True
    )
    for heading in ("random", "speed"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("finding", overflow="fold")
    for row in shown:
        table.add_row(
            _plain(row.name),
            _plain(row.state),
            _plain(_progress(row)),
            _plain(_time_left(row)),
            sparkline(row.values, row.random),
            _plain(as_number(row.values[-1] if len(row.values) else None)),
            _plain(as_number(row.random)),
            _plain("-" if row.speed is None else f"{_short(row.speed)}/s"),
            _finding(row),
        )
    return table


def _plain(text: str, style: str = "") -> Text:
    """As a `Text`, a name with brackets is no markup."""
    return Text(printable(text, keep=""), style)


def _short(number: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _progress(row: RunRow) -> str:
    if row.step is None:
        return "-"
    unit = "" if row.unit == "steps" else f" {row.unit}"
    share = "" if row.share is None else f" {math.floor(100 * row.share)}%"
    return f"{_short(row.step)}{unit}{share}"


def _time_left(row: RunRow) -> str:
    if row.state != RUNNING or not (row.share and row.seconds):
        return "-"
    return as_duration(row.seconds * (1 - row.share) / row.share)


def _finding(row: RunRow) -> Text:
    if not row.problems:
        return _plain(row.remark, _STYLES["info"])
    more = f" +{len(row.problems) - 1}" if row.problems[1:] else ""
    return _plain(f"{row.problems[0]}{more}", _STYLES[row.severity])


def sparkline(values: Array, random: float | None) -> Text:
    """Draw the means of equal stretches, in green where they are above a random policy's.

    The scale takes in that baseline, so a run that has not left it stays flat and low.
    """
    stretches = np.array_split(values, min(len(values), _SPARKLINE_WIDTH) or 1)
    with np.errstate(all="ignore"):
        means = [float(each.mean()) for each in stretches if len(each)]
    finite = [each for each in (*means, random) if each is not None and math.isfinite(each)]
    low = min(finite, default=0)
    span = max(max(finite, default=0) - low, abs(random or 0)) or 1
    line = Text()
    for mean in means:
        if not math.isfinite(mean):
            line.append(_NOT_FINITE, _STYLES["error"])
            continue
        height = (mean - low) / span if math.isfinite(span) else 0
        style = "" if random is None else "green" if mean > random else "yellow"
        line.append(_BARS[round(height * (len(_BARS) - 1))], style)
    return line

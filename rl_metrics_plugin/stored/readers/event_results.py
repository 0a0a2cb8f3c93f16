"""Turns the event files of this package, and those of Tune, back into results."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rl_metrics_plugin.common.nested import unflatten
from rl_metrics_plugin.loggers.tensorboard.encoder import STOCK_PREFIX
from rl_metrics_plugin.metrics.schema import knows
from rl_metrics_plugin.metrics.sources.rllib_layouts import STEPS
from rl_metrics_plugin.stored.readers.event_files import OUR_TAGS, Curves

Row = dict[str, Any]


def results_in(curves: Curves) -> list[Row] | None:
    """Return None if the tags are another library's."""
    if not OUR_TAGS.isdisjoint(curves):
        return list(_our_results({tag: each for tag, each in curves.items() if knows(tag)}))
    stock = {
        tag.removeprefix(STOCK_PREFIX): each
        for tag, each in curves.items()
        if tag.startswith(STOCK_PREFIX)
    }
    rows = enumerate(_by_step(stock).items(), 1)
    return [_tunes_result(step, row, number) for number, (step, row) in rows] or None


def _by_step(curves: Curves) -> dict[int, Row]:
    rows: dict[int, Row] = defaultdict(dict)
    for tag, points in curves.items():
        for step, value, time in zip(*(column.tolist() for column in points), strict=True):
            row = rows[step]
            row[tag] = value
            row["timestamp"] = max(time, row.get("timestamp", 0))
    start = min((row["timestamp"] for row in rows.values()), default=0)
    return {
        step: {"time_total_s": row["timestamp"] - start, **row}
        for step, row in sorted(rows.items())
    }


def _our_results(curves: Curves) -> Iterator[Row]:
    """The point at step 0 is no result. It holds the baselines, which every result has."""
    carried: Row = {}
    for step, row in _by_step(curves).items():
        times = {name: row.pop(name) for name in ("timestamp", "time_total_s")}
        rl = unflatten(row)
        carried |= {name: rl[name] for name in ("step_zero", "evaluation") if name in rl}
        if step > 0 and "sampling" in rl:
            yield {**times, "rl": {**carried, **rl, "step": step}}


def _tunes_result(step: int, row: Row, number: int) -> Row:
    """Tune plots against `timesteps_total`, or else the iteration, which it does not log."""
    has_steps = bool(row.get("timesteps_total"))
    if has_steps:  # An event's step is exact, whereas a value has 32 bits.
        counts = ("/".join(path) for path in STEPS)
        row |= {key: step for key in counts if row.get(key) == row["timesteps_total"]}
    return {**unflatten(row), "training_iteration": number if has_steps else step}

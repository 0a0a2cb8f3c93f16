"""Reads the scalars in a folder's TensorBoard event files, as one row for each step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import SessionLog
from tensorboardX.proto.types_pb2 import DT_DOUBLE, DT_FLOAT

from rl_metrics_plugin.common.nested import unflatten
from rl_metrics_plugin.loggers.tensorboard.encoder import STOCK_PREFIX
from rl_metrics_plugin.loggers.tensorboard.event_file import DamagedRecordError, read_records
from rl_metrics_plugin.metrics.schema import knows
from rl_metrics_plugin.metrics.sources.named import EPISODE_LENGTH, EPISODE_RETURN
from rl_metrics_plugin.metrics.sources.rllib_layouts import STEPS
from rl_metrics_plugin.stored.readers.text_files import ResultFile, Rows, StoredError

EVENT_STEP = "event_step"  # The key under which a row of tags holds the step of its events.

_OUR_TAGS = {"sampling/episodes", "at_a_glance/1_return"}  # Each event file of ours has one.
_DTYPES = {DT_FLOAT: "<f4", DT_DOUBLE: "<f8"}


class _Point(NamedTuple):
    step: int
    value: float
    time: float


def read_event_files(source: ResultFile) -> Rows:
    """Yield (number, row) in the order of steps. Our tags and Tune's become results again."""
    curves = _curves(source)
    if is_ours := not _OUR_TAGS.isdisjoint(curves):
        curves = {tag: points for tag, points in curves.items() if knows(tag)}
    elif is_tunes := any(tag.startswith(STOCK_PREFIX) for tag in curves):
        stock = (tag for tag in curves if tag.startswith(STOCK_PREFIX))
        curves = {tag.removeprefix(STOCK_PREFIX): curves[tag] for tag in stock}
    by_episode = {row.tag for row in source.tags if row.name in (EPISODE_RETURN, EPISODE_LENGTH)}
    rows: dict[int, dict[str, Any]] = defaultdict(dict)
    for tag, points in curves.items():
        for step, value, time in points:
            row = rows[step]
            row[tag] = [*row.get(tag, ()), value] if tag in by_episode else value
            row["timestamp"] = max(time, row.get("timestamp", 0))
    start = min((row["timestamp"] for row in rows.values()), default=0)
    ordered = [
        (step, {"time_total_s": row["timestamp"] - start, **row})
        for step, row in sorted(rows.items())
    ]
    results: Iterator[dict[str, Any]]
    if is_ours:
        results = _our_results(ordered)
    elif is_tunes:
        results = (_tunes_result(*each, number) for number, each in enumerate(ordered, 1))
    else:
        results = ({**row, EVENT_STEP: step} for step, row in ordered)
    yield from enumerate(results, 1)


def _curves(source: ResultFile) -> dict[str, list[_Point]]:
    """Return each tag's points. As in TensorBoard, an earlier step erases the points after it."""
    curves: dict[str, list[_Point]] = defaultdict(list)
    replaced = 0
    for event in _events(source):
        if event.session_log.status == SessionLog.START:
            for points in curves.values():
                _erase(points, event.step - 1)
        for value in event.summary.value:
            number = _number(value)
            if number is not None:
                replaced += _erase(curves[value.tag], event.step)
                curves[value.tag].append(_Point(event.step, number, event.wall_time))
    if replaced:
        text = f"the steps go back, as after a restore. Points replaced: {replaced:,}"
        source.remarks[f"{source.path.parent}: {text}."] = None
    return {tag: points for tag, points in curves.items() if points}


def _erase(points: list[_Point], after: int) -> int:
    before = len(points)
    while points and points[-1].step > after:
        points.pop()
    return before - len(points)


def _events(source: ResultFile) -> Iterator[Any]:
    events = 0
    damage = None
    for path in source.parts:
        with path.open() as file:
            try:
                for event in read_records(file):
                    events += 1
                    yield event
            except (DamagedRecordError, DecodeError):
                damage = f"{path} has a torn or damaged record, and all from there on is left out."
                source.remarks[damage] = None
        source.advance(path.size())
    if damage and not events:
        raise StoredError(f"{source.path} is damaged, or is no TensorBoard event file.")


def _number(value: Any) -> float | None:
    """Return a scalar in either of its forms: a plain float, or a tensor of one number."""
    if value.WhichOneof("value") == "simple_value":
        return float(value.simple_value)
    tensor = value.tensor
    if (
        value.WhichOneof("value") != "tensor"
        or tensor.tensor_shape.dim
        or tensor.dtype not in _DTYPES
    ):
        return None
    dtype = np.dtype(_DTYPES[tensor.dtype])
    is_packed = len(tensor.tensor_content) == dtype.itemsize
    numbers = (
        np.frombuffer(tensor.tensor_content, dtype)
        if is_packed
        else tensor.float_val or tensor.double_val
    )
    return float(numbers[0]) if len(numbers) else None


def _our_results(rows: Sequence[tuple[int, dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    """The point at step 0 is no result. It holds the baselines, which every result has."""
    carried: dict[str, Any] = {}
    for step, row in rows:
        times = {name: row.pop(name) for name in ("timestamp", "time_total_s")}
        rl = unflatten(row)
        carried |= {name: rl[name] for name in ("step_zero", "evaluation") if name in rl}
        if step > 0 and "sampling" in rl:
            yield {**times, "rl": {**carried, **rl, "step": step}}


def _tunes_result(step: int, row: dict[str, Any], number: int) -> dict[str, Any]:
    """Tune plots against `timesteps_total`, or else the iteration, which it does not log."""
    has_steps = bool(row.get("timesteps_total"))
    if has_steps:  # An event's step is exact, whereas a value has 32 bits.
        counts = ("/".join(path) for path in STEPS)
        row |= {key: step for key in counts if row.get(key) == row["timesteps_total"]}
    return {**unflatten(row), "training_iteration": number if has_steps else step}

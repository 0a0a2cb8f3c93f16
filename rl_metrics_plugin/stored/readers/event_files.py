"""Reads the scalars of TensorBoard event files, and works out which files are of one run."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import SessionLog
from tensorboardX.proto.types_pb2 import DT_DOUBLE, DT_FLOAT

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.tensorboard.event_file import DamagedRecordError, read_records
from rl_metrics_plugin.metrics.sources.libraries import library_of
from rl_metrics_plugin.stored.readers.text_files import ResultFile, StoredError

OUR_TAGS = {"sampling/episodes", "at_a_glance/1_return"}  # Each event file of ours has one.

_DTYPES = {DT_FLOAT: "<f4", DT_DOUBLE: "<f8"}
_START = 1 / 20  # Of a run's points. Two runs seldom end their first episodes at the same step.
_FIRST_POINTS = 3


class Points(NamedTuple):
    """One tag's points, with their wall times."""

    steps: Array
    values: Array
    times: Array

    def where(self, keep: Array) -> "Points":
        return Points(*(column[keep] for column in self))

    def then(self, later: "Points") -> "Points":
        return Points(*map(np.concatenate, zip(self, later, strict=True)))


Curves = dict[str, Points]

_NO_POINTS = Points(np.empty(0, np.int64), np.empty(0), np.empty(0))


def read_curves(
    paths: Sequence[StoragePath],
    source: ResultFile,
    read: Callable[[StoragePath, ResultFile], Curves],
) -> Curves:
    """Return each tag's points in the latest run that these files hold. They are oldest first."""
    files = {path: curves for path in paths if (curves := read(path, source))}
    if not files and len(source.remarks) == len(paths):
        raise StoredError(f"{source.path} is damaged, or is no TensorBoard event file.")
    tags = {tag for curves in files.values() for tag in curves}
    other_axes = re.compile(library_of(tags).other_axes)

    run: Curves = {}
    replaced = 0
    for path, later in files.items():
        shared = [tag for tag in later if tag in run and not other_axes.fullmatch(tag)]
        main = max(shared, key=lambda tag: len(later[tag].steps), default=None)
        if main is None or not OUR_TAGS.isdisjoint(tags):  # Ours take back their points themselves.
            run = _appended(run, later)
        elif _are_interleaved(run[main], later[main]):
            run = {tag: _by_step(points) for tag, points in _appended(run, later).items()}
        elif _starts_anew(run[main], later[main]):
            source.remarks[
                f"{path} begins a new run, so the files before it are left out. To read one of"
                " those, give its path."
            ] = None
            run = later
        else:
            start = later[main].steps[0]
            kept = {
                tag: points if other_axes.fullmatch(tag) else points.where(points.steps < start)
                for tag, points in run.items()
            }
            has_gone_back = start <= run[main].steps[-1]
            replaced += _size(run) - _size(kept) if has_gone_back else 0
            run = _appended(kept if has_gone_back else run, later)

    kept = {tag: _not_taken_back(points) for tag, points in run.items()}
    on_axis = [tag for tag in run if not other_axes.fullmatch(tag)]
    replaced += sum(len(run[tag].steps) - len(kept[tag].steps) for tag in on_axis)
    if replaced:
        text = f"the steps go back, as after a restore. Points replaced: {replaced:,}"
        source.remarks[f"{source.path.parent}: {text}."] = None
    return {tag: points for tag, points in kept.items() if len(points.steps)}


def _size(curves: Curves) -> int:
    return sum(len(points.steps) for points in curves.values())


def _appended(earlier: Curves, later: Curves) -> Curves:
    return {
        tag: earlier.get(tag, _NO_POINTS).then(later.get(tag, _NO_POINTS))
        for tag in {**earlier, **later}
    }


def _by_step(points: Points) -> Points:
    return points.where(np.argsort(points.steps, kind="stable"))


def _are_interleaved(earlier: Points, later: Points) -> bool:
    """Whether two writers of one run have had their files open at once, and taken turns."""
    if not len(earlier.steps) or later.times[0] >= earlier.times.max():
        return False
    within = (earlier.steps >= later.steps.min()) & (earlier.steps <= later.steps.max())
    both = _by_step(earlier.then(later))
    # Two runs side by side also write at once, but they begin together and one gets ahead.
    takes_turns = not _starts_anew(earlier, later) and (np.diff(both.times) >= 0).all()
    return not within.any() or bool(takes_turns and not np.isin(later.steps, earlier.steps).any())


def _starts_anew(earlier: Points, later: Points) -> bool:
    points_before = np.count_nonzero(earlier.steps < later.steps[0])
    is_before_second = (
        later.steps[0] < 2 * earlier.steps[0] and len(earlier.steps) > 2 > points_before
    )
    return bool(
        is_before_second or points_before <= min(_FIRST_POINTS, _START * len(earlier.steps))
    )


def _not_taken_back(points: Points) -> Points:
    """As in TensorBoard, an earlier step erases the points after it."""
    lowest_to_come = np.minimum.accumulate(points.steps[::-1])[::-1]
    return points.where(points.steps <= lowest_to_come)


class PointCollector:
    """Collects the scalars in the events of one file."""

    def __init__(self) -> None:
        self._cells: dict[str, array[float]] = defaultdict(lambda: array("d"))  # Step, value, time.

    def add(self, events: Iterable[Any]) -> None:
        cells = self._cells
        for event in events:
            for value in event.summary.value:
                number = value.simple_value
                if not number and not value.HasField("simple_value"):
                    number = _number_in(value.tensor)
                if number is not None:
                    cells[value.tag].extend((event.step, number, event.wall_time))
            if event.HasField("session_log") and event.session_log.status == SessionLog.START:
                _purge(cells, event.step)

    def curves(self) -> Curves:
        tables = {tag: np.array(each).reshape(-1, 3).T for tag, each in self._cells.items() if each}
        return {
            tag: Points(steps.astype(np.int64), values, times)
            for tag, (steps, values, times) in tables.items()
        }


def read_file(path: StoragePath, source: ResultFile) -> Curves:
    points = PointCollector()
    points.add(_events(path, source))
    return points.curves()


def _purge(cells: Mapping[str, "array[float]"], step: int) -> None:
    for numbers in cells.values():
        while numbers and numbers[-3] >= step:
            del numbers[-3:]


def _events(path: StoragePath, source: ResultFile) -> Iterator[Any]:
    with path.open() as file:
        try:
            yield from read_records(file)
        except (DamagedRecordError, DecodeError):
            damage = f"{path} has a torn or damaged record, and all from there on is left out."
            source.remarks[damage] = None
    source.advance(path.size())


def _number_in(tensor: Any) -> float | None:
    """Return the newer form of a scalar, which is a tensor of one number."""
    if tensor.tensor_shape.dim or tensor.dtype not in _DTYPES:
        return None
    dtype = np.dtype(_DTYPES[tensor.dtype])
    is_packed = len(tensor.tensor_content) == dtype.itemsize
    numbers = (
        np.frombuffer(tensor.tensor_content, dtype)
        if is_packed
        else tensor.float_val or tensor.double_val
    )
    return float(numbers[0]) if len(numbers) else None

"""Erases the points that a run wrote after the checkpoint from which it is restored.

The usual marker, `SessionLog.START`, does not work here. TensorBoard's Rust reader ignores it, and
the Python reader applies its one step to every tag, whereas our tags lie on two x-axes.

Both readers can drop a tag's points from a step on, when that step arrives again. The Rust reader
always does so, and the Python reader does in a file of version 1. So each tag's last surviving
point is written again, between two events that switch the file's version to 1 and back.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event

from .event_file import FILE_VERSION, read_events


@dataclass
class WrittenPoints:
    """Describes the points that a run's files hold on one x-axis, split at a given step."""

    kept: dict[str, tuple[Event, Any]]  # Each tag's last point up to that step.
    beyond: set[str]  # The tags that have points after that step.

    @property
    def last_step(self) -> int | None:
        return max((event.step for event, _ in self.kept.values()), default=None)


def read_written_points(
    folder: Path, on_axis: Callable[[str], bool], up_to: float
) -> WrittenPoints:
    """Read the points of the tags that `on_axis` accepts, and split them at step `up_to`."""
    kept: dict[str, tuple[Event, Any]] = {}
    last_steps: dict[str, int] = {}
    for event in read_events(folder):
        step = event.step
        for value in event.summary.value:
            tag = value.tag
            if value.WhichOneof("value") is None:  # An earlier rewind erased the whole tag.
                kept.pop(tag, None)
                last_steps.pop(tag, None)
                continue
            last_steps[tag] = step
            if step <= up_to:
                kept[tag] = event, value
    return WrittenPoints(
        kept={tag: point for tag, point in kept.items() if on_axis(tag)},
        beyond={tag for tag, step in last_steps.items() if step > up_to and on_axis(tag)},
    )


def rewind_events(points: WrittenPoints) -> list[Event]:
    """Return the events that make TensorBoard drop every point after the kept ones."""
    if not points.beyond:
        return []
    now = time.time()
    by_step: dict[int, Event] = {}
    for tag in sorted(points.beyond):
        if tag in points.kept:
            event, value = points.kept[tag]
            repeat = by_step.setdefault(
                event.step, Event(wall_time=event.wall_time, step=event.step)
            )
            repeat.summary.value.append(value)
        else:
            by_step.setdefault(0, Event(wall_time=now)).summary.value.add(tag=tag)
    # The Python reader drops points only at an event whose step is below that of the one before.
    ahead = Event(wall_time=now, step=max(by_step) + 1)
    ahead.summary.SetInParent()
    return [
        Event(wall_time=now, file_version="brain.Event:1"),
        ahead,
        *(by_step[step] for step in sorted(by_step, reverse=True)),
        Event(wall_time=now, file_version=FILE_VERSION),
    ]

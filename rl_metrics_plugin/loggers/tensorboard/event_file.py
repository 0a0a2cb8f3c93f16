"""Appends events to a run's folder, and reads them back.

tensorboardX's own writer costs two threads and a descriptor per run, loses queued events on a
kill, and hangs on a full disk. Here each append is open, write, close, in the caller's thread.
"""

import functools
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from crc32c import crc32c
from tensorboardX.proto.event_pb2 import Event

FILE_VERSION = "brain.Event:2"

_HEADER = struct.Struct("<QI")  # The length of a record's data, and a checksum of that length.
_CHECKSUM = struct.Struct("<I")
_LARGEST_RECORD = 2**31  # No protocol buffer is larger.

EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)")
BASELINE = "baseline"  # Ends the name of the random policy's file, which is of no trial.


class DamagedRecordError(ValueError):
    """Signals that a record is cut short, or does not match its checksum."""


class EventFile:
    """Appends events to one file in `folder`, and starts a new file if that one is damaged.

    `clock` dates the events that have no time. The file's name ends in `writer`, or by default in
    the host name.
    """

    def __init__(
        self, folder: Path, *, clock: Callable[[], float] = time.time, writer: str = ""
    ) -> None:
        self.clock = clock
        self._folder = folder
        self._writer = writer
        self._path: Path | None = None
        self._size = 0

    def append(self, events: Iterable[Event]) -> None:
        """Write `events` without buffering them, or raise `OSError`."""
        now = self.clock()
        data = b"".join(_record(event, now) for event in events)
        if not data:
            return
        if self._path is None or _size_of(self._path) != self._size:
            # Readers lose all that follows a torn record, so a damaged file is left behind.
            self._path = self._create()
            self._size = 0
        if self._size == 0:
            data = _record(Event(file_version=FILE_VERSION), now) + data
        with open(self._path, "ab", buffering=0) as file:
            written = 0
            while written < len(data):  # A disk that fills takes a part, and raises on the rest.
                written += file.write(data[written:])
        self._size += len(data)

    def _create(self) -> Path:
        """Create an event file whose name sorts after all others in the folder.

        Readers take files in the order of their names, whatever the clocks say.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        taken = [seconds for seconds, _ in event_files(self._folder)]
        seconds = max(int(self.clock()), max(taken, default=0) + 1)
        writer = self._writer or socket.gethostname()
        path = self._folder / f"events.out.tfevents.{seconds:010}.{writer}"
        path.touch(exist_ok=False)
        return path


def read_events(folder: Path) -> Iterator[Event]:
    """Yield the events of all files in `folder`, oldest first. A damaged record ends its file."""
    for _, path in event_files(folder):
        yield from read_file(path)


def read_file(path: Path) -> Iterator[Event]:
    with path.open("rb") as file, suppress(DamagedRecordError):
        yield from read_records(file)


def read_records(file: IO[bytes]) -> Iterator[Event]:
    """Yield the events of one file, and raise `DamagedRecordError` where they break off."""
    while header := file.read(_HEADER.size):
        data = file.read(_length_in(header))
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(data)):
            raise DamagedRecordError
        yield Event.FromString(data)


@functools.lru_cache(maxsize=1024)  # Most records have one of a few lengths.
def _length_in(header: bytes) -> int:
    if header[8:] != _CHECKSUM.pack(_checksum(header[:8])):
        raise DamagedRecordError
    return int(min(_HEADER.unpack(header)[0], _LARGEST_RECORD))


def event_files(folder: Path) -> list[tuple[int, Path]]:
    """Return (timestamp in the name, path) for each event file in `folder`, oldest first."""
    names = os.listdir(folder) if folder.is_dir() else []
    matches = (EVENT_FILE.match(name) for name in names)
    return sorted((int(match[1]), folder / match.string) for match in matches if match)


def _size_of(path: Path) -> int | None:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def _record(event: Event, now: float) -> bytes:
    """Encode `event` as a TFRecord, and date it `now` if it has no time."""
    event.wall_time = event.wall_time or now
    data: bytes = event.SerializeToString()
    header = _HEADER.pack(len(data), _checksum(struct.pack("<Q", len(data))))
    return header + data + _CHECKSUM.pack(_checksum(data))


def _checksum(data: bytes) -> int:
    """Return the masked CRC32C of the TFRecord format."""
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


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

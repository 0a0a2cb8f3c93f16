"""Appends events to a run's folder, and reads them back.

tensorboardX's own writer costs two threads and a descriptor per run, loses queued events on a
kill, and hangs on a full disk. Here each append is open, write, close, in the caller's thread.
"""

import os
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from crc32c import crc32c
from tensorboardX.proto.event_pb2 import Event

from .file_names import EVENT_FILE

FILE_VERSION = "brain.Event:2"

_HEADER = struct.Struct("<QI")  # The length of a record's data, and a checksum of that length.
_CHECKSUM = struct.Struct("<I")
_LARGEST_RECORD = 2**31  # No protocol buffer is larger.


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
        self._folder, self._writer = folder, writer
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
            self._path, self._size = self._create(), 0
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
        if header[8:] != _CHECKSUM.pack(_checksum(header[:8])):
            raise DamagedRecordError
        data = file.read(min(_HEADER.unpack(header)[0], _LARGEST_RECORD))
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(data)):
            raise DamagedRecordError
        yield Event.FromString(data)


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

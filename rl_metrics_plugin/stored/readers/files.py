"""The two ways to read a log: whole, or as it grows."""

import io
import itertools
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.tensorboard.event_file import DamagedRecordError, read_records
from rl_metrics_plugin.stored.readers import event_files, scans, spreadsheet
from rl_metrics_plugin.stored.readers.columns import NOTHING, Columns, Series
from rl_metrics_plugin.stored.readers.event_files import Curves, PointCollector
from rl_metrics_plugin.stored.readers.scans import Result, Scan
from rl_metrics_plugin.stored.readers.text_files import ResultFile

_COMPARED_BYTES = 256
_JSON_PIECE_BYTES = 2**16  # To get one result again, its whole piece is gone through.


class WholeFiles:
    """Reads each file from its start."""

    def scan(self, source: ResultFile, spread: Container[str] = ()) -> Scan:
        return scans.scan(source, spread)

    def curves(self, path: StoragePath, source: ResultFile) -> Curves:
        return event_files.read_file(path, source)


class GrowingFiles(WholeFiles):
    """Keeps what it has read of each file, and reads only what has been appended since.

    A line or a record that is still being written is left for the next time. A file that has been
    written anew, as a CSV file is when it gains a column, is read from its start.
    """

    def __init__(self) -> None:
        self._tables: dict[StoragePath, _Table] = {}
        self._event_files: dict[StoragePath, tuple[_Bookmark, PointCollector]] = {}

    def scan(self, source: ResultFile, spread: Container[str] = ()) -> Scan:
        table = self._tables.get(source.path)
        if table is None or not table.bookmark.holds():
            table = self._tables[source.path] = _Table(_Bookmark(source.path))
        new = table.bookmark.read_on()
        if source.is_json and not table.pieces and new.lstrip().startswith(b"["):
            return super().scan(source, spread)  # One array, which cannot be appended to.
        for lines in _pieces_of(new, is_json=source.is_json):
            table.add(source, lines, spread)
        return Scan(source, np.arange(table.ends[-1]) + 1, dict(table.columns), table.results)

    def curves(self, path: StoragePath, source: ResultFile) -> Curves:
        if path not in self._event_files or not self._event_files[path][0].holds():
            self._event_files[path] = _Bookmark(path), PointCollector()
        bookmark, points = self._event_files[path]
        points.add(_whole_records(bookmark))
        return points.curves()


@dataclass
class _Bookmark:
    """How far a file has been read, with the bytes by which it is known to be the same file."""

    path: StoragePath
    position: int = 0
    first_bytes: bytes = b""
    last_bytes: bytes = b""

    def holds(self) -> bool:
        if self.path.size() < self.position:
            return False
        with self.path.open() as file:
            first_bytes = file.read(len(self.first_bytes))
            file.seek(self.position - len(self.last_bytes))
            last_bytes = file.read(len(self.last_bytes))
        return (first_bytes, last_bytes) == (self.first_bytes, self.last_bytes)

    def read_on(self) -> bytes:
        with self.path.open() as file:
            file.seek(self.position)
            return file.read()

    def move_past(self, data: bytes) -> None:
        self.position += len(data)
        self.first_bytes = (self.first_bytes + data[:_COMPARED_BYTES])[:_COMPARED_BYTES]
        self.last_bytes = (self.last_bytes + data[-_COMPARED_BYTES:])[-_COMPARED_BYTES:]


def _whole_records(bookmark: _Bookmark) -> Iterator[Any]:
    new = bookmark.read_on()
    stream = io.BytesIO(new)
    whole = 0
    with suppress(DamagedRecordError, DecodeError):
        for event in read_records(stream):
            whole = stream.tell()
            yield event
    bookmark.move_past(new[:whole])


def _pieces_of(new: bytes, *, is_json: bool) -> Iterator[bytes]:
    """Yield runs of whole lines. In a CSV file, a line break within quotes ends no line."""
    end = new.rfind(b"\n") + 1
    while not is_json and new.count(b'"', 0, end) % 2:
        end = new.rfind(b"\n", 0, end - 1) + 1
    start = 0
    while start < end:
        stop = new.find(b"\n", start + _JSON_PIECE_BYTES, end) + 1 if is_json else end
        yield new[start : stop or end]
        start = stop or end


@dataclass(frozen=True)
class _InMemory(StoragePath):
    """A part of a file, which the readers take for a whole one."""

    data: bytes = b""

    def size(self) -> int:
        return len(self.data)

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.data)


@dataclass
class _Table:
    """The rows of a text file so far, each piece of which has been scanned by itself."""

    bookmark: _Bookmark
    header: bytes = b""
    pieces: list[Scan] = field(default_factory=list)
    ends: list[int] = field(default_factory=lambda: [0])  # 0, and each piece's end as a row.
    _parts: dict[str, list[Series]] = field(default_factory=dict)

    def add(self, source: ResultFile, lines: bytes, spread: Container[str]) -> None:
        part = replace(source, path=_InMemory(source.path.path, data=self.header + lines))
        piece = scans.scan(part, spread)
        if not (source.is_json or self.header):
            header_lines = lines.splitlines(keepends=True)[: spreadsheet.header_line(part)]
            self.header = b"".join(header_lines)
        for name, (rows, values) in piece.columns.items():
            self._parts.setdefault(name, []).append(Series(rows + self.ends[-1], values))
        self.pieces.append(piece)
        self.ends.append(self.ends[-1] + len(piece.lines))
        self.bookmark.move_past(lines)

    @property
    def columns(self) -> Columns:
        for parts in self._parts.values():
            parts[:] = [Series(*map(np.concatenate, zip(NOTHING, *parts, strict=True)))]
        return {name: whole for name, (whole,) in self._parts.items()}

    def results(self, rows: Array) -> Iterator[Result]:
        numbers = np.searchsorted(self.ends, rows, side="right") - 1
        return itertools.chain.from_iterable(
            self.pieces[number].results(rows[numbers == number] - self.ends[number])
            for number in np.unique(numbers).tolist()
        )

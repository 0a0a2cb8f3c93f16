"""Writes Tune's `progress.csv`, with a header that grows when new keys appear."""

import csv
import functools
import io
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from rl_metrics_plugin.common.display import escape_formula, unescape_formula
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import MAX_KEYS, NUMBERS, flatten, is_mapping, mapping_at
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import DISCARDED, StoragePath
from rl_metrics_plugin.loggers.base import LoggedRun, Logger
from rl_metrics_plugin.metrics.record import Record

PROGRESS_CSV = "progress.csv"


class ProgressOutput(Logger):
    """Writes each run's `progress.csv`. `CSVLogger` is this logger."""

    output = PROGRESS_CSV
    files = (PROGRESS_CSV,)

    @functools.cached_property
    def _writers(self) -> dict[Path, "ProgressWriter"]:
        return {}

    def on_start(self, run: LoggedRun) -> None:
        writer = ProgressWriter(run.folder, run.faults)
        self._writers[run.folder] = writer
        with run.faults.guard("The steps that a restore has taken back may show twice"):
            if "training_iteration" in run.restored:
                writer.go_back_to("training_iteration", run.restored["training_iteration"])
            elif "step" in mapping_at(run.restored, "rl"):
                writer.go_back_to("rl/step", run.restored["rl"]["step"])

    def on_result(self, run: LoggedRun, record: Record) -> None:
        self._writers[run.folder].write(record.result)

    def on_end(self, run: LoggedRun, failed: bool) -> None:
        del self._writers[run.folder]


class ProgressWriter:
    """Appends results to `progress.csv`, and survives being killed at any point.

    A kill during a rewrite leaves either the old file or the new one. A half-written row is dropped
    before the next row is appended.
    """

    def __init__(self, folder: Path, faults: Faults) -> None:
        self._path = folder / PROGRESS_CSV
        self._faults = faults
        self._columns: list[str] = []
        self._size = -1  # The file's size after our last write. If it differs, reread the file.

    def write(self, result: Mapping[str, Any]) -> None:
        """Append a result as one row, without its config, as Tune does."""
        row = flatten({key: value for key, value in result.items() if key != "config"})
        cells = {key: value for key, value in row.items() if not is_mapping(value) or value}
        texts = {key: masked(value, key) for key, value in cells.items() if isinstance(value, str)}
        self.append(cells | texts)

    def append(self, row: Mapping[str, Any]) -> None:
        """Write `row` without buffering it, adding any new columns, or raise `OSError`."""
        if self._size != (self._path.stat().st_size if self._path.exists() else 0):
            self._open()
        known = set(self._columns)
        new = [key for key in row if key not in known]
        if len(new) > (room := max(0, MAX_KEYS - len(self._columns))):
            self._faults.report(
                f"{PROGRESS_CSV} is full at {MAX_KEYS:,} columns. Newer keys are left out."
            )
        if new := new[:room]:
            self._widen(new)
        data = _record(row.get(column) for column in self._columns)
        with self._path.open("ab") as file:
            file.write(data)
        self._size += len(data)

    def go_back_to(self, column: str, last_kept: float) -> None:
        """Move the rows at the end whose `column` is above `last_kept` to a file of their own."""
        if not self._path.exists():
            return
        self._open()
        if column not in self._columns:
            return
        with self._path.open("rb") as file:
            header, *rows = _records(file)
        position = self._columns.index(column)
        discarded = list[bytes]()
        while rows and _number_at(rows[-1], position) > last_kept:
            discarded.append(rows.pop())
        if discarded:
            self._size = discard_end(self._path, b"".join(reversed(discarded)), header)

    def _open(self) -> None:
        """Read the header, and cut off whatever follows the last complete row."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(0)
            records = _records(file)
            header = next(records, b"")
            size = len(header) + sum(map(len, records))
            file.seek(size)
            if b"\r\n" in (rest := file.read()):  # Tune's logger may have appended to a torn row.
                with self._path.with_suffix(".torn").open("ab") as aside:
                    aside.write(rest)
                self._faults.report(
                    f"{PROGRESS_CSV} has an open quote. All after it is in {aside.name}."
                )
            file.truncate(size)
        self._columns = list(map(unescape_formula, _cells(header)))
        self._size = size

    def _widen(self, new: list[str]) -> None:
        """Rewrite the file atomically with the `new` columns, which are empty in earlier rows."""
        columns = [*self._columns, *new]
        with StoragePath.of(self._path).writing() as file, self._path.open("rb") as old:
            records = _records(old)
            next(records, None)
            file.write(_record(columns))
            file.writelines(row.rstrip(b"\r\n") + b"," * len(new) + b"\r\n" for row in records)
        self._columns = columns
        self._size = self._path.stat().st_size


def discard_end(path: Path, end: bytes, header: bytes = b"") -> int:
    """Move `end` from the end of a run's file to the discarded files, and return the new size."""
    # Tune may copy this folder over a stored one, so the name must differ from all in there.
    aside = StoragePath.of(path.parent) / DISCARDED / f"{path.stem}-{time.time_ns()}{path.suffix}"
    aside.write_bytes(header + end)
    size = path.stat().st_size - len(end)
    os.truncate(path, size)
    return size


def _number_at(row: bytes, position: int) -> float:
    try:
        return float(_cells(row)[position])
    except (IndexError, ValueError):
        return math.nan


def _cells(row: bytes) -> list[str]:
    return next(csv.reader(io.StringIO(row.decode(errors="replace"), newline="")), [])


def _record(cells: Iterable[Any]) -> bytes:
    """Encode `cells` as one CSV row."""
    text = io.StringIO()
    csv.writer(text).writerow(
        cell if cell is None or isinstance(cell, NUMBERS) else escape_formula(str(cell))
        for cell in cells
    )
    return text.getvalue().encode(errors="backslashreplace")


def _records(file: BinaryIO) -> Iterator[bytes]:
    """Yield the complete rows of `file`. A line break between quotes is part of a cell."""
    lines = []
    quotes = 0
    for line in file:
        lines.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0 and line.endswith(b"\n"):
            yield b"".join(lines)
            lines.clear()

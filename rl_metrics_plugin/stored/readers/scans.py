"""Goes through a text file once, and keeps its numbers and a way to read single results again."""

import functools
from array import array
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rl_metrics_plugin.common.nested import Array, unflatten
from rl_metrics_plugin.stored.columns import ColumnBuilder, Columns, Series
from rl_metrics_plugin.stored.readers import spreadsheet
from rl_metrics_plugin.stored.readers.text_files import (
    TEXT_KEYS,
    ResultFile,
    Rows,
    read_json_lines,
    revived,
)

Result = dict[str, Any]

_CHUNK = 2**18  # Characters. Only that much is held as results at once.
_LARGE_CSV = 2**15  # Bytes.
_BLOCK = 2**22  # Arrow refuses a longer row.


class Scan(NamedTuple):
    """One file's results, which are numbered from 0 as rows."""

    source: ResultFile
    lines: Array  # Of each row, for messages.
    columns: Columns
    results: Callable[[Array], Iterator[Result]]  # Takes rows in rising order.


def scan(source: ResultFile, spread: Container[str] = ()) -> Scan:
    """Each number of a list counts in the columns that `spread` names."""
    if source.is_json:
        return _scan_rows(source, functools.partial(read_json_lines, source), revived, spread)
    if source.path.size() >= _LARGE_CSV and (plain := _scan_plain_csv(source, spread)):
        return plain
    return _scan_rows(source, lambda _: spreadsheet.read_spreadsheet(source), unflatten, spread)


def scan_results(source: ResultFile, results: Sequence[Result]) -> Scan:
    """Scan results that are in memory."""
    return _scan_rows(source, lambda _: enumerate(results, 1), dict, ())


def _scan_rows(
    source: ResultFile,
    read: Callable[[Container[int] | None], Rows],
    finish: Callable[[Result], Result],
    spread: Container[str],
) -> Scan:
    builder = ColumnBuilder(spread)
    lines = array("q")
    chunk = []
    chunk_start = 0
    for line, result in read(None):
        lines.append(line)
        chunk.append(result)
        if source.characters > chunk_start + _CHUNK:
            builder.add(chunk)
            chunk = []
            chunk_start = source.characters
    builder.add(chunk)

    def results(rows: Array) -> Iterator[Result]:
        wanted = {lines[row] for row in rows.tolist()}
        left = len(wanted)
        for line, result in read(wanted) if wanted else ():
            if line in wanted:
                yield finish(result)
                left -= 1
                if not left:  # The file may have grown since, by half a line.
                    return

    return Scan(source, np.array(lines), builder.columns(), results)


def _scan_plain_csv(source: ResultFile, spread: Container[str]) -> Scan | None:
    """Read a file that is just as a program has written it. Return None for any other."""
    table = _plain_table(source)
    if table is None:
        return None
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_string(column.type):
            rows = np.flatnonzero(column.is_valid())
            if len(rows):
                columns[name] = Series(rows, column.drop_null().to_numpy().astype(float))
        elif name not in TEXT_KEYS:
            cells = column.to_pylist()
            if name in spread or not _are_lists_or_words(cells, name, source):
                return None
            builder = ColumnBuilder()
            builder.add([{name: cell} for cell in cells])
            columns |= builder.columns()
    source.advance(source.path.size())

    def results(rows: Array) -> Iterator[Result]:
        for start in range(0, len(rows), 100):
            for cells in table.take(rows[start : start + 100]).to_pylist():
                yield unflatten(
                    {
                        name: spreadsheet.value_of(source, 0, name, cell, ".")
                        if isinstance(cell, str)
                        else cell
                        for name, cell in cells.items()
                        if cell is not None
                    }
                )

    return Scan(source, np.arange(table.num_rows) + 2, columns, results)


def _plain_table(source: ResultFile) -> pa.Table | None:
    from pyarrow import csv as arrow_csv

    header = next(source.lines())
    names = header.rstrip("\r\n").split(",")
    if '"' in header or not spreadsheet.is_plain_header(names, source):
        return None
    conversion = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(TEXT_KEYS, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
    )
    with source.path.open() as file:
        file.seek(source.path.size() - 1)
        if file.read(1) not in b"\r\n":
            return None
        file.seek(0)
        try:
            table = arrow_csv.read_csv(
                file,
                arrow_csv.ReadOptions(block_size=_BLOCK),
                arrow_csv.ParseOptions(newlines_in_values=True),
                conversion,
            )
        except pa.ArrowInvalid:
            return None
    kinds = (pa.float64(), pa.int64(), pa.bool_(), pa.null(), pa.string())
    places = {"training_iteration", "timesteps_total", "rl/step", *source.step_tags}
    has_places = any(name in places and not table[name].null_count for name in names)
    return table if has_places and all(kind in kinds for kind in table.schema.types) else None


def _are_lists_or_words(cells: list[str | None], name: str, source: ResultFile) -> bool:
    """Whether a column of text has no number that a spreadsheet has written in its own way."""
    starts = {cell[0] for cell in cells if cell}
    if starts <= {"["}:
        return True
    return all(map(str.isalpha, starts)) and not spreadsheet.must_be_number(name, source)

"""Goes through a text file once, and keeps its numbers and a way to read single results again."""

import functools
from array import array
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array, unflatten
from rl_metrics_plugin.stored.readers import spreadsheet
from rl_metrics_plugin.stored.readers.columns import ColumnBuilder, Columns
from rl_metrics_plugin.stored.readers.text_files import (
    ResultFile,
    Rows,
    read_json_lines,
    revived,
)

Result = dict[str, Any]

_CHUNK = 2**18  # Characters. Only that much is held as results at once.
_LARGE_CSV = 2**15  # Bytes.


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
    if source.path.size() >= _LARGE_CSV:
        from rl_metrics_plugin.stored.readers.plain_csv import PlainCsv  # Arrow is slow to import.

        if plain := PlainCsv.read(source, spread):
            return Scan(source, np.arange(plain.table.num_rows) + 2, plain.columns, plain.results)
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

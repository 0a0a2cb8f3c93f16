"""Reads a large CSV file with Arrow, if it is just as a program has written it."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from rl_metrics_plugin.common.nested import Array, unflatten
from rl_metrics_plugin.stored.readers import spreadsheet
from rl_metrics_plugin.stored.readers.columns import ColumnBuilder, Columns, Series
from rl_metrics_plugin.stored.readers.text_files import TEXT_KEYS, ResultFile

_BLOCK = 2**22  # Arrow refuses a longer row.
_CHUNK = 100  # Rows.


class PlainCsv(NamedTuple):
    source: ResultFile
    table: pa.Table
    columns: Columns

    @classmethod
    def read(cls, source: ResultFile, spread: Container[str]) -> "PlainCsv | None":
        """Return None for a file that is torn, or that a spreadsheet may have saved again."""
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
        return cls(source, table, columns)

    def results(self, rows: Array) -> Iterator[dict[str, Any]]:
        for start in range(0, len(rows), _CHUNK):
            for cells in self.table.take(rows[start : start + _CHUNK]).to_pylist():
                given = ((name, cell) for name, cell in cells.items() if cell is not None)
                yield unflatten({name: self._value_of(name, cell) for name, cell in given})

    def _value_of(self, name: str, cell: Any) -> Any:
        is_text = isinstance(cell, str)
        return spreadsheet.value_of(self.source, 0, name, cell, ".") if is_text else cell


def _plain_table(source: ResultFile) -> pa.Table | None:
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

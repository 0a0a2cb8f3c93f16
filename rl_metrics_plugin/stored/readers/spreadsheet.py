"""Reads `progress.csv`, as Tune wrote it or as a spreadsheet saved it again."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rl_metrics_plugin.common.display import unescape_formula
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY, STATS
from rl_metrics_plugin.metrics.sources.libraries import LIBRARIES, library_of
from rl_metrics_plugin.metrics.sources.rllib_layouts import (
    EPISODE_BLOCKS,
    EPISODES,
    EVALUATIONS,
    LEARNER_SOURCES,
    NEW_STACK_LEARNERS,
    POLICY_EPISODES,
    STEPS,
)
from rl_metrics_plugin.stored.readers.text_files import (
    ACCOUNTING,
    MAX_LINE,
    TEXT_KEYS,
    ResultFile,
    Rows,
    from_printed_dict,
    from_text,
)

_KNOWN_COLUMNS = {"training_iteration", "rl/step", *("/".join(path) for path in STEPS)}
_METRIC_KEYS = LEARNER_SOURCES.union(["time_this_iter_s"], *(row.sources for row in EPISODES))
# Early releases print each of these dicts into one cell.
_DICT_COLUMNS = {"info", "custom_metrics", *EVALUATIONS, *EPISODE_BLOCKS}
_DICT_COLUMNS |= {key for row in POLICY_EPISODES for key in row.sources}
_SPELLINGS = {  # How the trainers spell the parts of a column's name.
    word.lower(): word
    for key in (*_KNOWN_COLUMNS, *_METRIC_KEYS, *_DICT_COLUMNS, *NEW_STACK_LEARNERS)
    for word in key.split("/")
} | {word: word for word in ("learner", STATS, DEFAULT_POLICY, "timestamp", "episodes_total")}
_MAIN_COLUMNS = _KNOWN_COLUMNS.union(*(row.sources for row in EPISODES))
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # Lines to search, since a title may stand above the header.
_FIRST_ROWS = 100  # These rows decide the decimal mark, and which columns hold numbers.

_PLAIN = str.maketrans({"\N{MINUS SIGN}": "-"})
_SPACES = "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
# By decimal mark: a number, perhaps with its thousands set apart.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?([0-9]+|[1-9][0-9]{{0,2}}(([{other}]|{_SPACES})[0-9]{{3}})+)"
        rf"([{mark}][0-9]+)?([eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}

Cells = dict[str, str]  # One row's text by column, without the empty cells.


def read_spreadsheet(source: ResultFile) -> Rows:
    """Yield (line number, cells) for each usable row, and add a remark for what is left out."""
    with _allow_long_cells(source):
        header = _find_header(source)
        if header is None:
            return
        rows = _rows(source, *header)
        first = list(itertools.islice(rows, _FIRST_ROWS))
        mark = _decimal_mark([cells for _, cells in first], header[1])
        numeric = {
            column
            for _, flat in _values(source, first, mark)
            for column, value in flat.items()
            if type(value) in (int, float) or must_be_number(column, source)
        }
        places = _KNOWN_COLUMNS | source.step_tags
        for line, flat in _values(source, itertools.chain(first, rows), mark):
            labels = [(c, flat[c]) for c in flat if c in places and isinstance(flat[c], str)]
            if labels:  # Such as "Total". A row is never judged by its numbers.
                column, label = labels[0]
                source.remark(line, f"its {column} is {label[:40]!r}, so the row is left out")
                continue
            for column in [c for c in flat if c in numeric and isinstance(flat[c], str)]:
                text = flat.pop(column)[:40]
                source.remark(line, f"{text!r} in {column} is no number, and is left out")
            if places.isdisjoint(flat):
                source.remark(line, "it has no iteration and no step, and is left out")
            else:
                yield line, flat


def header_line(source: ResultFile) -> int:
    """Return the number of the header's line, or 0 for an empty file."""
    header = _find_header(source)
    return header[0] if header else 0


def is_plain_header(names: list[str], source: ResultFile) -> bool:
    """Whether this is a header, with all names as they were logged."""
    are_distinct = all(names) and len(set(names)) == len(names)
    is_as_logged = _is_header(names, source) and _column_names(names, source) == names
    return are_distinct and is_as_logged and all(name == name.strip() for name in names)


def must_be_number(column: str, source: ResultFile) -> bool:
    return (
        column in _KNOWN_COLUMNS
        or column.rpartition("/")[2] in _METRIC_KEYS
        or any(row.tag == column for row in source.tags)
    )


def _values(source: ResultFile, rows: Iterable[tuple[int, Cells]], mark: str | None) -> Rows:
    """Yield each row with its cells parsed, using `mark` as the decimal mark."""
    for line, cells in rows:
        yield line, {c: value_of(source, line, c, text, mark) for c, text in cells.items()}


@contextmanager
def _allow_long_cells(source: ResultFile) -> Iterator[None]:
    """Raise the `csv` module's limit on a cell, which may hold a long list of episodes."""
    before = csv.field_size_limit(MAX_LINE)
    try:
        yield
    except csv.Error as error:
        raise source.error(source.line, f"a quote may have been left open ({error})") from None
    finally:
        csv.field_size_limit(before)


def _find_header(source: ResultFile) -> tuple[int, str] | None:
    """Return the header's line number and the delimiter, or None for an empty file."""
    lines = list(itertools.islice(source.lines(), _HEADER_WITHIN))
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if _is_header([cell.strip() for cell in cells], source):
            return number, delimiter
    if "".join(lines).strip():
        raise source.error(
            1,
            "no header has the column training_iteration or timesteps_total. If another column"
            " counts the steps, name it with --map COLUMN=step",
        )
    return None


def _is_header(cells: list[str], source: ResultFile) -> bool:
    """Tell a header from a row of results, whose text may also name a column."""
    names = [cell.lower() for cell in cells]
    places = _KNOWN_COLUMNS.union(map(str.lower, source.step_tags))
    return not places.isdisjoint(names) and sum(map(str.isdigit, names)) < 2


def _column_names(header: list[str], source: ResultFile) -> list[str]:
    """Return the columns' names as they were logged, if their letter case has been changed."""
    # Then no name is in the user's own case.
    is_recased = (_KNOWN_COLUMNS | source.step_tags).isdisjoint(header)
    all_tags = {row.tag.lower(): row.tag for library in LIBRARIES for row in library.tags}
    library = library_of({all_tags.get(name.lower(), name) for name in header})
    tags = {row.tag.lower(): row.tag for row in (*library.tags, *reversed(source.tags))}

    def spelled(name: str) -> str:
        tag = tags.get(name.lower())
        if tag and tag not in header:
            return tag
        parts = name.lower().split("/")
        if not is_recased and parts[-1] not in _MAIN_COLUMNS:
            return name
        known = "/".join(parts if parts[0] == "rl" else (_SPELLINGS.get(p, p) for p in parts))
        return name if known in header else known

    return [spelled(unescape_formula(name)) for name in header]


def _rows(source: ResultFile, header_line: int, delimiter: str) -> Iterator[tuple[int, Cells]]:
    """Yield (line number, cells) for each row that fits the latest header."""
    columns: list[str] = []
    width = 0  # Excludes the unnamed columns at the end, which a spreadsheet may add.
    lines = itertools.islice(source.lines(), header_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        line = source.line
        cells = [cell.strip() for cell in row]
        if _is_header(cells, source):  # Some releases repeat the header after a restore.
            columns = _column_names(cells, source)
            width = max(n for n, name in enumerate(cells, 1) if name)
            name, uses = Counter(filter(None, columns)).most_common(1)[0]
            if uses > 1:
                raise source.error(line, f"two columns are named {name}")
        elif not any(cells):
            continue
        elif len(cells) < width or any(cells[len(columns) :]):
            cause = "it is torn, or a restored trial has changed its columns"
            source.remark(line, f"{len(cells)} cells for {len(columns)} columns: {cause}. Left out")
        else:
            if not source.has_line_break and cells[-1]:
                source.remark(line, f"it has no line break, so {columns[-1]} may be cut short")
            yield (
                line,
                {name: text for name, text in zip(columns, cells, strict=False) if name and text},
            )


def _readings(text: str) -> dict[str, str]:
    """Map each decimal mark with which `text` is a number to that number in Python's spelling."""
    text = ACCOUNTING.sub(r"-\1", text.translate(_PLAIN))
    return {
        mark: re.sub(rf"[^-+0-9eE{mark}]", "", text).replace(",", ".")
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text)
    }


def _decimal_mark(rows: list[Cells], delimiter: str) -> str | None:
    """Return the decimal mark on which all unambiguous numbers agree, or None."""
    texts = (text for cells in rows for column, text in cells.items() if column not in TEXT_KEYS)
    marks = {mark for found in map(_readings, texts) if len(found) == 1 for mark in found}
    if not marks and not any(
        "," in text and text[0] != "{" for row in rows for text in row.values()
    ):
        return "." if delimiter == "," else None
    return marks.pop() if len(marks) == 1 else None


def value_of(source: ResultFile, line: int, column: str, text: str, mark: str | None) -> Any:
    """Parse one cell. Raise if its number is ambiguous and the file has no single decimal mark."""
    if column in TEXT_KEYS or (text != unescape_formula(text) and not _readings(text[1:])):
        return unescape_formula(text)
    if column in _DICT_COLUMNS and text.startswith("{"):
        found = from_printed_dict(text)
        if found is None:
            source.remark(line, f"the dict in {column} cannot be read, and is left out")
        return found or {}
    text = unescape_formula(text)
    if mark == "." and not isinstance(value := from_text(text), str):
        return value
    readings = _readings(text)
    if len(set(readings.values())) < 2:
        return from_text(next(iter(readings.values()), text))
    if mark is None:
        raise source.error(
            line,
            f"{text} in {column} may mean {' or '.join(readings.values())}, since the file has no"
            " one decimal mark. Use Tune's own file, or save it without thousands separators",
        )
    return from_text(readings[mark])

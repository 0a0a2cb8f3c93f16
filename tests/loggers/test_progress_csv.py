import csv
import signal
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin.common.display import unescape_formula
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers import csv as progress_csv
from rl_metrics_plugin.loggers.csv import ProgressWriter
from rl_metrics_plugin.stored.readers.spreadsheet import read_spreadsheet
from rl_metrics_plugin.stored.readers.text_files import ResultFile


def rows_in(folder):
    with (folder / "progress.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, restval="MISSING"))


TEXT = st.text('ab,"\r\n é', min_size=1, max_size=4)


@given(
    st.lists(
        st.tuples(st.dictionaries(TEXT, TEXT, max_size=3), st.booleans()), min_size=1, max_size=6
    )
)
def test_any_rows_come_back_whatever_the_late_keys_and_restarts(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("table")
    file, rows = ProgressWriter(folder, Faults()), [{"n": "1", **row} for row, _ in steps]
    for row, (_, restarts) in zip(rows, steps, strict=True):
        file = ProgressWriter(folder, Faults()) if restarts else file
        file.append(row)
    empty = {key: "" for row in rows for key in row}
    found = [dict(map(unescape_formula, cell) for cell in row.items()) for row in rows_in(folder)]
    assert found == [{**empty, **row} for row in rows]


@pytest.mark.parametrize("torn", [b"2,", b'2,"open\r\n', b"2,x\r"])
def test_a_torn_row_is_dropped_before_the_next(tmp_path, torn):
    (tmp_path / "progress.csv").write_bytes(b"n,a\r\n1,x\r\n" + torn)
    ProgressWriter(tmp_path, Faults()).append({"a": "y", "n": 3})
    assert rows_in(tmp_path) == [{"n": "1", "a": "x"}, {"n": "3", "a": "y"}]


def test_rows_after_a_quote_that_was_left_open_are_set_aside(tmp_path, warned):
    (tmp_path / "progress.csv").write_bytes(b'n,a\r\n1,x\r\n2,"[3,y\r\n4,z\r\n')
    ProgressWriter(tmp_path, Faults()).append({"n": 5})
    assert [row["n"] for row in rows_in(tmp_path)] == ["1", "5"]
    assert (tmp_path / "progress.torn").read_bytes() == b'2,"[3,y\r\n4,z\r\n'
    assert ["progress.torn" in message for message in warned()] == [True]


def test_a_header_with_blank_names_keeps_each_value_in_its_column(tmp_path):
    (tmp_path / "progress.csv").write_bytes(b",a,,b\r\n")
    ProgressWriter(tmp_path, Faults()).append({"b": 2, "a": 1})
    assert (tmp_path / "progress.csv").read_bytes() == b",a,,b\r\n,1,,2\r\n"


KILLED_WHILE_WIDENING = """
import os, signal, sys
from pathlib import Path
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.loggers import csv as progress_csv

file = progress_csv.ProgressWriter(Path(sys.argv[1]), Faults())
for n in range(2000):
    file.append({"n": n, "text": "x" * 100})
records = progress_csv._records

def records_until_killed(old):
    for number, record in enumerate(records(old)):
        if number == 1000:
            os.kill(os.getpid(), signal.SIGKILL)
        yield record

progress_csv._records = records_until_killed
file.append({"n": 2000, "late": 1})
"""


def test_a_kill_while_the_header_grows_loses_no_row(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WIDENING, tmp_path])
    assert killed.returncode == -signal.SIGKILL
    assert pd.read_csv(tmp_path / "progress.csv")["n"].tolist() == list(range(2000))
    ProgressWriter(tmp_path, Faults()).append({"n": 2000, "late": 1})
    table = pd.read_csv(tmp_path / "progress.csv")
    assert (len(table), table["late"].sum()) == (2001, 1)
    assert [each.name for each in tmp_path.iterdir()] == ["progress.csv"]


def test_columns_past_the_limit_are_left_out_with_one_warning(tmp_path, monkeypatch, warned):
    monkeypatch.setattr(progress_csv, "MAX_KEYS", 2)
    file = ProgressWriter(tmp_path, Faults())
    for _ in range(2):
        file.append({"a": 1, "b": 2, "c": 3})
    assert rows_in(tmp_path) == [{"a": "1", "b": "2"}] * 2
    assert ["full at 2 columns" in message for message in warned()] == [True]


@given(st.text("=+-@' \tA1", min_size=1, max_size=5))
def test_no_name_or_value_starts_a_formula_and_each_is_read_back(tmp_path_factory, text):
    folder, text = tmp_path_factory.mktemp("formula"), f"{text}(x)"
    for _ in range(2):  # The second writer reads the header again.
        ProgressWriter(folder, Faults()).append({"training_iteration": -1.5, text: text})
    rows = rows_in(folder)
    assert [row.pop("training_iteration") for row in rows] == ["-1.5", "-1.5"]
    ((name, value),) = rows[1].items()
    assert name == value
    assert not value.lstrip(" ").startswith(("=", "+", "-", "@", "\t"))
    assert unescape_formula(value) == text


def test_our_reader_undoes_the_escape(tmp_path):
    row = {"training_iteration": 1, "=name": "@SUM(A1)", "-": -2, "note": "'=kept"}
    ProgressWriter(tmp_path, Faults()).append(row)
    assert list(read_spreadsheet(ResultFile(StoragePath.of(tmp_path / "progress.csv")))) == [
        (2, row)
    ]

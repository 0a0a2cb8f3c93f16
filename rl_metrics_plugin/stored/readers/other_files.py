"""Reads `monitor.csv` and `evaluations.npz` of Stable-Baselines3, and TRL's `trainer_state.json`.

Each gives curves as an event file would, with NaN for a time that it does not tell.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rl_metrics_plugin.common.nested import Array, mapping_at
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.metrics.sources.named import EPISODE_RETURN, SECONDS, STEP, Tag
from rl_metrics_plugin.stored.readers.columns import NOTHING, ColumnBuilder, counts
from rl_metrics_plugin.stored.readers.event_files import Curves, Points
from rl_metrics_plugin.stored.readers.files import WholeFiles
from rl_metrics_plugin.stored.readers.text_files import ResultFile, StoredError

_LARGEST_FILE = 2**28  # Bytes, once it is unpacked.
_MONITORS_COLUMNS = (Tag("l", STEP), Tag("r", EPISODE_RETURN), Tag("t", SECONDS))
# A spreadsheet splits the first line at its commas, and doubles its quotes.
_START = re.compile(r't_start"+: *([0-9]+(?:\.[0-9]+)?)')
_ENV = re.compile(r'env_id"+: *"+([^"]+)')


class _Episodes(NamedTuple):
    path: StoragePath
    start: float
    columns: dict[str, Array]  # With `t` as a wall time.


def monitored_env(path: StoragePath) -> str | None:
    found = _ENV.search(next(ResultFile(path).lines(), ""))
    return found[1] if found and found[1] != "None" else None


def read_monitors(
    paths: Sequence[StoragePath],
    remarks: dict[str, None],
    advance: Callable[[int], None],
    reader: WholeFiles,
) -> Curves:
    """Merge the episodes of all environments by their ends, and add up their lengths."""
    sources = (ResultFile(path, advance, _MONITORS_COLUMNS, remarks) for path in paths)
    files = [_episodes_in(source, reader) for source in sources]
    files = [file for file in files if len(file.columns["l"])]
    newest = max((file.start for file in files), default=0)
    for file in (each for each in files if each.columns["t"].max() < newest):
        remarks[f"{file.path} is of an earlier run, and is left out."] = None
    if len(envs := sorted({monitored_env(file.path) or "" for file in files} - {""})) > 1:
        remarks[f"{paths[0].parent}: its returns are over {' and '.join(envs)} together."] = None
    tables = [file.columns for file in files if not file.columns["t"].max() < newest]
    if not tables:
        return {}
    names = set(tables[0]).intersection(*tables)
    merged = {name: np.concatenate([table[name] for table in tables]) for name in sorted(names)}
    order = np.argsort(merged["t"], kind="stable")
    steps = merged["l"][order].cumsum().astype(np.int64)
    times = merged.pop("t")[order]
    has_return = merged.pop("has_return")[order]
    return {
        f"monitor/{name}": Points(steps, values[order], times).where(has_return)
        for name, values in merged.items()
    }


def _episodes_in(source: ResultFile, reader: WholeFiles) -> _Episodes:
    first_lines = [line for _, line in zip(range(3), source.lines(), strict=False)]
    found = _START.search("".join(first_lines))
    start = float(found[1]) if found else 0.0
    columns = reader.scan(source).columns if sum(map(bool, first_lines)) > 1 else {}
    if columns and not columns.keys() >= {"r", "l"}:
        raise StoredError(f"{source.path} lacks the columns r and l of a Monitor's file.")
    rows = counts(columns.get("l", NOTHING)).rows
    whole = {name: series.within(rows) for name, series in columns.items()}
    table = {name: series.values for name, series in whole.items() if len(series.rows) == len(rows)}
    returns = whole.get("r", NOTHING)
    table["has_return"] = np.isin(rows, returns.rows)  # The steps of the others still count.
    table["r"] = np.zeros(len(rows))
    table["r"][table["has_return"]] = returns.values
    seconds = table.get("t", np.full(len(rows), np.nan))
    # A Monitor that appends to a file starts its clock again.
    earlier_seconds = np.where(np.diff(seconds) < 0, seconds[:-1], 0).cumsum()
    times = start + seconds + np.append(0, earlier_seconds)[: len(rows)]
    return _Episodes(source.path, start, {"l": np.empty(0), **table, "t": times})


def read_evaluations(path: StoragePath) -> Curves:
    try:
        with path.open() as file, np.load(file, allow_pickle=False) as archive:
            if sum(entry.file_size for entry in archive.zip.infolist()) > _LARGEST_FILE:
                raise ValueError(f"it holds more than {_LARGEST_FILE:,} bytes")
            steps = archive["timesteps"].astype(np.int64).ravel()
            tables = {
                name: archive[name].astype(float).reshape(len(steps), -1)
                for name in ("results", "ep_lengths", "successes")
                if len(steps) and (name == "results" or name in archive)
            }
        columns = {}
        if tables:
            results = tables["results"]
            columns = {"mean": results.mean(1), "min": results.min(1), "max": results.max(1)}
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = f"{error!s:.100}".partition(". ")[0]
        raise StoredError(f"{path} is damaged, or is not from EvalCallback ({cause}).") from None
    for name, table in (("length", "ep_lengths"), ("success", "successes")):
        if table in tables and tables[table].size:
            columns[name] = tables[table].mean(1)
    # A second call of `learn` counts its steps from 0 again, and its evaluations are appended.
    restarts = np.flatnonzero(np.diff(steps) < 0)
    start = restarts[-1] + 1 if len(restarts) else 0
    times = np.full(len(steps), np.nan)
    return {
        f"evaluations/{name}": Points(steps, values, times).where(np.arange(start, len(steps)))
        for name, values in columns.items()
    }


def read_trainer_state(source: ResultFile) -> Curves:
    """Give each metric the tag that it has in TRL's event files."""
    if source.path.size() > _LARGEST_FILE:
        raise source.error(1, f"it has more than {_LARGEST_FILE:,} bytes")
    try:
        history = mapping_at(json.loads("".join(source.lines()))).get("log_history")
    except (ValueError, RecursionError) as error:
        if isinstance(error, StoredError):
            raise
        cause = f"it is torn, or is no JSON ({getattr(error, 'msg', error)})"
        raise source.error(getattr(error, "lineno", 1), cause) from None
    if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
        raise source.error(1, "it has no list log_history")
    builder = ColumnBuilder()
    builder.add(history)
    columns = builder.columns()
    steps = counts(columns.pop("step", NOTHING))
    step_of = steps.filled(len(history))
    curves = {}
    for key, series in {"global_step": steps, **columns}.items():
        rows, values = series.within(steps.rows)
        tag = f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}"
        points = Points(step_of[rows].astype(np.int64), values, np.full(len(rows), np.nan))
        if len(rows):
            curves[tag] = points.where(np.argsort(points.steps, kind="stable"))
    return curves

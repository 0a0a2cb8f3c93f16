"""Knows where each library puts a run's files, and which of them are read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.csv import PROGRESS_CSV
from rl_metrics_plugin.loggers.tensorboard.event_file import BASELINE, EVENT_FILE
from rl_metrics_plugin.metrics.sources.libraries import WANDB_STEP

CONVERTED = "converted"  # Ends the name of an event file from `convert`, where others have a host.
EVALUATIONS = "evaluations.npz"
TRAINER_STATE = "trainer_state.json"
MONITOR = re.compile(r"(?:(?P<prefix>.*?)[-_.]?\d*\.)?monitor\.csv")
ZOOS_ARGUMENTS = "args.yml"

_TABLES = ("result.json", PROGRESS_CSV, "progress.json")  # The last is Stable-Baselines3's.
_SPINNING_UPS = "progress.txt"
_TRLS_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_SAMPLE_FACTORYS = ".summary"
# Files with such common names count only if their first lines have one of these columns.
_WANDBS_HEADER = re.compile(rb"""(?i)(^|[,;{"'\s\xbf])%b["']? *[,;:\t\r\n]""" % WANDB_STEP.encode())
_SPINNING_UPS_HEADER = re.compile(rb"(?i)EpRet|TotalEnvInteracts")
_FIRST_LINES = 20
_LONGEST_HEADER = 2**18

Tree = Mapping[StoragePath, Sequence[str]]  # The names of the files in each folder.


class RunFiles(NamedTuple):
    """`folder` is the run's own, in or below which its files lie."""

    folder: StoragePath
    files: tuple[StoragePath, ...]
    evaluations: StoragePath | None = None
    suffix: str = ""  # It tells apart the runs of one folder.


def is_event_file(name: str) -> bool:
    return bool(EVENT_FILE.match(name)) and not name.endswith(f".{BASELINE}")


def is_whole_log(name: str) -> bool:
    """Whether a file has all that its run has logged, so that other files only repeat it."""
    return name in (*_TABLES, _SPINNING_UPS, TRAINER_STATE)


def runs_in(tree: Tree) -> list[RunFiles]:
    """Return the runs in the order of their folders."""
    found = [run for folder, names in tree.items() for run in _runs_in_folder(folder, names)]
    logs = [run for run in found if run.files and not MONITOR.fullmatch(run.files[0].name)]
    by_folder: dict[StoragePath, list[RunFiles]] = {}
    for run in logs:
        by_folder.setdefault(_own_folder(run.folder, tree), []).append(run)

    moved = {}
    for folder, runs in by_folder.items():
        if all(run.files[0].name == TRAINER_STATE for run in runs):
            # Each checkpoint has the whole history up to then.
            newest = max(runs, key=lambda run: _checkpoint_number(run.folder))
            moved[newest] = newest._replace(folder=folder)
        elif len(runs) == 1 and runs[0].folder != folder:
            evaluations = folder / EVALUATIONS if EVALUATIONS in tree.get(folder, ()) else None
            moved[runs[0]] = RunFiles(folder, runs[0].files, evaluations)
        else:
            moved |= {run: run for run in runs}
    logged = {run.folder for run in moved.values()}
    return [
        moved.get(run, run)
        for run in found
        if run in moved or (run not in logs and not _repeats_a_log(run, logged))
    ]


def _runs_in_folder(folder: StoragePath, names: Sequence[str]) -> Iterator[RunFiles]:
    evaluations = folder / EVALUATIONS if EVALUATIONS in names else None
    for files in (
        [name for name in _TABLES if name in names and (folder / name).is_file()],
        [n for n in names if n == _SPINNING_UPS and _begins_with(folder / n, _SPINNING_UPS_HEADER)],
        [name for name in names if name == TRAINER_STATE],
        sorted(filter(is_event_file, names)),
    ):
        if files:
            yield RunFiles(folder, tuple(folder / name for name in files), evaluations)
            return

    monitors: dict[str, list[StoragePath]] = {}
    for match in filter(None, map(MONITOR.fullmatch, names)):
        if "eval" not in match.string.lower():  # Those episodes are not of training.
            monitors.setdefault(match["prefix"] or "", []).append(folder / match.string)
    tables = [name for name in names if name.endswith((".csv", ".jsonl"))]
    histories = [name for name in tables if _begins_with(folder / name, _WANDBS_HEADER)]
    is_alone = len(monitors) + len(histories) == 1
    for prefix, paths in monitors.items():
        own = evaluations if is_alone else None
        yield RunFiles(folder, tuple(paths), own, suffix="" if is_alone else prefix)
    for name in histories:
        yield RunFiles(folder, (folder / name,), suffix="" if is_alone else name.rpartition(".")[0])
    if evaluations and not (monitors and is_alone):
        yield RunFiles(folder, (), evaluations)


def _begins_with(file: StoragePath, header: re.Pattern[bytes]) -> bool:
    if file.is_file():
        with suppress(OSError), file.open() as opened:
            lines = opened.read(_LONGEST_HEADER).splitlines(keepends=True)[:_FIRST_LINES]
            return any(map(header.search, lines))
    return False


def _own_folder(folder: StoragePath, tree: Tree) -> StoragePath:
    """Return the folder of the run whose log lies in `folder`."""
    real = folder.resolve()
    above = folder / ".."
    if real.name == "summaries" or _TRLS_CHECKPOINT.fullmatch(real.name):
        return above
    is_in_zoo = ZOOS_ARGUMENTS in tree.get(above, ()) and above / ".." in tree
    return above / ".." if real.parent.name == _SAMPLE_FACTORYS or is_in_zoo else folder


def _checkpoint_number(folder: StoragePath) -> float:
    match = _TRLS_CHECKPOINT.fullmatch(folder.resolve().name)
    return int(match[1]) if match else float("inf")


def _repeats_a_log(run: RunFiles, logged: set[StoragePath]) -> bool:
    """A model that has a logger also logs the episodes of its Monitor, and its evaluations."""
    below = [folder for folder in logged if folder.parent == run.folder]
    is_named_by_sb3 = any(re.fullmatch(r"[A-Za-z0-9]+_\d+", folder.name) for folder in below)
    return run.folder in logged or is_named_by_sb3

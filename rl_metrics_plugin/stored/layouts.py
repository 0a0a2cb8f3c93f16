"""Knows where each library puts a run's files, and which of them are read."""

import functools
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.csv import PROGRESS_CSV
from rl_metrics_plugin.loggers.tensorboard.event_file import BASELINE, EVENT_FILE
from rl_metrics_plugin.metrics.sources.libraries import WANDB_STEP

CONVERTED = "converted"  # Ends the name of an event file from `convert`, where others have a host.
EVALUATIONS = "evaluations.npz"
TRAINER_STATE = "trainer_state.json"
# The files of one run's environments differ only in a number that is marked as an index.
MONITOR = re.compile(
    r"(?:(?P<prefix>.*?)(?:(?:^|\.|[-_]?(?:env|rank|worker)[-_]?)\d+)?\.)?monitor\.csv"
)
ZOOS_ARGUMENTS = "args.yml"

_TABLES = ("result.json", PROGRESS_CSV, "progress.json")  # The last is Stable-Baselines3's.
_SPINNING_UPS = "progress.txt"
# As `eval.monitor.csv`, `ppo_test_env.0.monitor.csv` or `eval/monitor.csv`. `test_run` is a run.
_OF_EVALUATION = re.compile(
    r"(^|[^a-z])(eval[a-z]*([^a-z]|$)|test(ing|s)?([-_]?(envs?|logs?|monitors?))?[-_\d]*[./])",
    re.IGNORECASE,
)
# Folders in which a run keeps the files of its `Monitor` and its `EvalCallback`.
_SIDE_FOLDER = re.compile(r"((train|eval|test)[a-z]*|monitors?|best_model)(_(monitor|log)s?)?")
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
    by_folder: dict[StoragePath, list[RunFiles]] = {}
    side_files: dict[StoragePath, list[StoragePath]] = {}
    for folder, names in tree.items():
        for run in _logs_in(folder, names):
            by_folder.setdefault(_own_folder(folder, tree), []).append(run)
        is_inside = _SIDE_FOLDER.fullmatch(folder.name) and folder / ".." in tree
        for name in names:
            is_of_evaluation = _OF_EVALUATION.search(f"{folder.name}/{name}" if is_inside else name)
            if name == EVALUATIONS or (MONITOR.fullmatch(name) and not is_of_evaluation):
                side_files.setdefault(folder / ".." if is_inside else folder, []).append(
                    folder / name
                )

    logs = []
    for folder, runs in by_folder.items():
        if all(run.files[0].name == TRAINER_STATE for run in runs):
            # Each checkpoint has the whole history up to then.
            runs = [max(runs, key=lambda run: _checkpoint_number(run.folder))]
        if len(runs) == 1:
            evaluations = (each for each in side_files.get(folder, ()) if each.name == EVALUATIONS)
            runs = [runs[0]._replace(folder=folder, evaluations=next(evaluations, None))]
        logs += runs
    others = (_runs_of_side_files(folder, files) for folder, files in side_files.items())
    return logs + [run for runs in others if not _repeat_a_log(runs, logs) for run in runs]


def _logs_in(folder: StoragePath, names: Sequence[str]) -> list[RunFiles]:
    for files in (
        [name for name in _TABLES if name in names and (folder / name).is_file()],
        [n for n in names if n == _SPINNING_UPS and _begins_with(folder / n, _SPINNING_UPS_HEADER)],
        [name for name in names if name == TRAINER_STATE],
        sorted(filter(is_event_file, names)),
    ):
        if files:
            return [RunFiles(folder, tuple(folder / name for name in files))]
    tables = [name for name in names if name.endswith((".csv", ".jsonl"))]
    histories = [name for name in tables if _begins_with(folder / name, _WANDBS_HEADER)]
    return [
        RunFiles(folder, (folder / name,), suffix=own_name(name) if histories[1:] else "")
        for name in histories
    ]


def own_name(file_name: str) -> str:
    """Return the name that a user has given to a run's file, or nothing for a library's own."""
    if match := MONITOR.fullmatch(file_name):
        return match["prefix"] or ""
    is_usual = is_whole_log(file_name) or is_event_file(file_name) or file_name == EVALUATIONS
    return "" if is_usual else file_name.rpartition(".")[0]


def _runs_of_side_files(folder: StoragePath, files: Sequence[StoragePath]) -> list[RunFiles]:
    monitors: dict[str, list[StoragePath]] = {}
    for file in (each for each in files if each.name != EVALUATIONS):
        monitors.setdefault(own_name(file.name), []).append(file)
    evaluations = next((each for each in files if each.name == EVALUATIONS), None)
    if len(monitors) <= 1:
        return [RunFiles(folder, tuple(next(iter(monitors.values()), ())), evaluations)]
    runs = [RunFiles(folder, tuple(paths), suffix=name) for name, paths in monitors.items()]
    return runs + ([RunFiles(folder, (), evaluations)] if evaluations else [])


def _begins_with(file: StoragePath, header: re.Pattern[bytes]) -> bool:
    if file.is_file():
        with suppress(OSError), file.open() as opened:
            read_line = functools.partial(io.BufferedReader(opened).readline, _LONGEST_HEADER)  # type: ignore[type-var]
            return any(map(header.search, itertools.islice(iter(read_line, b""), _FIRST_LINES)))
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


def _repeat_a_log(runs: Sequence[RunFiles], logs: Sequence[RunFiles]) -> bool:
    """A model that has a logger also logs the episodes of its Monitor, and its evaluations."""
    folder = runs[0].folder
    inside = "" if folder.path == "." else f"{folder.path}/"
    below = [log.folder for log in logs if log.folder.path.startswith(inside)]
    is_of_sb3 = any(re.fullmatch(r"[A-Za-z0-9]+_\d+", each.name) for each in below)
    return len(runs) == 1 and (is_of_sb3 or any(log.folder == folder for log in logs))

"""Finds the stored trials at a path: those with results, and through `walk` those with dumps."""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.loggers import progress_csv, state_log
from rl_metrics_plugin.loggers.tensorboard.event_file import EVENT_FILE

from .readers.result_file import MAX_LINE, StoredError

_FILES = ("result.json", progress_csv.NAME, "progress.json")  # The last is Stable-Baselines3's.
CONVERTED = "converted"  # Ends the name of an event file from `convert`, where others have a host.
_PARAMS = "params.json"
_CHECKPOINT = re.compile(r"checkpoint_(-?\d+|tmp\w*)")


@dataclass(frozen=True)
class StoredTrial:
    """The folder of one trial, and the files in it that hold results."""

    name: str  # Its path below the folder that was given, or that folder's own name.
    folder: Place
    files: tuple[Place, ...]  # In order of preference. An empty trial may have none.

    @property
    def has_only_events(self) -> bool:
        return bool(self.files and EVENT_FILE.match(self.files[0].name))

    @property
    def size(self) -> int:
        return sum(file.size() for file in self.files)

    def config(self) -> dict[str, Any]:
        for name in (_PARAMS, state_log.CONFIG):
            # Most checks need no config.
            with suppress(OSError, ValueError, RecursionError), (self.folder / name).open() as file:
                return dict(mapping_at(json.loads(file.read(MAX_LINE))))
        return {}


def find_trials(root: Place) -> list[StoredTrial]:
    """Return the trials in a file, a trial, an experiment or any folder above. Raise if none."""
    if root.is_file():
        return [StoredTrial(root.resolve().parent.name or root.name, root.parent, (root,))]
    if not root.is_dir():
        raise StoredError(f"{root} does not exist.")
    trials, base = [], ""
    for folder, names in walk(root):
        files = tuple(
            folder / file for file in _FILES if file in names and (folder / file).is_file()
        )
        files = files or tuple(folder / name for name in sorted(filter(EVENT_FILE.match, names)))
        if files or _PARAMS in names:
            base = root.resolve().name if folder == root else base
            name = posixpath.join(base, posixpath.relpath(folder.path, root.path))
            trials.append(StoredTrial(posixpath.normpath(name), folder, files))
    if not trials:
        raise StoredError(
            f"{root} has no result.json or progress.csv, and no event files. Give the folder of a"
            " run, a Tune trial or an experiment."
        )
    return _without_copies(trials)


def _without_copies(trials: list[StoredTrial]) -> list[StoredTrial]:
    """Leave out the event files that repeat a trial: those within its folder, or from `convert`."""
    whole = {trial.folder.path for trial in trials if trial.files and not trial.has_only_events}

    def is_copy(trial: StoredTrial) -> bool:
        above = map(str, PurePosixPath(trial.folder.path).parents)
        return trial.files[0].name.endswith(f".{CONVERTED}") or not whole.isdisjoint(above)

    return [trial for trial in trials if not (trial.has_only_events and is_copy(trial))] or trials


def walk(root: Place) -> Iterator[tuple[Place, list[str]]]:
    """Yield each folder below `root` with the names of its files, in sorted order.

    It follows links, but visits no folder twice and enters no checkpoint.
    """
    pending, seen = [root], set()
    while pending:
        folder = pending.pop()
        if (real := folder.resolve()) not in seen:
            seen.add(real)
            entries = folder.entries().items()
            inner = [name for name, is_dir in entries if is_dir and not _CHECKPOINT.fullmatch(name)]
            yield folder, [name for name, is_dir in entries if not is_dir]
            pending += [folder / name for name in reversed(inner)]

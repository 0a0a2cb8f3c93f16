"""Finds the stored trials at a path: those with results, and through `walk` those with dumps."""

import json
import posixpath
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from rl_metrics_plugin.common import storage
from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.common.text import printable
from rl_metrics_plugin.dumps import names as dump_names
from rl_metrics_plugin.loggers import progress_csv, state_log
from rl_metrics_plugin.loggers.run_status import RunStatus
from rl_metrics_plugin.loggers.tensorboard.file_names import BASELINE, EVENT_FILE

from .readers.result_file import MAX_LINE, StoredError

_FILES = ("result.json", progress_csv.NAME, "progress.json")  # The last is Stable-Baselines3's.
CONVERTED = "converted"  # Ends the name of an event file from `convert`, where others have a host.
_PARAMS, _ERROR = "params.json", "error.txt"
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
                return dict(masked(mapping_at(json.loads(file.read(MAX_LINE)))))
        return {}

    def crash(self, last_step: int, counted_rules: Container[str]) -> str | None:
        """Describe a failure that the results do not show, from a recorded error or the dumps."""
        status = RunStatus.read(self.folder)
        if status and status.state == "failed":
            return f"It has crashed: {printable(status.cause, keep=''):.300}"
        if (error := self.folder / _ERROR).is_file():
            with error.open() as file:
                file.seek(max(error.size() - 2000, 0))
                cause = file.read().decode(errors="replace").strip().rpartition("\n")[2]
            return f"It has crashed: {printable(cause):.300}"
        dumps = self.folder / dump_names.FOLDER
        for name in dumps.entries() if dumps.is_dir() else ():
            if (match := dump_names.DUMP_FILE.fullmatch(name)) and int(match[1]) >= last_step:
                rules = [rule for rule in match[4].split("+") if rule not in counted_rules]
                if {dump_names.CRASH, "non_finite"}.intersection(rules):
                    return (
                        f"It ended with a value that is not finite, near step {int(match[1]):,}."
                        " See rl-metrics explain."
                    )
        return None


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
        files = files or tuple(folder / name for name in sorted(filter(_is_of_a_run, names)))
        if files or _PARAMS in names or (folder / dump_names.FOLDER).is_dir():
            base = root.resolve().name if folder == root else base
            name = posixpath.join(base, posixpath.relpath(folder.path, root.path))
            trials.append(StoredTrial(posixpath.normpath(name), folder, files))
    if not trials:
        raise StoredError(
            f"{root} has no result.json or progress.csv, and no event files. Give the folder of a"
            " run, a Tune trial or an experiment."
        )
    return _without_copies(trials)


def _is_of_a_run(name: str) -> bool:
    return bool(EVENT_FILE.match(name)) and not name.endswith(f".{BASELINE}")


def _without_copies(trials: list[StoredTrial]) -> list[StoredTrial]:
    """Leave out the event files that repeat a trial: those within its folder, or from `convert`."""
    whole = {trial.folder.path for trial in trials if trial.files and not trial.has_only_events}

    def is_copy(trial: StoredTrial) -> bool:
        above = map(str, PurePosixPath(trial.folder.path).parents)
        return trial.files[0].name.endswith(f".{CONVERTED}") or not whole.isdisjoint(above)

    return [trial for trial in trials if not (trial.has_only_events and is_copy(trial))] or trials


def walk(root: Place) -> Iterator[tuple[Place, list[str]]]:
    """Yield each folder below `root` with the names of its files, but enter no checkpoint."""
    return storage.walk(root, skip=_CHECKPOINT.fullmatch)

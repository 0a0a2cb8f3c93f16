"""Finds the stored trials at a path: those with results, and through `walk` those with dumps."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.loggers import progress_csv, state_log

from .readers.result_file import StoredError

_FILES = ("result.json", progress_csv.NAME)
_PARAMS = "params.json"
_CHECKPOINT = re.compile(r"checkpoint_(-?\d+|tmp\w*)")


@dataclass(frozen=True)
class StoredTrial:
    """The folder of one trial, and the files in it that hold results."""

    name: str  # Its path below the folder that was given, or that folder's own name.
    folder: Path
    files: tuple[Path, ...]  # In order of preference. An empty trial may have none.

    @property
    def size(self) -> int:
        return next(filter(None, (file.stat().st_size for file in self.files)), 0)

    def config(self) -> dict[str, Any]:
        for name in (_PARAMS, state_log.CONFIG):
            with suppress(OSError, ValueError, RecursionError):  # Most checks need no config.
                return dict(mapping_at(json.loads((self.folder / name).read_bytes())))
        return {}


def find_trials(path: Path) -> list[StoredTrial]:
    """Return the trials in a file, a trial, an experiment or any folder above. Raise if none."""
    if path.is_file():
        return [StoredTrial(path.resolve().parent.name or path.stem, path.parent, (path,))]
    if not path.is_dir():
        hint = " Copy remote runs to a local folder first." if ":/" in str(path) else ""
        raise StoredError(f"{path} does not exist.{hint}")
    trials, base = [], ""
    for name, _, names in walk(str(path)):
        folder = Path(name)
        files = tuple(folder / file for file in _FILES if (folder / file).is_file())
        if files or _PARAMS in names:
            base = path.resolve().name if folder == path else base
            trials.append(StoredTrial((base / folder.relative_to(path)).as_posix(), folder, files))
    if not trials:
        raise StoredError(f"{path} has no {' or '.join(_FILES)}. Give a Tune trial or experiment.")
    return trials


def walk(root: str, filesystem: Any = None) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each folder with its subfolders and its files, in sorted order, as `os.walk` does.

    It follows links, but visits no folder twice and enters no checkpoint. `filesystem` is one of
    pyarrow's, or None for the local disk.
    """
    pending, seen = [root], set()
    while pending:
        folder = pending.pop()
        if (real := folder if filesystem else os.path.realpath(folder)) not in seen:
            seen.add(real)
            entries = sorted(_entries(folder, filesystem))
            inner = [name for name, is_dir in entries if is_dir and not _CHECKPOINT.fullmatch(name)]
            yield folder, inner, [name for name, is_dir in entries if not is_dir]
            pending += [posixpath.join(folder, name) for name in reversed(inner)]


def _entries(folder: str, filesystem: Any) -> list[tuple[str, bool]]:
    """List the names in a folder, each with whether it is a folder itself."""
    if filesystem:
        from pyarrow.fs import FileSelector, FileType  # Slow to import, and seldom needed.

        listing = filesystem.get_file_info(FileSelector(folder))
        return [(entry.base_name, entry.type == FileType.Directory) for entry in listing]
    try:
        return [(name, os.path.isdir(os.path.join(folder, name))) for name in os.listdir(folder)]
    except OSError as error:
        raise OSError(f"{folder} cannot be listed: {error.strerror}.") from None

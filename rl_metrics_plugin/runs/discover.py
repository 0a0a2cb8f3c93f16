"""Finds the stored trials at a path."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_metrics_plugin.common.nested import mapping_at
from rl_metrics_plugin.loggers import progress_csv

from .readers.result_file import StoredError

_FILES = ("result.json", progress_csv.NAME)
_PARAMS = "params.json"
_CHECKPOINT = re.compile(r"checkpoint_(-?\d+|tmp\w*)")


@dataclass(frozen=True)
class StoredTrial:
    name: str  # Its path below the folder that was given, or that folder's own name.
    folder: Path
    files: tuple[Path, ...]  # In order of preference. An empty trial may have none.

    @property
    def size(self) -> int:
        return next(filter(None, (file.stat().st_size for file in self.files)), 0)

    def config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, RecursionError):  # Most of a result needs no config.
            return dict(mapping_at(json.loads((self.folder / _PARAMS).read_bytes())))
        return {}


def find_trials(path: Path) -> list[StoredTrial]:
    """In a file, a trial, an experiment, or any folder above those. There is at least one."""
    if path.is_file():
        return [StoredTrial(path.resolve().parent.name or path.stem, path.parent, (path,))]
    if not path.is_dir():
        hint = " Copy remote runs to a local folder first." if ":/" in str(path) else ""
        raise StoredError(f"{path} does not exist.{hint}")
    trials, seen, base = [], set(), ""
    for name, inner, names in os.walk(path, onerror=_refuse, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:
            inner.clear()
            continue
        seen.add(folder.resolve())
        inner[:] = sorted(each for each in inner if not _CHECKPOINT.fullmatch(each))
        files = tuple(folder / each for each in _FILES if (folder / each).is_file())
        if files or _PARAMS in names:
            base = path.resolve().name if folder == path else base
            own = (base / folder.relative_to(path)).as_posix()
            trials.append(StoredTrial(own, folder, files))
    if not trials:
        raise StoredError(f"{path} has no {' or '.join(_FILES)}. Give a Tune trial or experiment.")
    return trials


def _refuse(error: OSError) -> None:
    raise StoredError(f"{error.filename} cannot be listed: {error.strerror}.")

"""Gives each run of an experiment a folder of its own, which is locked while the run lives."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from rl_metrics_plugin.common import run_lock
from rl_metrics_plugin.common.storage import Place

_LOCAL_COPY_NAME = "logs"


def runs_of(output: Place, name: str) -> list[Place]:
    """Return those of the folders `name`, `name.2`, ... that exist, the latest first."""
    numbers = sorted(_numbers(output, name), reverse=True)
    return [_numbered(output, name, number) for number in numbers]


def _numbered(output: Place, name: str, number: int) -> Place:
    return output / (name if number == 1 else f"{name}.{number}")


def _numbers(output: Place, name: str) -> list[int]:
    pattern = re.compile(rf"{re.escape(name)}(?:\.([2-9]|[1-9]\d+))?")
    matches = map(pattern.fullmatch, output.entries() if output.is_dir() else ())
    return [int(match[1] or 1) for match in matches if match]


class RunFolder:
    """A locked folder. Logs are appended to, so those of a remote folder have a local copy."""

    def __init__(self, place: Place) -> None:
        """Lock `place`, or raise `FolderInUseError`."""
        self.place = place
        self._lock = run_lock.lock(place)
        self._local = Path(place.path)
        self._uploaded: dict[Path, tuple[int, int]] = {}

    @classmethod
    def claim(cls, output: Place, name: str) -> "RunFolder":
        """Take the next free folder. Of two commands that want it, only one gets it."""
        output.create()
        number = max(_numbers(output, name), default=0)
        while True:
            number += 1
            place = _numbered(output, name, number)
            with suppress(FileExistsError, run_lock.FolderInUseError):
                if not place.filesystem:
                    os.mkdir(place.path)
                folder = cls(place)
                if all(entry.startswith(run_lock.LOCK) for entry in place.entries()):
                    return folder
                folder.release()

    def use_scratch(self, scratch: Path) -> None:
        """Say where the local copy of a remote folder's logs may go."""
        if self.place.filesystem:
            self._local = scratch / _LOCAL_COPY_NAME

    def logs_of(self, trial: str) -> Path:
        """Return the local folder for a trial's logs, with all the logs that it has so far."""
        local, stored = self._local / trial, self.place / trial
        is_missing = not local.exists()
        local.mkdir(parents=True, exist_ok=True)
        if self.place.filesystem and is_missing and stored.is_dir():
            for name, is_folder in stored.entries().items():
                if not is_folder:
                    with (stored / name).open() as source, (local / name).open("wb") as target:
                        shutil.copyfileobj(source, target)
                    self._uploaded[local / name] = _version_of(local / name)
        return local

    def upload_logs(self) -> None:
        """Copy to a remote folder the logs that have changed."""
        for file in self._local.rglob("*") if self.place.filesystem else ():
            if file.is_file() and self._uploaded.get(file) != _version_of(file):
                (self.place / file.relative_to(self._local).as_posix()).write_bytes(
                    file.read_bytes()
                )
                self._uploaded[file] = _version_of(file)

    def release(self) -> None:
        self._lock.release()


def _version_of(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns

"""Opens the dumps at a path, which may be a dump, a trial, or any folder above trials."""

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.fs
from pyarrow.fs import FileType

from rl_metrics_plugin.dumps.format import Dump, DumpError, read_dump
from rl_metrics_plugin.dumps.store import DUMP_FILE, FOLDER, first_updates

from .discover import walk

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class DumpFile:
    filesystem: pyarrow.fs.FileSystem
    path: str
    name: str  # As the user would give it.

    def read(self) -> Dump:
        with self.filesystem.open_input_file(self.path) as file:
            return read_dump(file, self.name)


@dataclass(frozen=True)
class TrialDumps:
    """The dumps of one trial that are worth explaining, and the number of the others."""

    firsts: list[list[DumpFile]]  # The updates in which a rule first fired, on each tower.
    others: int


def find_dumps(location: Location, filesystem: pyarrow.fs.FileSystem | None) -> list[TrialDumps]:
    """Return the dumps of each trial that has some, and raise if none has."""
    path, scheme = os.fspath(location), ""
    if filesystem is None and "://" in path:
        scheme = path.partition("://")[0] + "://"
        try:
            filesystem, path = pyarrow.fs.FileSystem.from_uri(path)
        except pyarrow.ArrowException as error:
            raise DumpError(f"{location} cannot be opened: {error}") from error
    elif filesystem is None:
        filesystem, path = (
            pyarrow.fs.LocalFileSystem(),
            Path(path).expanduser().resolve().as_posix(),
        )

    info = filesystem.get_file_info(path)
    if info.type == FileType.NotFound:
        raise FileNotFoundError(f"{location} does not exist.")
    if info.type == FileType.File:
        return [TrialDumps([[DumpFile(filesystem, path, scheme + path)]], 0)]
    if info.type != FileType.Directory:
        raise DumpError(f"{location} is neither a file nor a folder.")
    trials = []
    for folder, inner, names in walk(path, None if filesystem.type_name == "local" else filesystem):
        inner[:] = [FOLDER] if FOLDER in inner else inner
        paths = {name: posixpath.join(folder, name) for name in names if DUMP_FILE.fullmatch(name)}
        files = {name: DumpFile(filesystem, file, scheme + file) for name, file in paths.items()}
        if firsts := [[files[name] for name in update] for update in first_updates(files)]:
            trials.append(TrialDumps(firsts, len(files) - sum(map(len, firsts))))
    if not trials:
        raise FileNotFoundError(
            f"{location} has no dumps. Give a dump, a trial or an experiment in which a rule fired."
        )
    return trials

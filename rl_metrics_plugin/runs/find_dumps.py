"""Finds and opens the dumps at a path, which may be a dump, a trial or an experiment."""

import os
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.fs
from pyarrow.fs import FileInfo, FileSelector, FileType

from rl_metrics_plugin.dumps.format import Dump, DumpError, read_dump
from rl_metrics_plugin.dumps.store import DUMP_FILE, FOLDER, first_updates

Location = str | os.PathLike[str]

_MAX_DEPTH = 2  # An experiment, its trials, and their `dumps/`.


@dataclass(frozen=True)
class DumpFile:
    filesystem: pyarrow.fs.FileSystem
    path: str
    name: str  # As the user would give it.

    def read(self) -> Dump:
        with self.filesystem.open_input_file(self.path) as file:
            return read_dump(file, self.name)


@dataclass(frozen=True)
class Trial:
    firsts: list[list[DumpFile]]  # The updates in which a rule first fired, on each tower.
    others: int


def find(location: Location, filesystem: pyarrow.fs.FileSystem | None) -> list[Trial]:
    """The trials that have dumps. There is at least one."""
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

    def file(info: FileInfo) -> DumpFile:
        return DumpFile(filesystem, info.path, scheme + info.path)

    info = filesystem.get_file_info(path)
    if info.type == FileType.NotFound:
        raise FileNotFoundError(f"{location} does not exist.")
    if info.type == FileType.File:
        return [Trial([[file(info)]], 0)]
    if info.type != FileType.Directory:
        raise DumpError(f"{location} is neither a file nor a folder.")
    trials = []
    for dumps in _folders(filesystem, path, _MAX_DEPTH):
        files = {each.base_name: file(each) for each in dumps}
        firsts = [[files[name] for name in update] for update in first_updates(files)]
        trials.append(Trial(firsts, len(dumps) - sum(map(len, firsts))))
    if not trials:
        raise FileNotFoundError(
            f"{location} has no dumps. Give a dump, a trial or an experiment in which a rule fired."
        )
    return trials


def _folders(filesystem: pyarrow.fs.FileSystem, path: str, depth: int) -> list[list[FileInfo]]:
    """The dumps of each folder that has some. Checkpoints are not looked into."""
    entries = sorted(filesystem.get_file_info(FileSelector(path)), key=lambda each: each.path)
    if dumps := [each for each in entries if each.is_file and DUMP_FILE.fullmatch(each.base_name)]:
        return [dumps]
    folders = [each for each in entries if each.type == FileType.Directory and depth]
    own = [each for each in folders if each.base_name == FOLDER]
    inner = own or (folders if depth > 1 else [])
    return [dumps for each in inner for dumps in _folders(filesystem, each.path, depth - 1)]

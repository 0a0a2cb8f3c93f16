"""Addresses a file or a folder in the same way on a local disk and in remote storage."""

import itertools
import os
import posixpath
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any
from urllib.parse import quote, urlencode

from .atomic import atomic_write
from .secrets import masked_text

Location = str | os.PathLike[str]

# What no longer counts as part of a run is moved to these folders within the run's own.
DISCARDED = "discarded"  # From the iterations after the checkpoint that a run went back to.
EARLIER_RUNS = "earlier_runs"  # From the runs that had the folder before.
STATUS = "rl_metrics_status.json"  # Only beside this file are those two folders ours.

_SCHEMES = {"gcs": "gs"}  # Where a URI does not begin with pyarrow's name for the filesystem.


@dataclass(frozen=True)
class Place:
    """A path, with the pyarrow filesystem that it is on. As text, it can be given to `of` again."""

    path: str
    filesystem: Any = field(default=None, compare=False)  # None is the local disk.

    @classmethod
    def of(cls, location: "Location | Place", filesystem: Any = None) -> "Place":
        """Read a local path, a URI, or a path on `filesystem`. Raise `OSError` for a bad URI."""
        if isinstance(location, Place):
            return location
        path = os.fspath(location)
        if filesystem is None and "://" in path:
            import pyarrow.fs  # Slow to import, and seldom needed.

            try:
                filesystem, path = pyarrow.fs.FileSystem.from_uri(path)
            except (pyarrow.ArrowException, OSError) as error:
                raise OSError(masked_text(f"{location} cannot be opened: {error}")) from None
        if filesystem is None or filesystem.type_name == "local":
            return cls(os.path.normpath(os.path.expanduser(path)))
        return cls(path.rstrip("/"), filesystem)

    def __str__(self) -> str:
        if self.filesystem is None:
            return self.path
        kind = self.filesystem.type_name
        if kind.startswith("py::fsspec"):
            return str(self.filesystem.handler.fs.unstrip_protocol(self.path))
        if kind not in ("s3", "gcs", "hdfs", "abfs"):  # No URI can describe it.
            return self.path
        # An S3 server other than Amazon's is part of the address. The credentials are not.
        options = self.filesystem.__reduce__()[1][0] if kind == "s3" else {}
        names = ("endpoint_override", "scheme") if options.get("endpoint_override") else ()
        query = urlencode({name: options[name] for name in names}, safe=":/")
        return f"{_SCHEMES.get(kind, kind)}://{quote(self.path, '/=,+')}{'?' * bool(query)}{query}"

    def __truediv__(self, name: str) -> "Place":
        return replace(self, path=posixpath.normpath(posixpath.join(self.path, name)))

    @property
    def parent(self) -> "Place":
        return replace(self, path=posixpath.dirname(self.path) or ".")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def resolve(self) -> "Place":
        """Return a local place as an absolute path without links, and a remote one as it is."""
        return self if self.filesystem else Place(os.path.realpath(self.path))

    def is_file(self) -> bool:
        return bool(self._info().is_file) if self.filesystem else os.path.isfile(self.path)

    def is_dir(self) -> bool:
        return _is_dir(self._info()) if self.filesystem else os.path.isdir(self.path)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir() if self.filesystem else os.path.exists(self.path)

    def size(self) -> int:
        return int(self._info().size) if self.filesystem else os.path.getsize(self.path)

    def _info(self) -> Any:
        return self.filesystem.get_file_info(self.path)

    def entries(self) -> dict[str, bool]:
        """Map each name in this folder, in sorted order, to whether it is a folder itself."""
        if self.filesystem:
            from pyarrow.fs import FileSelector

            listing = self.filesystem.get_file_info(FileSelector(self.path))
            return dict(sorted((entry.base_name, _is_dir(entry)) for entry in listing))
        try:
            return {name: (self / name).is_dir() for name in sorted(os.listdir(self.path))}
        except OSError as error:
            raise OSError(f"{self} cannot be listed: {error.strerror}.") from None

    def open(self) -> IO[bytes]:
        """Open this file for reading, at any position."""
        if self.filesystem:
            return self.filesystem.open_input_file(self.path)  # type: ignore[no-any-return]
        return open(self.path, "rb")

    def create(self) -> None:
        """Create this folder and those above it, unless they exist."""
        if self.filesystem:
            self.filesystem.create_dir(self.path)
        else:
            os.makedirs(self.path, exist_ok=True)

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Yield a stream that becomes this file once the block has succeeded."""
        self.parent.create()
        with atomic_write(self.path, self.filesystem, shown=str(self)) as partial:
            remote = self.filesystem and self.filesystem.open_output_stream(partial)
            with remote or open(partial, "wb") as stream:
                yield stream
                if not remote:  # Or else a power cut could leave an empty file under the name.
                    stream.flush()
                    os.fsync(stream.fileno())

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return bytes(stream.read())

    def write_bytes(self, data: bytes) -> None:
        with self.writing() as stream:
            stream.write(data)

    def delete(self) -> None:
        (self.filesystem.delete_file if self.filesystem else os.remove)(self.path)

    def delete_folder(self) -> None:
        (self.filesystem.delete_dir if self.filesystem else shutil.rmtree)(self.path)

    def move_to(self, target: "Place") -> None:
        """Move this file or folder. An object store can only move one file at a time."""
        target.parent.create()
        if self.filesystem and self.is_dir():
            for name in self.entries():
                (self / name).move_to(target / name)
            self.delete_folder()
        else:
            (self.filesystem.move if self.filesystem else os.replace)(self.path, target.path)

    def numbered(self) -> Iterator["Place"]:
        """Yield this place, and then those beside it whose names end in `.2`, `.3` and so on."""
        yield self
        for number in itertools.count(2):
            yield self.parent / f"{self.name}.{number}"

    def first_free(self) -> "Place":
        return next(place for place in self.numbered() if not place.exists())


def walk(
    root: Place, skip: Callable[[str], object] = lambda name: False
) -> Iterator[tuple[Place, list[str]]]:
    """Yield each folder below `root` with the names of its files, in sorted order.

    It follows links, but visits no folder twice, none that was moved aside, and none for whose name
    `skip` is true.
    """
    pending, seen = [root], set()
    while pending:
        folder = pending.pop()
        if (real := folder.resolve()) not in seen:
            seen.add(real)
            entries = folder.entries()
            moved_aside = (DISCARDED, EARLIER_RUNS) if STATUS in entries else ()
            folders = [name for name, is_dir in entries.items() if is_dir]
            inner = [name for name in folders if not (name in moved_aside or skip(name))]
            yield folder, [name for name, is_dir in entries.items() if not is_dir]
            pending += [folder / name for name in reversed(inner)]


def discard(place: Place, run: Place, name: str | None = None) -> None:
    """Move a file or a folder that no longer counts as part of `run` out of the way."""
    place.move_to((run / DISCARDED / (name or place.name)).first_free())


def _is_dir(info: Any) -> bool:
    return bool(info.type.name == "Directory")

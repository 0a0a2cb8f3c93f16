"""Addresses, writes and locks files in the same way on a local disk and in remote storage."""

import itertools
import os
import posixpath
import shutil
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, Protocol
from urllib.parse import quote, urlencode

from filelock import FileLock, Timeout

from rl_metrics_plugin.common.secrets import masked_text

Location = str | os.PathLike[str]

# What no longer counts as part of a run is moved to these folders within the run's own.
DISCARDED = "discarded"  # From the iterations after the checkpoint that a run went back to.
EARLIER_RUNS = "earlier_runs"  # From the runs that had the folder before.
STATUS = "rl_metrics_status.json"  # Only beside this file are those two folders ours.

_SCHEMES = {"gcs": "gs"}  # Where a URI does not begin with pyarrow's name for the filesystem.

LOCK = ".rl_metrics.lock"

_PROBE_WAIT_S = 0.5  # `is_locked` takes a local lock for a moment.
_RENEWAL_S = 4.0
_RENEWALS_TO_MISS = 4


@dataclass(frozen=True)
class StoragePath:
    """A path, with the pyarrow filesystem that it is on. As text, it can be given to `of` again.

    The local disk is reached without pyarrow, which refuses a file name that is not UTF-8.
    """

    path: str
    filesystem: Any = field(default=None, compare=False)  # None is the local disk.

    @classmethod
    def of(cls, location: "Location | StoragePath", filesystem: Any = None) -> "StoragePath":
        """Read a local path, a URI, or a path on `filesystem`. Raise `OSError` for a bad URI."""
        if isinstance(location, StoragePath):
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
        uri = f"{_SCHEMES.get(kind, kind)}://{quote(self.path, '/=,+')}"
        return f"{uri}?{query}" if query else uri

    def __truediv__(self, name: str) -> "StoragePath":
        return replace(self, path=posixpath.normpath(posixpath.join(self.path, name)))

    @property
    def parent(self) -> "StoragePath":
        return replace(self, path=posixpath.dirname(self.path) or ".")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def resolve(self) -> "StoragePath":
        """Return a local place as an absolute path without links, and a remote one as it is."""
        return self if self.filesystem else StoragePath(os.path.realpath(self.path))

    def is_file(self) -> bool:
        return bool(self._info().is_file) if self.filesystem else os.path.isfile(self.path)

    def is_dir(self) -> bool:
        return _is_dir(self._info()) if self.filesystem else os.path.isdir(self.path)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir() if self.filesystem else os.path.exists(self.path)

    def size(self) -> int:
        return int(self._info().size) if self.filesystem else os.path.getsize(self.path)

    def modified_at(self) -> float:
        """Return the time of the last write, by the clock of whoever has made it."""
        if self.filesystem:
            return float(self._info().mtime_ns or 0) / 1e9
        return os.path.getmtime(self.path)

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
    def replacing(self, suffix: str = "") -> Iterator["StoragePath"]:
        """Yield a temporary file, and give it this name once the block has succeeded.

        So a reader sees all of the file or none of it. If the block fails, this file stays as it
        was. `suffix` ends the temporary name, for a writer that picks its format by it.
        """
        self.parent.create()
        # The next write reuses what a kill has left. No reader takes this name for a real one.
        partial = self.parent / f".{zlib.crc32(os.fsencode(self.name)):08x}.partial{suffix}"
        try:
            yield partial
            move = self.filesystem.move if self.filesystem else os.replace
            move(partial.path, self.path)
        except BaseException as error:
            with suppress(OSError):
                partial.delete()
            if isinstance(error, OSError):
                raise type(error)(f"{self} cannot be written: {error.strerror or error}") from error
            raise

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Yield a stream that becomes this file once the block has succeeded."""
        with self.replacing() as partial:
            if self.filesystem:
                with self.filesystem.open_output_stream(partial.path) as stream:
                    yield stream
            else:
                with open(partial.path, "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())  # Or else a power cut could leave an empty file.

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

    def move_to(self, target: "StoragePath") -> None:
        """Move this file or folder. An object store can only move one file at a time."""
        target.parent.create()
        if self.filesystem and self.is_dir():
            for name in self.entries():
                (self / name).move_to(target / name)
            self.delete_folder()
        else:
            (self.filesystem.move if self.filesystem else os.replace)(self.path, target.path)

    def numbered(self) -> Iterator["StoragePath"]:
        """Yield this place, and then those beside it whose names end in `.2`, `.3` and so on."""
        yield self
        for number in itertools.count(2):
            yield self.parent / f"{self.name}.{number}"

    def first_free(self) -> "StoragePath":
        return next(place for place in self.numbered() if not place.exists())


def walk(
    root: StoragePath, skip: Callable[[str], object] = lambda name: False
) -> Iterator[tuple[StoragePath, list[str]]]:
    """Yield each folder below `root` with the names of its files, in sorted order.

    It follows links, but visits no folder twice, none that was moved aside, and none for whose name
    `skip` is true.
    """
    pending = [root]
    seen = set()
    while pending:
        folder = pending.pop()
        real = folder.resolve()
        if real not in seen:
            seen.add(real)
            entries = folder.entries()
            moved_aside = (DISCARDED, EARLIER_RUNS) if STATUS in entries else ()
            folders = [name for name, is_dir in entries.items() if is_dir]
            inner = [name for name in folders if not (name in moved_aside or skip(name))]
            yield folder, [name for name, is_dir in entries.items() if not is_dir]
            pending += [folder / name for name in reversed(inner)]


def discard(place: StoragePath, run: StoragePath, name: str | None = None) -> None:
    """Move a file or a folder that no longer counts as part of `run` out of the way."""
    place.move_to((run / DISCARDED / (name or place.name)).first_free())


def _is_dir(info: Any) -> bool:
    return bool(info.type.name == "Directory")


class FolderInUseError(OSError):
    """Another process holds the folder's lock."""


class Lock(Protocol):
    def release(self) -> None: ...


def lock(folder: StoragePath) -> Lock:
    """Create `folder` if need be and lock it, or raise `FolderInUseError`."""
    folder.create()
    if folder.filesystem:
        return _Lease(folder)
    held = FileLock((folder / LOCK).path, thread_local=False)
    try:
        held.acquire(timeout=_PROBE_WAIT_S)
    except Timeout:
        raise FolderInUseError(f"{folder} is in use") from None
    return held


def is_locked(folder: StoragePath) -> bool | None:
    """Whether a live process holds the lock, or None if that cannot be told at once."""
    if folder.filesystem:
        return None
    if not (folder / LOCK).is_file():
        return False
    try:
        with FileLock((folder / LOCK).path, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # The folder is someone else's.
        return None


class _Lease:
    """Stands in for a lock in remote storage, which has none. Its holder keeps rewriting a file.

    A claimant writes its own file first, and then looks for others. So of two that come together,
    at least one sees the other. A file that stops changing is a dead process's. No clocks are
    compared, since two machines need not agree on the time.
    """

    def __init__(self, folder: StoragePath) -> None:
        self._file = folder / f"{LOCK}.{uuid.uuid4().hex}"
        self._is_released = threading.Event()
        self._renew()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewing.start()
        try:
            self._wait_for_others(folder)
        except BaseException:
            self.release()
            raise

    def _renew(self) -> None:
        with self._file.filesystem.open_output_stream(self._file.path) as stream:
            stream.write(uuid.uuid4().bytes)

    def _keep_renewing(self) -> None:
        while not self._is_released.wait(_RENEWAL_S):
            with suppress(OSError):
                self._renew()

    def _wait_for_others(self, folder: StoragePath) -> None:
        first_seen = self._others(folder)
        deadline = time.monotonic() + _RENEWALS_TO_MISS * _RENEWAL_S
        while first_seen and time.monotonic() < deadline:
            time.sleep(_RENEWAL_S / 4)
            now = self._others(folder)
            first_seen = {file: seen for file, seen in first_seen.items() if file in now}
            if any(now[file] != seen for file, seen in first_seen.items()):
                raise FolderInUseError(f"{folder} is in use")
        for file in first_seen:
            with suppress(FileNotFoundError):
                file.delete()

    def _others(self, folder: StoragePath) -> dict[StoragePath, bytes]:
        others = {}
        for name in folder.entries():
            if name.startswith(LOCK) and name != self._file.name:
                with suppress(FileNotFoundError):
                    others[folder / name] = (folder / name).read_bytes()
        return others

    def release(self) -> None:
        self._is_released.set()
        self._renewing.join()
        with suppress(OSError):
            self._file.delete()

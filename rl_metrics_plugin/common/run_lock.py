"""Lets one process at a time write to a run's folder. A dead process holds no lock."""

import threading
import time
import uuid
from contextlib import suppress
from typing import Protocol

from filelock import FileLock, Timeout

from .storage import Place

LOCK = ".rl_metrics.lock"

_PROBE_WAIT_S = 0.5  # `is_locked` takes a local lock for a moment.
_RENEWAL_S = 4.0
_RENEWALS_TO_MISS = 4


class FolderInUseError(OSError):
    """Another process holds the folder's lock."""


class Lock(Protocol):
    def release(self) -> None: ...


def lock(folder: Place) -> Lock:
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


def is_locked(folder: Place) -> bool | None:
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

    def __init__(self, folder: Place) -> None:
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

    def _wait_for_others(self, folder: Place) -> None:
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

    def _others(self, folder: Place) -> dict[Place, bytes]:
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

"""What every command shares: its output, its errors, and the files that it may replace."""

import hashlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

import typer

from rl_metrics_plugin.cli.document import InputError
from rl_metrics_plugin.common.display import printable
from rl_metrics_plugin.common.storage import StoragePath

# SLURM can be told to send SIGUSR1 ahead of a time limit, and a closed terminal sends SIGHUP.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
_MOST_SIGNALS = 64  # That are read at once.


def say(text: object, *, err: bool = False) -> None:
    typer.echo(printable(str(text)), err=err)


def stamp_for(
    file: StoragePath,
    option: str,
    sources: Iterable[StoragePath],
    *,
    overwrite: bool,
    detail: str = "",
) -> str:
    """Return the text to put into `file` that marks its source. Raise if it must not be written."""
    resolved = sorted(str(source.resolve()) for source in sources)
    digest = hashlib.sha256(repr((resolved, detail)).encode()).hexdigest()
    stamp = f"rl_metrics_plugin source {digest[:16]}"
    if file.is_dir():
        raise InputError(f"{option} {file} is a folder. Give the name of a file")
    if not file.exists():
        return stamp
    if str(file.resolve()) in resolved or file.name.endswith(".pt"):
        raise InputError(
            f"{option} {file} would destroy the input or a checkpoint. Give another name"
        )
    if not overwrite and stamp.encode() not in file.read_bytes():
        raise InputError(
            f"{option} {file} exists, and this command has not made it from the same source. Give"
            " another name, or pass --overwrite"
        )
    return stamp


class Signals:
    """Within its block, a signal ends the process at once, until `defer` has been called."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._is_deferred = False
        self._before: dict[signal.Signals, Any] = {}
        # A signal may land in any of Ray's threads, and would not wake a sleeping main thread.
        self._wakeup_writer, self._wakeup_reader = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._wakeup_before: int | None = None

    @property
    def exit_status(self) -> int:
        assert self.received is not None
        return 128 + self.received

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.Signals[name] for name in _NAMES if hasattr(signal, name)]
            self._before = {number: signal.getsignal(number) for number in numbers}
            self._wakeup_before = signal.set_wakeup_fd(self._wakeup_writer.fileno())
        self._listen()
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self._wakeup_before is not None:
            signal.set_wakeup_fd(self._wakeup_before)
        self._wakeup_writer.close()
        self._wakeup_reader.close()

    def wait(self, seconds: float) -> None:
        """Sleep, but wake at once for a signal, since Ray exits soon after its processes die."""
        self._wakeup_reader.settimeout(seconds)
        with suppress(TimeoutError):
            self._wakeup_reader.recv(_MOST_SIGNALS)

    def defer(self) -> None:
        """From now on only note a signal. Call this after `ray.init`, which takes over SIGTERM."""
        self._is_deferred = True
        self._listen()

    def _listen(self) -> None:
        for number, handler in self._before.items():
            is_under_nohup = number.name == "SIGHUP" and handler == signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, self.handle)

    def handle(self, number: int, frame: object = None) -> None:
        self.received = self.received or signal.Signals(number)
        if not self._is_deferred:
            # An exception could land within an import, and come out as any other error.
            with suppress(OSError, RuntimeError):
                say(
                    f"{self.received.name} has interrupted the command before training began.",
                    err=True,
                )
            exit_now(self.exit_status)


def exit_now(status: int) -> NoReturn:
    """End this process without waiting for Ray, whose processes end with it.

    Those may have had the same signal, and a call to them could then hang or end with status 1.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, RuntimeError):
            stream.flush()
    os._exit(status)

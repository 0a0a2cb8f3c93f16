"""Lets a watchdog see into a run's Ray actors, also while they are stuck in a call.

Each actor has a sentinel, which puts its sightings into Ray's key-value store. Native code that
keeps the GIL stops that thread too. A signal then has `faulthandler` write the stacks to a file.
"""

import faulthandler
import functools
import json
import os
import re
import signal
import socket
import tempfile
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import ray
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_metrics_plugin.run.stalls.sentinel import (
    Frame,
    Sentinel,
    Sighting,
    ThreadStack,
)

_NAMESPACE = b"rl_metrics_plugin"
_DUMP_SIGNAL = getattr(signal, "SIGURG", None)  # A process with no handler for it ignores it.
_DUMP_WAIT_S = 0.3
_OTHER_NODE_TIMEOUT_S = 10
_RENEWAL_S = 60  # Ray may restart an actor under the same handle.
_DUMPED_THREAD = re.compile(r"hread (0x[0-9a-f]+).*\n((?:  .*\n)*)")
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')

_sentinels: dict[tuple[str, str], Sentinel] = {}  # That of this process, by its key and role.


class RayProcesses:
    """The actors that post their sightings under one `key`."""

    def __init__(self, key: str | None = None) -> None:
        self.key = key or uuid.uuid4().hex
        self._enrolled: dict[Any, float] = {}  # When each actor was last asked to post.

    def enrol(self, actors: Mapping[str, Any], period_s: float) -> None:
        """Have each actor start its sentinel before its next call. This does not wait for it."""
        now = time.monotonic()
        for role, actor in actors.items():
            if now - self._enrolled.get(actor, -_RENEWAL_S) >= _RENEWAL_S:
                self._enrolled[actor] = now
                _tell(actor, functools.partial(post_sightings, self.key, role, period_s))
        self._enrolled = {actor: self._enrolled[actor] for actor in actors.values()}

    def sightings(self) -> list[Sighting]:
        if not ray.is_initialized():
            return []
        keys = internal_kv._internal_kv_list(self.key, namespace=_NAMESPACE)
        posted = (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in sorted(keys))
        return [Sighting.from_plain(json.loads(each)) for each in posted if each]

    def stacks_of_silent(self, last: Sighting) -> list[ThreadStack]:
        with suppress(OSError, StopIteration, ray.exceptions.RayError):
            if last.host == socket.gethostname():
                return _dumped_stacks(last)
            nodes = (each for each in ray.nodes() if each["Alive"])
            node = next(each for each in nodes if each["NodeManagerHostname"] == last.host)
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            task: Any = ray.remote(_dumped_stacks).options(num_cpus=0, scheduling_strategy=there)
            return list(ray.get(task.remote(last), timeout=_OTHER_NODE_TIMEOUT_S))
        return []

    def close(self) -> None:
        if ray.is_initialized():
            for actor in self._enrolled:
                _tell(actor, stop_posting)
            internal_kv._internal_kv_del(self.key, del_by_prefix=True, namespace=_NAMESPACE)
        self._enrolled = {}


def _tell(actor: Any, function: Any) -> None:
    actor.__ray_call__.options(num_returns=0).remote(function)


def post_sightings(key: str, role: str, period_s: float, actor: object = None) -> None:
    """Start the sentinel of this process, in the place of any for another run."""

    def post(sighting: Sighting) -> None:
        if ray.is_initialized():
            internal_kv._internal_kv_put(
                f"{key}/{role}", json.dumps(sighting), namespace=_NAMESPACE
            )

    if (key, role) not in _sentinels:
        stop_posting()
        _sentinels[key, role] = Sentinel(role, period_s, post, _dump_file().fileno())


def stop_posting(actor: object = None) -> None:
    while _sentinels:
        _, sentinel = _sentinels.popitem()
        sentinel.stop()


@functools.cache
def _dump_file() -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as the process.
    if _DUMP_SIGNAL:
        faulthandler.register(_DUMP_SIGNAL, file, chain=True)
    return file


def _dumped_stacks(last: Sighting) -> list[ThreadStack]:
    """Signal a process of this machine, and read what it writes. That needs Linux's `/proc`."""
    file = Path(f"/proc/{last.pid}/fd/{last.dump_descriptor}")
    if not (_DUMP_SIGNAL and file.is_file()):
        return []
    earlier_size = file.stat().st_size
    os.kill(last.pid, _DUMP_SIGNAL)
    time.sleep(_DUMP_WAIT_S)
    with file.open(errors="replace") as opened:
        opened.seek(earlier_size)
        dumped = opened.read(2**20)
    names = {thread.ident: thread.name for thread in last.threads}
    stacks = []
    for ident, lines in _DUMPED_THREAD.findall(dumped):
        frames = [Frame(path, int(line), name) for path, line, name in _DUMPED_FRAME.findall(lines)]
        if not any(frame.file.endswith("stalls/sentinel.py") for frame in frames):
            stacks.append(ThreadStack(names.get(int(ident, 16), ident), int(ident, 16), frames))
    return stacks

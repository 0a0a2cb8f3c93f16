"""A thread that looks at the stacks of its own process, to see whether training is under way.

A stack alone cannot tell a slow environment from a hung one: both are nearly always in `step`. So
the sentinel keeps the frame of that call, and sees whether it is still the same one.
"""

import atexit
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.threads import reading_other_stacks

THREAD_PREFIX = "rl-metrics"  # Threads with such names are no part of training.
SAMPLES_PER_SIGHTING = 5

_LONGEST_WAIT_S = 2
_LONGEST_TICK_S = 1  # Beyond the period. A longer one means that the whole process was suspended.


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class ThreadStack(NamedTuple):
    name: str
    ident: int
    frames: list[Frame]  # The innermost first.
    step_s: float = 0  # How long its current call of an environment's `step` or `reset` has lasted.


class Sighting(NamedTuple):
    """What one process is doing. It is sent between processes as JSON."""

    role: str  # Such as "sampler 2".
    number: int  # It stays the same while the process cannot run its sentinel.
    quiet_s: float  # Since an environment's step began, or a network's forward pass moved on.
    host: str
    pid: int
    dump_descriptor: int | None  # Of the file to which a signal makes the process write its stacks.
    threads: list[ThreadStack]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Sighting":
        sighting = cls(*plain)
        threads = [
            ThreadStack(name, ident, [Frame(*frame) for frame in frames], step_s)
            for name, ident, frames, step_s in sighting.threads
        ]
        return sighting._replace(threads=threads)


class AwakeClock:
    """Counts the seconds in which it has been read regularly, and so none of a suspension."""

    def __init__(self, period_s: float) -> None:
        self._longest_tick_s = period_s + _LONGEST_TICK_S
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, self._longest_tick_s)
        self._read_at = now
        return self._seconds


class Sentinel:
    """Samples the stacks every `period_s`, and after every few samples calls `on_sighting`."""

    def __init__(
        self,
        role: str,
        period_s: float,
        on_sighting: Callable[[Sighting], None],
        dump_descriptor: int | None = None,
    ) -> None:
        self._role = role
        self._period_s = period_s
        self._on_sighting = on_sighting
        self._dump_descriptor = dump_descriptor
        self._clock = AwakeClock(period_s)
        self._moved_at = 0.0
        self._steps: dict[int, tuple[FrameType, float]] = {}  # By thread, with when it was new.
        self._forward_places: dict[int, list[Frame]] = {}
        self._has_begun = threading.Event()
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, name=f"{THREAD_PREFIX}-watchdog", daemon=True
        )
        self._thread.start()
        self._has_begun.wait(_LONGEST_WAIT_S)  # The process may freeze in its very next call.
        atexit.register(self.stop)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._is_stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_LONGEST_WAIT_S)

    def _run(self) -> None:
        faults = Faults()
        for number in itertools.count():
            with faults.guard("A stall may go unnoticed"):
                now = self._clock()
                threads = self._sample(now)
                if number % SAMPLES_PER_SIGHTING == 0:
                    process = socket.gethostname(), os.getpid(), self._dump_descriptor
                    quiet_s = now - self._moved_at
                    self._on_sighting(Sighting(self._role, number, quiet_s, *process, threads))
            self._has_begun.set()
            if self._is_stopped.wait(self._period_s):
                break
        self._steps = {}

    def _sample(self, now: float) -> list[ThreadStack]:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        steps = {}
        forward_places = {}
        threads = []
        with reading_other_stacks():
            stacks = {ident: _walk(frame) for ident, frame in sys._current_frames().items()}
        for ident, (frames, step) in stacks.items():
            name = names.get(ident, "")
            if name.startswith(THREAD_PREFIX):
                continue
            if step is not None:
                known = self._steps.get(ident)
                steps[ident] = known if known and known[0] is step else (step, now)
            if places := [frame for frame in frames if frame.function == "forward"]:
                forward_places[ident] = places
            step_s = now - steps[ident][1] if step else 0
            threads.append(ThreadStack(name, ident, frames, step_s))
        if steps != self._steps or forward_places != self._forward_places:
            self._moved_at = now
        self._steps = steps
        self._forward_places = forward_places
        return threads


def _walk(innermost: FrameType) -> tuple[list[Frame], FrameType | None]:
    """Return a thread's frames, and its outermost call of an environment's `step` or `reset`."""
    frames = []
    step = None
    frame: FrameType | None = innermost
    while frame is not None:
        code = frame.f_code
        frames.append(Frame(code.co_filename, frame.f_lineno or 0, code.co_name))
        # The `step` of a trainable or of a learner's thread takes no action.
        takes_action = code.co_name == "step" and code.co_argcount > 1
        if takes_action or code.co_name == "reset":
            step = frame
        frame = frame.f_back
    return frames, step

"""Merges alerts on one topic, and delivers them in a thread, so that training never waits."""

import atexit
import dataclasses
import math
import threading
import time
from collections import deque
from collections.abc import Hashable, Sequence

from rl_metrics_plugin.common.display import counted, listed
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.loggers.alerts.receivers import Receiver
from rl_metrics_plugin.metrics.record import Event

# After each message on a topic, further alerts on it are collected for this long.
PAUSES_S = (60, 600, 3600, 6 * 3600)

_WAIT_AT_EXIT_S = 10
_MOST_NAMED = 10


@dataclasses.dataclass
class _Topic:
    messages: int = 0
    next_message_at: float = -math.inf
    waiting: list[Event] = dataclasses.field(default_factory=list)
    runs: set[str] = dataclasses.field(default_factory=set)  # Those that a message has named.


class Outbox:
    """The first alert on a topic goes out at once. Later ones wait, and go out as one message."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._faults = Faults()
        self._changed = threading.Condition()
        self._topics: dict[Hashable, _Topic] = {}
        self._ready: deque[Event] = deque()  # The first is being delivered.
        self._thread = threading.Thread(target=self._work, name="rl-metrics-alerts", daemon=True)

    def open(self) -> None:
        with self._changed:
            if self._thread.ident is None:
                self._thread.start()
                atexit.register(self.flush)

    def put(self, topic: Hashable, alert: Event) -> None:
        self.open()
        with self._changed:
            self._topics.setdefault(topic, _Topic()).waiting.append(alert)
            self._release(time.monotonic())

    def release_all(self) -> None:
        """Send what is waiting, without the rest of its pause."""
        with self._changed:
            self._release(math.inf)

    def release_repeats_of(self, run: str) -> None:
        """Send what is waiting on the topics that this run has raised more than once."""
        with self._changed:
            for topic in self._topics.values():
                if run in topic.runs and any(alert.run == run for alert in topic.waiting):
                    topic.next_message_at = -math.inf
            self._release(time.monotonic())

    def wait(self, seconds: float) -> bool:
        """Return whether all that was released has been delivered within this time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._ready, seconds)

    def flush(self) -> None:
        """Deliver what is left before the process ends, but do not wait long for the receiver."""
        self.release_all()
        if not self.wait(_WAIT_AT_EXIT_S):
            self._warn(f"the receiver has not answered within {_WAIT_AT_EXIT_S} s")

    def _release(self, due_by: float) -> None:
        for topic in self._topics.values():
            if topic.waiting and topic.next_message_at <= due_by:
                self._ready.append(_merged(topic.waiting))
                topic.runs.update(alert.run for alert in topic.waiting)
                topic.waiting = []
                pause = PAUSES_S[min(topic.messages, len(PAUSES_S) - 1)]
                topic.next_message_at = time.monotonic() + pause
                topic.messages += 1
        self._changed.notify_all()

    def _work(self) -> None:
        while True:
            alert = self._next()
            try:
                self._receiver(alert)
            except (Exception, SystemExit) as error:  # The receiver may be the user's code.
                self._warn(f"{type(error).__name__}: {error}")
            with self._changed:
                self._ready.popleft()
                self._changed.notify_all()

    def _next(self) -> Event:
        with self._changed:
            while not self._ready:
                times = [each.next_message_at for each in self._topics.values() if each.waiting]
                self._changed.wait(min(times) - time.monotonic() if times else None)
                self._release(time.monotonic())
            return self._ready[0]

    def _warn(self, cause: str) -> None:
        self._faults.report(f"An alert is not delivered. Cause: {cause}", key="any")


def _merged(alerts: Sequence[Event]) -> Event:
    first = alerts[0]
    if len(alerts) == 1:
        return first
    runs = list(dict.fromkeys(alert.run for alert in alerts))
    if len(runs) == len(alerts):
        heading = f"{first.name}, in {len(runs):,} more runs"
    else:
        heading = f"{first.name}, {len(alerts):,} more times in {counted(len(runs), 'run')}"
    text = f"{heading}\n{listed(runs, _MOST_NAMED)}.\nThe first of them is {first.text}"
    return dataclasses.replace(first, text=text)

"""Runs the watchdog of an attached run, in a thread of the process that trains."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.run.stalls.sentinel import Sentinel, Sighting, ThreadStack
from rl_metrics_plugin.run.stalls.watchdog import Watchdog, sampling_period_s

if TYPE_CHECKING:
    from rl_metrics_plugin.integrations.ray_processes import RayProcesses


class RankStore(NamedTuple):
    """Where the ranks of a distributed loop leave their sightings for rank 0."""

    store: Any  # A `torch.distributed.Store`.
    rank: int
    size: int

    def post(self, sighting: Sighting) -> None:
        with suppress(RuntimeError):  # Rank 0 holds the store, and may have ended.
            self.store.set(f"sighting/{self.rank}", json.dumps(sighting))

    def of_other_ranks(self) -> list[Sighting]:
        keys = [f"sighting/{rank}" for rank in range(1, self.size)]
        posted = (self.store.get(key) for key in keys if self.store.check([key]))
        return [Sighting.from_plain(json.loads(each)) for each in posted]


class AttachedWatchdog:
    """Calls `on_event` from its own thread. It does nothing outside of `start` and `stop`."""

    def __init__(self, timeout_s: float | None, on_event: Callable[[Event], None]) -> None:
        self._period_s = sampling_period_s(timeout_s)
        self._on_event = on_event
        self._watchdog = Watchdog(timeout_s, self)
        self._sentinel: Sentinel | None = None
        self._own: list[Sighting] = []
        self._actors: RayProcesses | None = None
        self._ranks: RankStore | None = None
        self._training_thread: threading.Thread | None = None

    def start(self, ranks: RankStore | None = None) -> None:
        """Say that the calling thread trains from now on."""
        self._ranks = ranks
        self._training_thread = threading.current_thread()
        self._watchdog.excuse()
        if self._sentinel is None:
            role = f"rank {ranks.rank}" if ranks else "the training process"
            on_sighting = ranks.post if ranks and ranks.rank else self._check
            self._sentinel = Sentinel(role, self._period_s, on_sighting)

    def pause(self) -> None:
        """Say that no training is expected for now, as between two calls of `train`."""
        self._training_thread = None

    def enrol(self, actors: Mapping[str, Any]) -> None:
        if actors and self._actors is None:
            from rl_metrics_plugin.integrations.ray_processes import RayProcesses

            self._actors = RayProcesses()
        if self._actors:
            self._actors.enrol(actors, self._period_s)

    def note_result(self, step: int | None) -> None:
        self._watchdog.note_result(step)

    def _check(self, own: Sighting) -> None:
        self._own = [own]
        training = self._training_thread
        # At Python's own prompt, the main thread has no frame.
        if training is None or all(each.ident != training.ident for each in own.threads):
            self._watchdog.excuse()
        elif event := self._watchdog.check():
            self._on_event(event)

    def sightings(self) -> Sequence[Sighting]:
        actors = self._actors.sightings() if self._actors else []
        return [*self._own, *actors, *(self._ranks.of_other_ranks() if self._ranks else ())]

    def stacks_of_silent(self, last: Sighting) -> list[ThreadStack]:
        return self._actors.stacks_of_silent(last) if self._actors else []

    def stop(self) -> None:
        if self._sentinel:
            self._sentinel.stop()
        if self._actors:
            self._actors.close()
        self._ranks = None

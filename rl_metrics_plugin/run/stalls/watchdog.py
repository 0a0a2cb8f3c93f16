"""Decides from a run's results and from the sightings of its processes whether it has stalled."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from rl_metrics_plugin.common.display import as_duration
from rl_metrics_plugin.metrics.record import Event
from rl_metrics_plugin.run.stalls import places
from rl_metrics_plugin.run.stalls.sentinel import (
    SAMPLES_PER_SIGHTING,
    AwakeClock,
    Sighting,
    ThreadStack,
)

STALL = "stall"
SHORTEST_LIMIT_S = 60
PAUSES_TO_A_STALL = 5  # Times the longest pause that the run has come back from.

_LIMIT_BEFORE_FIRST_RESULT_S = 120
_LONGEST_EXCUSED_S = 3600  # For an evaluation or a compilation in which nothing is seen to move.
_LONGEST_PERIOD_S = 0.5
_SAMPLES_PER_LIMIT = 50
_ADVICE = (
    "Look first at a call that has lasted as long as the stall, since the others wait for it."
    " The run is left as it is."
)


def sampling_period_s(timeout_s: float | None) -> float:
    return min((timeout_s or SHORTEST_LIMIT_S) / _SAMPLES_PER_LIMIT, _LONGEST_PERIOD_S)


class Processes(Protocol):
    """Reaches the processes of one run."""

    def sightings(self) -> Sequence[Sighting]:
        """Return the latest sighting of each."""

    def stacks_of_silent(self, last: Sighting) -> list[ThreadStack]:
        """Return the stacks of a process that can run no Python, or none if that fails too."""


class Watchdog:
    """Call `check` regularly, and `note_result` for each result.

    A run has stalled if for the whole limit it has had no result, begun no step of an environment
    and moved on in no forward pass. So it has if a single step has lasted that long.
    """

    def __init__(
        self,
        timeout_s: float | None,
        processes: Processes,
        step: int = 0,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._timeout_s = timeout_s
        self._processes = processes
        self._step = step
        self._sighting_period_s = SAMPLES_PER_SIGHTING * sampling_period_s(timeout_s)
        self._clock = clock or AwakeClock(self._sighting_period_s)
        self._progress_at = self._looked_at = self._clock()
        self._has_result = False
        self._longest_pause_s = 0.0
        self._stalled_since: float | None = None
        self._heard: dict[str, tuple[int, float]] = {}  # By role: a sighting's number, and when.
        self._excused_step_s = 0.0  # Of a step in which a debugger has been open.
        self._busy_since = math.inf  # When excused work was first seen, with no progress since.

    @property
    def limit_s(self) -> float:
        least = SHORTEST_LIMIT_S if self._has_result else _LIMIT_BEFORE_FIRST_RESULT_S
        return self._timeout_s or max(least, PAUSES_TO_A_STALL * self._longest_pause_s)

    def note_result(self, step: int | None) -> None:
        now = self._clock()
        if self._has_result:  # A slow start says nothing of the pace.
            self._longest_pause_s = max(self._longest_pause_s, now - self._progress_at)
        self._progress_at = now
        self._busy_since = math.inf
        self._has_result = True
        self._step = self._step if step is None else step

    def excuse(self) -> None:
        """Say that the time up to now was no pause, as that between two calls of `train`."""
        self._progress_at = self._clock()

    def check(self) -> Event | None:
        """Return an event when a stall begins, and when it ends."""
        now = self._clock()
        if not self._is_time_to_look(now):
            return None
        self._looked_at = now
        sightings = self._hear(now)
        stall = self._stall_in(sightings, now)
        if stall and self._stalled_since is None:
            self._stalled_since = now - self.limit_s
            return stall
        if stall or self._stalled_since is None:
            return None
        seconds = now - self._stalled_since
        self._stalled_since = None
        self._longest_pause_s = max(self._longest_pause_s, seconds)
        text = f"The run goes on, after a stall of about {as_duration(seconds)}."
        return Event("recovery", STALL, self._step, text, "info")

    def _is_time_to_look(self, now: float) -> bool:
        """Each look asks all processes, so a run whose results come in time gets few."""
        shortest_limit_s = self._timeout_s or SHORTEST_LIMIT_S
        is_suspect = (
            now - self._progress_at > shortest_limit_s / 4 or self._stalled_since is not None
        )
        interval_s = self._sighting_period_s if is_suspect else shortest_limit_s
        return now - self._looked_at >= interval_s

    def _hear(self, now: float) -> Sequence[Sighting]:
        sightings = self._processes.sightings()
        for each in sightings:
            if self._heard.get(each.role, (None,))[0] != each.number:
                self._heard[each.role] = each.number, now
                if each.quiet_s < now - self._progress_at:
                    self._progress_at = now - each.quiet_s
                    self._busy_since = math.inf
        return sightings

    def _stall_in(self, sightings: Sequence[Sighting], now: float) -> Event | None:
        quiet_s = now - self._progress_at
        silent = [each.role for each in sightings if self._is_silent(each, now)]
        answering = [each for each in sightings if each.role not in silent]
        if any(places.is_with_developer(each.threads) for each in answering):
            self._excuse_developer(answering)
            return None
        step_s = max(map(places.longest_step_s, answering), default=0)
        if step_s < self._excused_step_s:  # That call has returned.
            self._excused_step_s = 0
        is_in_one_step = step_s - self._excused_step_s >= self.limit_s
        is_excused = not silent and self._excuses_work(answering, now)
        if not is_in_one_step and (is_excused or quiet_s < self.limit_s):
            return None

        if self._stalled_since is None:
            stacks_of = self._processes.stacks_of_silent
            frozen = [
                each._replace(threads=stacks_of(each)) for each in sightings if each.role in silent
            ]
            if any(places.is_with_developer(each.threads) for each in frozen):
                self._excuse_developer(answering)  # Some debuggers suspend all threads.
                return None
            sightings = [*frozen, *answering]
        seen = (
            f"The run has made no progress for {as_duration(quiet_s)}."
            if quiet_s >= self.limit_s / 2
            else f"One step of an environment has lasted {as_duration(step_s)}."
        )
        where = places.describe(sightings, silent)
        seen = "\n".join(
            [f"{seen} Its last result was at step {self._step:,}. It waits here:", *where]
        )
        return Event(
            "stall", STALL, self._step, f"{seen}\n{_ADVICE}", "error", seen=seen, advice=_ADVICE
        )

    def _excuses_work(self, sightings: Sequence[Sighting], now: float) -> bool:
        """Take an evaluation or a compilation for progress, unless it seems never to end."""
        fresh = [each for each in sightings if self._heard[each.role][1] == now]
        if not any(places.is_evaluating_or_compiling(each.threads) for each in fresh):
            return False
        self._busy_since = min(self._busy_since, now)
        if now - self._busy_since > _LONGEST_EXCUSED_S:
            return False
        self.excuse()
        return True

    def _is_silent(self, sighting: Sighting, now: float) -> bool:
        return now - self._heard[sighting.role][1] >= max(
            self.limit_s / 2, 2 * self._sighting_period_s
        )

    def _excuse_developer(self, sightings: Sequence[Sighting]) -> None:
        self.excuse()
        self._excused_step_s = max(map(places.longest_step_s, sightings), default=0)

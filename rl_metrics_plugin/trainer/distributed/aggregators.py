"""Actors that join a shard's pieces into one, off the learner's path.

A tower can do that itself. So it does, for as long as no aggregator is in service.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

from rl_metrics_plugin.common.faults import Faults

from ..data.queues import Fragments, FragmentSlice, join
from . import actors

_PATIENCE_S = 60


@ray.remote(num_cpus=1, max_restarts=-1)
class AggregatorActor:
    def join(self, policy: str, pieces: Sequence[FragmentSlice]) -> tuple[None, Fragments | None]:
        """The first value only tells that the second is there."""
        joined = join(pieces, policy, actors.fetch)
        return None, None if joined is None else {policy: joined}

    def ping(self) -> None:
        """Returns once the actor is up."""


class Job(NamedTuple):
    pieces: list[FragmentSlice]
    actor: Any = None
    done: Any = None
    joined: Any = None

    @property
    def is_over(self) -> bool:
        return self.done is None or bool(ray.wait([self.done], timeout=0)[0])


class Aggregators:
    def __init__(self, count: int) -> None:
        self._actors = [AggregatorActor.remote() for _ in range(count)]  # type: ignore[attr-defined]
        self._in_service: deque[actors.Actor] = deque()
        self._out = {actor: (actor.ping.remote(), time.monotonic()) for actor in self._actors}
        self._faults = Faults()

    def start(self, policy: str, shard: list[FragmentSlice]) -> Job:
        self._call_back()
        if not self._in_service or not shard:
            return Job(shard)
        self._in_service.rotate()
        actor = self._in_service[0]
        returned: Any = actor.join.options(num_returns=2).remote(policy, shard)
        return Job(shard, actor, *returned)

    def finish(self, job: Job) -> list[FragmentSlice]:
        """The job's columns: as one piece, or if that has failed, as they were."""
        if job.actor not in self._in_service:
            return job.pieces
        try:
            ray.get(job.done, timeout=_PATIENCE_S)
        except ray.exceptions.RayError as error:
            self._faults.report_error("Towers do an aggregator's work until it is back", error)
            self._in_service.remove(job.actor)
            self._out[job.actor] = job.actor.ping.remote(), time.monotonic()
            return job.pieces
        return [FragmentSlice.of(job.joined, job.pieces)]

    def _call_back(self) -> None:
        for actor, (ping, since) in list(self._out.items()):
            if ray.wait([ping], timeout=0)[0]:
                try:
                    ray.get(ping)
                    self._in_service.append(actor)
                    del self._out[actor]
                except ray.exceptions.RayError:  # It is still restarting.
                    self._out[actor] = actor.ping.remote(), since
            elif time.monotonic() - since > _PATIENCE_S:
                self._faults.report("An aggregator has not started. Is a CPU free for it?")

    def close(self) -> None:
        ended, self._actors = self._actors, []
        actors.end(ended, politely=False)

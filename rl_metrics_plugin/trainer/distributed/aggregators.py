"""Runs aggregators: actors that join a shard's fragment slices, so the learner does not have to.

A shard is the part of a batch that one tower (a learner replica) trains on. A tower can join the
slices itself, and does so whenever no aggregator is in service.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

from rl_metrics_plugin.common.faults import Faults

from ..config import Config
from ..data.queues import Fragments, FragmentSlice, join
from . import actors, resources

_TIMEOUT_S = 60


@ray.remote(num_cpus=1, max_restarts=-1)
class AggregatorActor:
    """Joins fragment slices in a process of its own."""

    def join(self, policy: str, slices: Sequence[FragmentSlice]) -> tuple[None, Fragments | None]:
        """Return (None, joined fragments). The None signals completion without a data transfer."""
        joined = join(slices, policy, actors.fetch)
        return None, None if joined is None else {policy: joined}

    def ping(self) -> None:
        """Return once the actor is up."""


class Job(NamedTuple):
    """Tracks the joining of one shard. `actor` is None if no aggregator took the shard."""

    pieces: list[FragmentSlice]
    actor: Any = None
    done: Any = None
    joined: Any = None

    @property
    def is_over(self) -> bool:
        return self.done is None or bool(ray.wait([self.done], timeout=0)[0])


class Aggregators:
    """Hands shards to the aggregators in turn, and takes a failed aggregator out of service."""

    def __init__(self, config: Config) -> None:
        kind: Any = AggregatorActor
        self._actors = [
            kind.options(**resources.placement(config, "aggregator", index)).remote()
            for index in range(config.num_aggregation_workers)
        ]
        self._in_service: deque[actors.Actor] = deque()
        self._out = {actor: (actor.ping.remote(), time.monotonic()) for actor in self._actors}
        self._faults = Faults()

    def start(self, policy: str, shard: list[FragmentSlice]) -> Job:
        """Start joining `shard` on the next aggregator, if one is in service."""
        self._readmit_actors()
        if not self._in_service or not shard:
            return Job(shard)
        self._in_service.rotate()
        actor = self._in_service[0]
        returned: Any = actor.join.options(num_returns=2).remote(policy, shard)
        return Job(shard, actor, *returned)

    def finish(self, job: Job) -> list[FragmentSlice]:
        """Wait for the job, and return its columns as one slice, or unjoined if joining failed."""
        if job.actor not in self._in_service:
            return job.pieces
        try:
            ray.get(job.done, timeout=_TIMEOUT_S)
        except ray.exceptions.RayError as error:
            self._faults.report_error("Towers do an aggregator's work until it is back", error)
            self._in_service.remove(job.actor)
            self._out[job.actor] = job.actor.ping.remote(), time.monotonic()
            return job.pieces
        return [FragmentSlice.of(job.joined, job.pieces)]

    def _readmit_actors(self) -> None:
        """Put each out-of-service aggregator that has answered its ping into service."""
        for actor, (ping, since) in list(self._out.items()):
            if ray.wait([ping], timeout=0)[0]:
                try:
                    ray.get(ping)
                    self._in_service.append(actor)
                    del self._out[actor]
                except ray.exceptions.RayError:  # The actor is still restarting.
                    self._out[actor] = actor.ping.remote(), since
            elif time.monotonic() - since > _TIMEOUT_S:
                self._faults.report("An aggregator has not started. Is a CPU free for it?")

    def close(self) -> None:
        ended, self._actors = self._actors, []
        actors.end(ended, politely=False)

"""Turns the samplers' fragments into train batches, and loads the batches onto the towers.

A tower is one replica of the learner, on one device. Each tower trains on one shard of a batch. A
sequence is one agent in one environment, and an epoch is one pass over a batch.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.distributed.resources import Actor, end_actors, fetch, placement
from rl_metrics_plugin.trainer.distributed.sampler_pool import SamplerPool
from rl_metrics_plugin.trainer.distributed.tower_pool import TowerPool
from rl_metrics_plugin.trainer.learning.tower import Tower
from rl_metrics_plugin.trainer.progress import Iteration, Progress
from rl_metrics_plugin.trainer.sampling.batches import (
    EpochScheduler,
    Fragments,
    FragmentSlice,
    ReplayBuffer,
    SequenceQueue,
    join,
)
from rl_metrics_plugin.trainer.sampling.sampler import Sample

_TIMEOUT_S = 60


class Job(NamedTuple):
    """Tracks the joining of one shard. `actor` is None if no aggregator took the shard."""

    pieces: list[FragmentSlice]
    actor: Any = None
    done: Any = None
    joined: Any = None

    @property
    def is_over(self) -> bool:
        return self.done is None or bool(ray.wait([self.done], timeout=0)[0])


@dataclass
class PlannedBatch:
    """Tracks one train batch, from its planning to its last epoch."""

    number: int
    policy: str
    new_steps: float
    shards: list[Job]  # One per tower. Emptied once the shards are sent to the towers.
    epochs: int = 0  # Epochs started on this batch.


class Aggregators:
    """Hands shards to the aggregators in turn, and takes a failed aggregator out of service."""

    def __init__(self, config: Config) -> None:
        kind: Any = AggregatorActor
        self._actors = [
            kind.options(**placement(config, "aggregator", index)).remote()
            for index in range(config.num_aggregation_workers)
        ]
        self._in_service: deque[Actor] = deque()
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
        """Wait for the job, and return its sequences joined, or as they are if that failed."""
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

    def actors(self) -> dict[str, Actor]:
        return {f"aggregator {number}": actor for number, actor in enumerate(self._actors)}

    def close(self) -> None:
        ended = self._actors
        self._actors = []
        end_actors(ended, politely=False)


@dataclass(frozen=True)
class Parts:
    """Holds the samplers, aggregators and towers that a `BatchFeed` connects."""

    samplers: SamplerPool
    aggregators: Aggregators
    towers: TowerPool


class BatchFeed:
    """Supplies the batch for each update. Every batch belongs to one policy.

    A tower stack is room on the towers for one batch. A batch occupies a stack from when it is
    loaded until its last epoch.
    """

    def __init__(
        self, config: Config, policies: Sequence[str], parts: Parts, progress: Progress, seed: int
    ) -> None:
        self._config = config
        self._parts = parts
        self._progress = progress
        self._queues = {policy: SequenceQueue() for policy in policies}
        self._replays = {
            policy: ReplayBuffer(
                config.replay_proportion, config.replay_buffer_num_slots, seed + index
            )
            for index, policy in enumerate(policies)
        }
        self._numbers = itertools.count()
        self._waiting: deque[PlannedBatch] = deque()
        self._epochs: EpochScheduler[PlannedBatch] = EpochScheduler(
            config.minibatch_buffer_size, config.num_epochs
        )
        self._free_stacks = config.tower_stacks
        self._uncounted: list[Sample] = []  # Those that were collected early.

    def next(self, iteration: Iteration) -> PlannedBatch:
        """Return the batch for the next update, with this epoch already counted in `passes`."""
        if len(self._waiting) < self._config.learner_queue_size:
            self._collect(iteration, wait=False)  # Collecting also requests more samples.
        batch, _ = self._epochs.next(lambda: self._new_batch(iteration))
        if self._config.num_gpus and not (self._waiting or self._config.learner_queue_size):
            self._collect_early()
        self._load()
        batch.epochs += 1
        if batch.epochs == self._config.num_epochs:
            self._free_stacks += 1
        return batch

    def needs_weights_after(self, batch: PlannedBatch) -> bool:
        """Whether a sampler may be asked for a sample before the next epoch has ended."""
        config = self._config
        goes_on = batch.epochs < config.num_epochs and config.minibatch_buffer_size == 1
        return not goes_on or config.learner_queue_size > 0

    def _new_batch(self, iteration: Iteration) -> PlannedBatch:
        """Wait for the next unused batch, load it, and count its steps in `iteration`."""
        start = last_progress = time.perf_counter()
        if self._uncounted:
            for sample in self._uncounted:
                self._progress.add_sample(sample, iteration)
            self._uncounted = []
            self._parts.samplers.renew()
        while not self._waiting:
            if self._collect(iteration, wait=True):
                last_progress = time.perf_counter()
            elif time.perf_counter() - last_progress > self._config.learner_queue_timeout:
                raise TimeoutError(
                    f"The learner is starved: for {self._config.learner_queue_timeout:g} s the"
                    f" samplers have sent no step of {', '.join(self._queues)}. Check"
                    " policies_to_train and policy_mapping_fn."
                )
        self._load(needed=self._waiting[0])
        iteration.learner_wait_s += time.perf_counter() - start
        batch = self._waiting.popleft()
        iteration.trained_steps += batch.new_steps
        return batch

    def _load(self, needed: PlannedBatch | None = None) -> None:
        """Send waiting batches to the towers, in order, while tower stacks are free.

        Only the `needed` batch is worth waiting for an aggregator.
        """
        for batch in self._waiting:
            if batch.shards and self._free_stacks:
                if batch is not needed and not all(job.is_over for job in batch.shards):
                    return
                shards = list(map(self._parts.aggregators.finish, batch.shards))
                batch.shards = []
                self._parts.towers.send(
                    Tower.load, [(batch.number, batch.policy, s) for s in shards]
                )
                self._free_stacks -= 1

    def _collect(self, iteration: Iteration, *, wait: bool) -> bool:
        """Queue the samples that are ready, and return whether any has a step to train on."""
        trainable = False
        for sample, fragments in self._parts.samplers.collect(wait=wait):
            self._progress.add_sample(sample, iteration)
            trainable |= any(steps.any() for steps in sample.sequence_steps.values())
            self._queue(sample, fragments)
        return trainable

    def _collect_early(self) -> None:
        """Let the next batch load during this one's updates.

        Its steps are counted, and its successor is asked for, only when it is needed. So the run
        learns exactly what it would without this.
        """
        for sample, fragments in self._parts.samplers.collect_early():
            self._uncounted.append(sample)
            self._queue(sample, fragments)

    def _queue(self, sample: Sample, fragments: Any) -> None:
        for policy, steps in sample.sequence_steps.items():
            for fragment_slice in self._replays[policy].mix(FragmentSlice(fragments, steps)):
                self._queues[policy].put(fragment_slice)
            self._plan(policy)

    def _plan(self, policy: str) -> None:
        """Cut the policy's queued sequences into batches, and start aggregating their shards."""
        queue = self._queues[policy]
        sequences = self._config.sequences_per_batch
        while queue.sequences >= sequences:
            shards = queue.take_shards(sequences, self._config.num_towers)
            slices = [part for shard in shards for part in shard]
            if any(part.steps.any() for part in slices):  # Skip if only resets or absent agents.
                new_steps = sum(float(part.steps.sum()) for part in slices if part.fresh)
                jobs = [self._parts.aggregators.start(policy, shard) for shard in shards]
                self._waiting.append(PlannedBatch(next(self._numbers), policy, new_steps, jobs))


@ray.remote(num_cpus=1, max_restarts=-1)
class AggregatorActor:
    """Joins fragment slices in a process of its own."""

    def join(self, policy: str, slices: Sequence[FragmentSlice]) -> tuple[None, Fragments | None]:
        """Return (None, joined fragments). The None signals completion without a data transfer."""
        joined = join(slices, policy, fetch)
        return None, None if joined is None else {policy: joined}

    def ping(self) -> None:
        """Return once the actor is up."""

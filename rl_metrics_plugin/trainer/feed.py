"""Turns the samplers' fragments into train batches, and loads the batches onto the towers.

A tower is one replica of the learner, on one device. Each tower trains on one shard of a batch. A
column is one agent in one environment, and an epoch is one pass over a batch.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from .config import Config
from .data.queues import ColumnQueue, EpochScheduler, FragmentSlice, ReplayBuffer
from .distributed.aggregators import Aggregators, Job
from .distributed.sampler_pool import SamplerPool
from .distributed.tower_pool import TowerPool
from .learning.tower import Tower
from .progress import Iteration, Progress


@dataclass
class Batch:
    """Tracks one train batch, from its planning to its last epoch."""

    number: int
    policy: str
    new_steps: float
    shards: list[Job]  # One per tower. Emptied once the shards are sent to the towers.
    epochs: int = 0  # Epochs started on this batch.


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
        self._config, self._parts, self._progress = config, parts, progress
        self._queues = {policy: ColumnQueue() for policy in policies}
        self._replays = {
            policy: ReplayBuffer(
                config.replay_proportion, config.replay_buffer_num_slots, seed + index
            )
            for index, policy in enumerate(policies)
        }
        self._numbers = itertools.count()
        self._waiting: deque[Batch] = deque()
        self._epochs: EpochScheduler[Batch] = EpochScheduler(
            config.minibatch_buffer_size, config.num_epochs
        )
        self._free_stacks = config.tower_stacks

    def next(self, iteration: Iteration) -> Batch:
        """Return the batch for the next update, with this epoch already counted in `passes`."""
        if len(self._waiting) < self._config.learner_queue_size:
            self._collect(iteration, wait=False)  # Collecting also requests more samples.
        batch, _ = self._epochs.next(lambda: self._new_batch(iteration))
        self._load()
        batch.epochs += 1
        self._free_stacks += batch.epochs == self._config.num_epochs
        return batch

    def _new_batch(self, iteration: Iteration) -> Batch:
        """Wait for the next unused batch, load it, and count its steps in `iteration`."""
        start = last_progress = time.perf_counter()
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

    def _load(self, needed: Batch | None = None) -> None:
        """Send waiting batches to the towers, in order, while tower stacks are free.

        Only the `needed` batch is worth waiting for an aggregator.
        """
        for batch in self._waiting:
            if batch.shards and self._free_stacks:
                if batch is not needed and not all(job.is_over for job in batch.shards):
                    return
                shards, batch.shards = list(map(self._parts.aggregators.finish, batch.shards)), []
                self._parts.towers.send(
                    Tower.load, [(batch.number, batch.policy, s) for s in shards]
                )
                self._free_stacks -= 1

    def _collect(self, iteration: Iteration, *, wait: bool) -> bool:
        """Queue the samples that are ready, and return whether any has a step to train on."""
        trainable = False
        for sample, fragments in self._parts.samplers.collect(wait=wait):
            self._progress.add_sample(sample, iteration)
            for policy, steps in sample.column_steps.items():
                trainable = trainable or bool(steps.any())
                for fragment_slice in self._replays[policy].mix(FragmentSlice(fragments, steps)):
                    self._queues[policy].put(fragment_slice)
                self._plan(policy)
        return trainable

    def _plan(self, policy: str) -> None:
        """Cut the policy's queued columns into batches, and start aggregating their shards."""
        queue, columns = self._queues[policy], self._config.columns_per_batch
        while queue.columns >= columns:
            shards = queue.take_shards(columns, self._config.num_towers)
            slices = [part for shard in shards for part in shard]
            if any(part.steps.any() for part in slices):  # Skip if only resets or absent agents.
                new_steps = sum(float(part.steps.sum()) for part in slices if part.fresh)
                jobs = [self._parts.aggregators.start(policy, shard) for shard in shards]
                self._waiting.append(Batch(next(self._numbers), policy, new_steps, jobs))

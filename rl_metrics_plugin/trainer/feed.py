"""Keeps the towers supplied: from samples to batches that are loaded and ready."""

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
    number: int
    policy: str
    new_steps: float
    shards: list[Job]  # By tower. Empty once the towers have them.
    passes: int = 0


@dataclass(frozen=True)
class Parts:
    samplers: SamplerPool
    aggregators: Aggregators
    towers: TowerPool


class BatchFeed:
    """A batch is of one policy. It holds a tower stack from its loading to its last pass."""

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
        self._passes: EpochScheduler[Batch] = EpochScheduler(
            config.minibatch_buffer_size, config.num_sgd_iter
        )
        self._free_stacks = config.tower_stacks

    def next(self, iteration: Iteration) -> Batch:
        """The next update's batch, with this pass counted in its `passes`."""
        if len(self._waiting) < self._config.learner_queue_size:
            self._collect(iteration, wait=False)  # Collecting is what asks for more.
        batch, _ = self._passes.next(lambda: self._new_batch(iteration))
        self._load()
        batch.passes += 1
        self._free_stacks += batch.passes == self._config.num_sgd_iter
        return batch

    def _new_batch(self, iteration: Iteration) -> Batch:
        start = last_useful = time.perf_counter()
        while not self._waiting:
            if self._collect(iteration, wait=True):
                last_useful = time.perf_counter()
            elif time.perf_counter() - last_useful > self._config.learner_queue_timeout:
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
        """In order, and without waiting for any but the `needed` one."""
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
        """Whether any step has come that can be trained on."""
        useful = False
        for sample, fragments in self._parts.samplers.collect(wait=wait):
            self._progress.add_sample(sample, iteration)
            for policy, steps in sample.column_steps.items():
                useful = useful or bool(steps.any())
                for piece in self._replays[policy].mix(FragmentSlice(fragments, steps)):
                    self._queues[policy].put(piece)
                self._plan(policy)
        return useful

    def _plan(self, policy: str) -> None:
        queue, columns = self._queues[policy], self._config.columns_per_batch
        while queue.columns >= columns:
            shards = queue.take_shards(columns, self._config.num_towers)
            pieces = [piece for shard in shards for piece in shard]
            if any(piece.steps.any() for piece in pieces):  # Else it holds only resets or absences.
                new_steps = sum(float(piece.steps.sum()) for piece in pieces if piece.fresh)
                jobs = [self._parts.aggregators.start(policy, shard) for shard in shards]
                self._waiting.append(Batch(next(self._numbers), policy, new_steps, jobs))

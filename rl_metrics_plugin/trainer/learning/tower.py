"""One replica of every policy's learner, on one device."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tree
from torch import Tensor

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.config import Config, PolicyConfig
from rl_metrics_plugin.trainer.learning.collectives import Collectives, UpdateStats
from rl_metrics_plugin.trainer.learning.learner import new_learner
from rl_metrics_plugin.trainer.learning.minibatches import TrainBatch
from rl_metrics_plugin.trainer.models.model import ModelSpec
from rl_metrics_plugin.trainer.sampling.batches import (
    Batch,
    Fetch,
    FragmentSlice,
    FrameStacks,
    join,
    no_sequences,
)
from rl_metrics_plugin.trainer.sampling.sampler import Weights
from rl_metrics_plugin.updates.watcher import Watcher


@dataclass(frozen=True)
class TowerSpec:
    """All that is needed to build a tower, in this process or in an actor."""

    models: Mapping[str, ModelSpec]  # By policy.
    configs: Mapping[str, PolicyConfig]  # By policy.
    seed: int  # The same on all towers, so that they begin with the same weights.
    loads_ahead: bool

    @classmethod
    def of(cls, models: Mapping[str, ModelSpec], config: Config, seed: int) -> "TowerSpec":
        configs = {
            policy: config.of_policy(policy).for_learner(is_continuous=model.is_continuous)
            for policy, model in models.items()
        }
        return cls(models, configs, seed, loads_ahead=config.num_gpus > 0)


class Tower:
    """Holds the learners on one device, and its shard of each batch that has been loaded there."""

    def __init__(self, spec: TowerSpec, group: Collectives, fetch: Fetch) -> None:
        self.group = group
        self.watcher = Watcher()
        self.learners = {
            policy: new_learner(model, spec.configs[policy], group, spec.seed + index, policy)
            for index, (policy, model) in enumerate(spec.models.items())
        }
        self._fetch = fetch
        self._loader = DeviceLoader(group.device, ahead=spec.loads_ahead)
        self._stacks: dict[int, tuple[str, Callable[[], TrainBatch]]] = {}
        self._loader_wait_s = 0.0

    def set_watcher(self, watcher: Watcher) -> None:
        """Have the learners of all policies call `watcher` in each update."""
        self.watcher.close()
        self.watcher = watcher
        for learner in self.learners.values():
            learner.watcher = watcher

    def load(self, number: int, policy: str, shard: Sequence[FragmentSlice]) -> None:
        """Start to load this tower's shard of a batch. The shard may be empty."""

        def fetch() -> Batch:
            observations = self.learners[policy].model.observations
            return join(shard, policy, self._fetch) or no_sequences(observations)

        self._stacks[number] = policy, self._loader.start(fetch)

    def train_epoch(self, number: int, step: int) -> list[UpdateStats]:
        """Make one pass over a loaded batch, and drop the batch after its last epoch."""
        policy, wait = self._stacks[number]
        start = time.perf_counter()
        batch = wait()
        self._loader_wait_s += time.perf_counter() - start
        learner = self.learners[policy]
        updates = learner.train_epoch(batch, step)
        if batch.epochs == learner.config.num_epochs:
            del self._stacks[number]
        return updates if self.group.size == 1 else [stats.on_host() for stats in updates]

    def take_loader_wait(self) -> float:
        """Return the seconds that it has waited for batches to load, since the last call."""
        seconds = self._loader_wait_s
        self._loader_wait_s = 0.0
        return seconds

    def drop_batches(self) -> None:
        self._stacks.clear()

    def weights(self) -> Weights:
        return {
            policy: (learner.updates, learner.model.flat_weights())
            for policy, learner in self.learners.items()
        }

    def state(self) -> dict[str, dict[str, Any]]:
        """Return each learner's state on the CPU, since the caller's process may have no GPU."""
        states = {policy: learner.state() for policy, learner in self.learners.items()}
        return dict(tree.map_structure(lambda x: x.cpu() if isinstance(x, Tensor) else x, states))

    def start_from(self, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        for policy, tensors in weights.items():
            self.learners[policy].start_from(tensors)

    def load_state(self, states: Mapping[str, dict[str, Any]]) -> None:
        for policy, learner in self.learners.items():
            learner.load_state(states[policy])

    def roll_back(self, states: Mapping[str, dict[str, Any]], lr_factor: float) -> None:
        for policy, learner in self.learners.items():
            learner.load_state({**states[policy], "updates": learner.updates})
            learner.lr_scale *= lr_factor

    def close(self) -> None:
        self._loader.close()


class DeviceLoader:
    """Loads batches onto one device, in a background thread if `ahead` is set.

    Without `ahead`, a batch loads only when it is needed, since on one core a thread gains nothing.
    """

    def __init__(self, device: torch.device, *, ahead: bool) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "tower-loader") if ahead else None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, fetch: Callable[[], Batch]) -> Callable[[], TrainBatch]:
        """Schedule the batch from `fetch` for loading, and return a function that waits for it."""
        load = functools.partial(self._load, fetch)
        return self._thread.submit(load).result if self._thread else functools.cache(load)

    def _load(self, fetch: Callable[[], Batch]) -> TrainBatch:
        fragment = fetch()
        has_masks = bool(np.isneginf(fragment["outputs"]).any())
        if self._stream is None:
            return TrainBatch(fragment.map(self._to_device), fragment.valid, has_masks)
        torch.cuda.set_device(self._stream.device)  # Each thread starts on card 0.
        with torch.cuda.stream(self._stream):  # A stream of its own, so that training goes on.
            batch = fragment.map(self._to_device)
        self._stream.synchronize()  # Only this thread waits.
        training = torch.cuda.default_stream(self._device)
        batch.map(lambda tensor: tensor.record_stream(training))  # Training uses this memory.
        return TrainBatch(batch, fragment.valid, has_masks)

    def _to_device(self, array: Array | FrameStacks) -> Tensor:
        if isinstance(array, FrameStacks):
            return FrameStacks(*map(self._to_device, (array.frames, array.index))).stacked()
        # Arrays in Ray's object store are read-only, and PyTorch has no read-only tensors.
        tensor = torch.from_numpy(np.require(array, None, ["C", "W"]))
        return (tensor.pin_memory() if self._stream else tensor).to(self._device, non_blocking=True)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)

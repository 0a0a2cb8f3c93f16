"""One replica of every policy's learner, on one device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tree
from torch import Tensor

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.diagnostics.hooks import UpdateHooks

from ..config import APPOConfig, Config
from ..data.device_loader import DeviceLoader
from ..data.fragment import Fragment, no_columns
from ..data.queues import Fetch, FragmentSlice, join
from ..models.model import ModelSpec
from ..sampling.sampler import Weights
from .appo import AppoLearner
from .collectives import Collectives
from .learner import ImpalaLearner, TrainBatch
from .update_stats import UpdateStats


@dataclass(frozen=True)
class TowerSpec:
    """All that is needed to build a tower, in this process or in an actor."""

    models: Mapping[str, ModelSpec]  # By policy.
    config: Config
    seed: int  # The same on all towers, so that they begin with the same weights.


class Tower:
    """Holds the learners on one device, and its shard of each batch that has been loaded there."""

    def __init__(self, spec: TowerSpec, group: Collectives, fetch: Fetch) -> None:
        kind = AppoLearner if isinstance(spec.config, APPOConfig) else ImpalaLearner
        self.group, self.hooks = group, UpdateHooks()
        self.learners = {
            policy: kind(model, spec.config, group, spec.seed + index, policy)
            for index, (policy, model) in enumerate(spec.models.items())
        }
        self._fetch = fetch
        self._loader = DeviceLoader(group.device, ahead=spec.config.num_gpus > 0)
        self._stacks: dict[int, tuple[str, Callable[[], TrainBatch]]] = {}

    def set_hooks(self, hooks: UpdateHooks) -> None:
        """Have the learners of all policies call `hooks` in each update."""
        self.hooks = hooks
        for learner in self.learners.values():
            learner.hooks = hooks

    def load(self, number: int, policy: str, shard: Sequence[FragmentSlice]) -> None:
        """Start to load this tower's shard of a batch. The shard may be empty."""

        def fetch() -> Fragment[Array]:
            observations = self.learners[policy].model.observations
            return join(shard, policy, self._fetch) or no_columns(observations)

        wait = self._loader.start(fetch)
        self._stacks[number] = policy, functools.cache(lambda: TrainBatch(wait()))

    def train_epoch(self, number: int, step: int) -> list[UpdateStats]:
        """Make one pass over a loaded batch, and drop the batch after its last epoch."""
        policy, wait = self._stacks[number]
        batch, learner = wait(), self.learners[policy]
        updates = learner.train_epoch(batch, step)
        if batch.epochs == learner.config.num_epochs:
            del self._stacks[number]
        return updates if self.group.size == 1 else [stats.on_host() for stats in updates]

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

    def load_state(self, states: Mapping[str, dict[str, Any]]) -> None:
        for policy, learner in self.learners.items():
            learner.load_state(states[policy])

    def roll_back(self, states: Mapping[str, dict[str, Any]], lr_factor: float) -> None:
        for policy, learner in self.learners.items():
            learner.load_state({**states[policy], "updates": learner.updates})
            learner.lr_scale *= lr_factor

    def close(self) -> None:
        self._loader.close()

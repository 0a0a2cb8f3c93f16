"""Shows a watcher each update of one policy, on all of its towers."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rl_metrics_plugin.diagnostics.hooks import ReplayContext, Shard, Tensors, UpdateHooks

from ...patches import Patches
from .. import introspection as rllib

TRAINER = "rllib_old"


@dataclass
class _Tower:
    """What one tower's pass has given so far."""

    model: Any
    batch: Any
    outputs: Any = None
    passes: int = 0  # Backward ones: each optimizer has its own.
    loss: Tensor | float = 0.0
    gradients: dict[str, Tensor] = field(default_factory=dict)


class PolicyWrappers:
    def __init__(
        self, name: str, policy: Any, watcher: UpdateHooks, step: Callable[[], int]
    ) -> None:
        self.policy, self._name, self._watcher, self._step = policy, name, watcher, step
        self._weights = {each: dict(each.named_parameters()) for each in policy.model_gpu_towers}
        self._towers: list[_Tower] = []
        self._at_work = threading.local()  # On real GPUs each tower has a thread.
        self._allowed: bool | None = None
        self._buffer: int | None = None
        is_v2 = hasattr(policy, "stats_fn")  # DQN and SAC still build on the first `TorchPolicy`.
        self._stats = policy.stats_fn if is_v2 else policy.extra_grad_info
        self._patches = Patches()
        self._patches.wrap(
            policy,
            {
                "learn_on_loaded_batch": self._learn_on_loaded_batch,
                "_multi_gpu_parallel_grad_calc": self._compute_gradients,
                "loss" if is_v2 else "_loss": self._loss,
                "extra_grad_process": self._clip,
                "apply_gradients": self._apply_gradients,
            },
        )

    def close(self) -> None:
        self._patches.close()

    def _learn_on_loaded_batch(
        self, learn: Callable[..., Any], offset: int = 0, buffer_index: int = 0
    ) -> Any:
        self._buffer = buffer_index
        try:
            return learn(offset, buffer_index)
        finally:
            self._buffer = None

    def _compute_gradients(self, compute: Callable[..., Any], batches: Sequence[Any]) -> Any:
        models, watcher = self.policy.model_gpu_towers, self._watcher
        self._towers = list(map(_Tower, models, batches))
        try:
            with watcher.around_backward(lambda: models, self._unfinished):
                watcher.step = self._step()
                outputs = compute(batches)
            if all(tower.passes for tower in self._towers):  # Unless it was closed meanwhile.
                self._allowed = watcher.after_backward(
                    lambda: list(map(self._shard, range(len(batches))))
                )
        finally:
            self._towers = []
            vars(self._at_work).clear()
        return outputs

    def _loss(self, loss: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        own = [each for each in self._towers if any(each.model is given for given in arguments)]
        self._at_work.tower = tower = own[0] if own else None
        try:
            return loss(*arguments, **named)
        finally:
            if tower:
                tower.outputs = getattr(tower.model, "_last_output", None)

    def _clip(self, clip: Callable[..., Any], optimizer: Any, loss: Tensor) -> Any:
        """Runs after each backward pass of each tower, and clips the first tower's gradients."""
        if tower := getattr(self._at_work, "tower", None):
            trained = self.policy.multi_gpu_param_groups[tower.passes]
            tower.passes, tower.loss = tower.passes + 1, tower.loss + loss.sum()
            for index, (name, weights) in enumerate(self._weights[tower.model].items()):
                if index in trained and weights.grad is not None:
                    tower.gradients[name] = weights.grad.clone()
        return clip(optimizer, loss)

    def _apply_gradients(self, apply: Callable[..., None], gradients: Any) -> None:
        allowed, self._allowed = self._allowed, None
        if allowed is None:  # They were computed elsewhere.
            return apply(gradients)
        weights = self._weights[self.policy.model].items()
        self._watcher.before_optimizer_step(
            lambda: {self._name: {k: v.grad for k, v in weights if v.grad is not None}}
        )
        if allowed:
            apply(gradients)
        else:
            rllib.forget_td_errors(each.tower_stats.get("td_error") for each in self._weights)
        return self._watcher.after_optimizer_step()

    def _unfinished(self) -> list[Shard]:
        number = next(n for n, tower in enumerate(self._towers) if not tower.passes)
        return [self._shard(number)]

    def _shard(self, number: int) -> Shard:
        tower = self._towers[number]
        weights: Tensors = self._weights[tower.model]
        return Shard(
            policy=self._name,
            tower=number,
            model=tower.model,
            batch=rllib.columns_of(tower.batch),
            loss=tower.loss if tower.passes else math.nan,
            terms=self._terms(tower) if tower.passes else {},
            weights=weights,
            gradients={name: tower.gradients[name] for name in weights if name in tower.gradients},
            replay_context=functools.partial(self._replay_context, number),
            log_std=rllib.log_std_of(tower.outputs, self.policy.dist_class),
        )

    def _terms(self, tower: _Tower) -> dict[str, Tensor | float]:
        """A policy's stats are means over its towers, so it is shown only this one."""
        towers, self.policy.model_gpu_towers = self.policy.model_gpu_towers, [tower.model]
        try:
            stats = self._stats(tower.batch)
        finally:
            self.policy.model_gpu_towers = towers
        return {key: rllib.as_number(each) for key, each in stats.items() if rllib.is_number(each)}

    def _replay_context(self, number: int) -> ReplayContext:
        policy, tower = self.policy, self._towers[number]
        loaded = [] if self._buffer is None else policy._loaded_batches[self._buffer]
        train_batch = rllib.columns_of(loaded[number]) if loaded else {}
        target = getattr(policy, "target_models", {}).get(tower.model)
        state = {
            "coefficients": rllib.coefficients_of(policy),
            "target": None if target is None else target.state_dict(),
            "batch": {key: getattr(tower.batch, key) for key in ("max_seq_len", "zero_padded")},
        }
        spaces = policy.observation_space, policy.action_space
        return ReplayContext(
            trainer=TRAINER,
            optimizers={str(n): each.state_dict() for n, each in enumerate(policy._optimizers)},
            state=state,
            code=rllib.pickled((type(policy), *spaces, policy.config)),
            labels=rllib.labels_of(rllib.columns_of(tower.batch)),
            train_batch=train_batch,
            train_batch_labels=rllib.labels_of(train_batch),
        )

"""Makes a policy of the old stack call the update hooks, for all of its towers."""

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rl_metrics_plugin.diagnostics.hooks import UNWATCHED, ReplayContext, Shard, UpdateHooks

from ...patches import Call, Patches
from .. import introspection as rllib

TRAINER = "rllib_old"


@dataclass
class _TowerUpdate:
    """What one tower has computed so far in an update."""

    model: Any
    batch: Any
    outputs: Any = None
    backward_passes: int = 0  # Each optimizer has its own.
    loss: Tensor | float = 0.0
    gradients: dict[str, Tensor] = field(default_factory=dict)


class PolicyWrappers:
    """Wraps the methods of an update. Called outside an update, each of them runs as it is."""

    def __init__(self, name: str, policy: Any, hooks: UpdateHooks, step: Callable[[], int]) -> None:
        self.policy, self._name, self._hooks, self._step = policy, name, hooks, step
        self._weights = {model: dict(model.named_parameters()) for model in policy.model_gpu_towers}
        self._towers: list[_TowerUpdate] = []
        self._at_work = threading.local()  # On real GPUs each tower has a thread.
        self._may_step: bool | None = None
        self._buffer: int | None = None
        is_v2 = hasattr(policy, "stats_fn")  # DQN and SAC still build on the first `TorchPolicy`.
        self._stats = policy.stats_fn if is_v2 else policy.extra_grad_info
        self.patches = Patches()
        self.patches.wrap(
            policy,
            {
                "learn_on_loaded_batch": self._learn_on_loaded_batch,
                "_multi_gpu_parallel_grad_calc": self._compute_gradients,
                "loss" if is_v2 else "_loss": self._loss,
                "extra_grad_process": self._clip,
                "apply_gradients": self._apply_gradients,
            },
        )

    def _learn_on_loaded_batch(self, call: Call) -> Any:
        self._buffer = call.argument(1, "buffer_index") or 0
        try:
            return call.run()
        finally:
            self._buffer = None

    def _compute_gradients(self, call: Call) -> Any:
        models, hooks = self.policy.model_gpu_towers, self._hooks
        with hooks.faults.guard(UNWATCHED):
            hooks.step = self._step()
            self._towers = list(map(_TowerUpdate, models, call.argument(0, "sample_batches")))
        try:
            with hooks.around_backward(lambda: models, self._unfinished):
                outputs = call.run()
            # No pass was counted if the wrappers were closed in the meantime.
            if self._towers and all(tower.backward_passes for tower in self._towers):
                numbers = range(len(self._towers))
                self._may_step = hooks.after_backward(lambda: list(map(self._shard, numbers)))
        finally:
            self._towers = []
            vars(self._at_work).clear()
        return outputs

    def _loss(self, call: Call) -> Any:
        given = list(map(id, (*call.args, *call.kwargs.values())))
        tower = self._at_work.tower = next((t for t in self._towers if id(t.model) in given), None)
        try:
            return call.run()
        finally:
            if tower:
                tower.outputs = getattr(tower.model, "_last_output", None)

    def _clip(self, call: Call) -> Any:
        """Copy a tower's gradients after each backward pass, before RLlib clips them."""
        if tower := getattr(self._at_work, "tower", None):
            with self._hooks.faults.guard(UNWATCHED):
                trained = self.policy.multi_gpu_param_groups[tower.backward_passes]
                tower.loss = tower.loss + call.argument(1, "loss").sum()
                for index, (name, weights) in enumerate(self._weights[tower.model].items()):
                    if index in trained and weights.grad is not None:
                        tower.gradients[name] = weights.grad.clone()
                tower.backward_passes += 1
        return call.run()

    def _apply_gradients(self, call: Call) -> Any:
        may_step, self._may_step = self._may_step, None
        if may_step is None:  # The gradients were computed elsewhere.
            return call.run()
        weights = self._weights[self.policy.model].items()
        self._hooks.before_optimizer_step(
            lambda: {self._name: {k: v.grad for k, v in weights if v.grad is not None}}
        )
        returned = call.run() if may_step else None
        if not may_step:
            rllib.forget_td_errors(model.tower_stats.get("td_error") for model in self._weights)
        self._hooks.after_optimizer_step()
        return returned

    def _unfinished(self) -> list[Shard]:
        number = next(n for n, tower in enumerate(self._towers) if not tower.backward_passes)
        return [self._shard(number)]

    def _shard(self, number: int) -> Shard:
        tower = self._towers[number]
        weights, columns = self._weights[tower.model], rllib.columns_of(tower.batch)
        return Shard(
            policy=self._name,
            tower=number,
            model=tower.model,
            batch=columns,
            loss=tower.loss if tower.backward_passes else math.nan,
            terms=self._terms(tower) if tower.backward_passes else {},
            weights=weights,
            gradients={name: tower.gradients[name] for name in weights if name in tower.gradients},
            replay_context=functools.partial(self._replay_context, number),
            log_std=rllib.log_std_of(tower.outputs, self.policy.dist_class),
            real_step_mask=functools.partial(rllib.real_steps, columns),
        )

    def _terms(self, tower: _TowerUpdate) -> dict[str, Tensor | float]:
        """Return one tower's stats. The policy would average its towers, so it sees only one."""
        towers, self.policy.model_gpu_towers = self.policy.model_gpu_towers, [tower.model]
        try:
            stats = self._stats(tower.batch)
        finally:
            self.policy.model_gpu_towers = towers
        return {name: rllib.as_number(v) for name, v in stats.items() if rllib.is_number(v)}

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
            optimizers={str(n): one.state_dict() for n, one in enumerate(policy._optimizers)},
            state=state,
            code=(type(policy), *spaces, policy.config),
            labels=rllib.labels_of(rllib.columns_of(tower.batch)),
            train_batch=train_batch,
            train_batch_labels=rllib.labels_of(train_batch),
        )

"""Shows a watcher each update of one policy's learner."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from ray import cloudpickle
from torch import Tensor

from rl_metrics_plugin.diagnostics.hooks import ReplayContext, Shard, Tensors, UpdateHooks
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.data.fragment import Fragment
from rl_metrics_plugin.trainer.learning.learner import AppoLearner, ImpalaLearner, UpdateStats
from rl_metrics_plugin.trainer.learning.losses import Stats
from rl_metrics_plugin.trainer.models.distributions import Gaussian
from rl_metrics_plugin.trainer.models.model import Prediction

from ..patches import Patches

TRAINER = "bundled"
_NOT_PLAIN = ("env", "env_config", "model", "after_train_step", "policy_mapping_fn")


class Watch:
    def __init__(self, policy: str, learner: ImpalaLearner, watcher: UpdateHooks) -> None:
        self._policy, self._learner, self._watcher = policy, learner, watcher
        self._weights = {k: v for k, v in learner.model.named_parameters() if v.requires_grad}
        self._models = [learner.model, *[learner.return_moments] * learner.config.scale_rewards]
        self._outputs: Tensor | None = None
        self._allowed = True
        self._patches = Patches()
        self._patches.wrap(
            learner,
            {
                "update": self._update,
                "compute_gradients": self._compute_gradients,
                "apply_gradients": self._apply_gradients,
            },
        )
        if isinstance(learner.model.distribution, Gaussian):
            self._patches.wrap(learner.model, {"forward": self._forward})

    def close(self) -> None:
        self._patches.close()

    def _update(
        self, update: Callable[..., UpdateStats], batch: Any, step: int, *args: Any, **kwargs: Any
    ) -> UpdateStats:
        self._watcher.step = step
        return update(batch, step, *args, **kwargs)

    def _forward(self, forward: Callable[..., Prediction], *args: Any) -> Prediction:
        prediction = forward(*args)
        self._outputs = prediction.outputs.detach()
        return prediction

    def _compute_gradients(
        self, compute: Callable[..., Stats], batch: Fragment[Tensor], *arguments: Any
    ) -> Stats:
        self._outputs = None
        shard = functools.partial(self._shard, batch, arguments)
        with self._watcher.around_backward(
            lambda: self._models, lambda: [shard({"total_loss": math.nan}, {})]
        ):
            stats = compute(batch, *arguments)
        self._allowed = self._watcher.after_backward(lambda: [shard(stats, self._gradients())])
        return stats

    def _apply_gradients(self, apply: Callable[..., None], *arguments: Any) -> None:
        self._watcher.before_optimizer_step(lambda: {self._policy: self._gradients()})
        if self._allowed:
            apply(*arguments)
        self._watcher.after_optimizer_step()

    def _gradients(self) -> Tensors:
        return {name: g for name, each in self._weights.items() if (g := each.grad) is not None}

    def _shard(
        self,
        batch: Fragment[Tensor],
        arguments: tuple[Any, ...],
        stats: Mapping[str, Any],
        gradients: Tensors,
    ) -> Shard:
        model, columns = self._learner.model, dict(vars(batch))
        return Shard(
            policy=self._policy,
            tower=self._learner.group.rank,
            model=model,
            batch={"obs": model.observations.unflatten(columns.pop("observations")), **columns},
            loss=stats.get("total_loss", 0.0),  # A shard with no valid step adds nothing.
            terms=stats,
            weights=self._weights,
            gradients=gradients,
            replay_context=functools.partial(self._replay_context, batch, arguments),
            log_std=None if self._outputs is None else self._outputs.chunk(2, -1)[1],
            unclipped_below=self._learner.config.grad_clip or math.inf,
        )

    def _replay_context(self, batch: Fragment[Tensor], arguments: tuple[Any, ...]) -> ReplayContext:
        learner, spec = self._learner, self._learner.model.spec
        code = None
        if spec.config.custom_model is not None:
            with suppress(Exception):  # The dump can still be explained.
                code = cloudpickle.dumps(spec.config)
        state = {
            "is_appo": isinstance(learner, AppoLearner),
            "config": {k: v for k, v in vars(learner.config).items() if k not in _NOT_PLAIN},
            "spec": checkpoint.describe_model(spec),
            "learner": {**learner.state(), "model": None, "optimizer": {}},
            "arguments": arguments,
        }
        return ReplayContext(
            trainer=TRAINER,
            optimizers={"default": learner.optimizer.state_dict()},
            state=state,
            code=code,
            labels=_labels(batch),
            sharing_towers=learner.group.size,
        )


def _labels(batch: Fragment[Tensor]) -> dict[str, Tensor]:
    """[T + 1, B] each. An environment's step 0 acts on its first observation."""
    sampler, environment, before = batch.source
    steps = torch.cat([before[None], before + batch.valid.cumsum(0)])
    return {
        "sampler": sampler.expand_as(steps),
        "environment": environment.expand_as(steps),
        "step": steps,
    }

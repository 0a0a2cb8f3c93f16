"""Makes a learner of the new stack call the update hooks."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from torch import Tensor, nn

from rl_metrics_plugin.diagnostics.clip import UNKNOWN_CLIP, Clip
from rl_metrics_plugin.diagnostics.hooks import (
    ReplayContext,
    Shard,
    Tensors,
    UpdateHooks,
    WholeBatch,
)

from ...patches import Call, Patches
from .. import introspection as rllib

TRAINER = "rllib_new"

Gradients = Mapping[Any, Tensor | None]  # By parameter.


class LearnerWrappers:
    """Wraps the methods of an update. Called outside an update, each of them runs as it is."""

    def __init__(self, learner: Any, hooks: UpdateHooks, tower: int = 0) -> None:
        if getattr(learner, "_grad_scalers", None) is not None:
            raise NotImplementedError("with torch_grad_scaler_class, gradients are not to scale")
        if getattr(learner, "_torch_compile_complete_update", False):
            raise NotImplementedError("the whole update is compiled; compile only forward_train")
        self._learner, self._hooks, self._tower = learner, hooks, tower
        self._layers: dict[Any, tuple[nn.Module, Tensors]] = {}
        self._train_batch: Callable[[], Any] = lambda: None
        self._wholes: dict[Any, WholeBatch] = {}  # Each policy's part of that train batch.
        self._clips_as_stock = all(
            getattr(getattr(learner, name), "__qualname__", "") == f"Learner.{name}"
            for name in ("postprocess_gradients", "postprocess_gradients_for_module")
        )
        self._forget_update()
        self.patches = Patches()
        self.patches.wrap(
            learner,
            {
                "before_gradient_based_update": self._note_step,
                "_update": self._update,
                "compute_losses": self._compute_losses,
                "postprocess_gradients": self._postprocess_gradients,
                "apply_gradients": self._apply_gradients,
            },
        )
        with hooks.faults.guard("Dumps will not say which episode a bad value came from"):
            self.patches.wrap(learner, {"_set_slicing_by_batch_id": self._note_train_batch})

    def _forget_update(self) -> None:
        self._thread: int | None = None  # The one that is in an update.
        self._batch: Mapping[Any, Any] = {}
        self._outputs: Mapping[Any, Any] = {}
        self._losses: Mapping[Any, Tensor] = {}
        self._terms: dict[Any, dict[str, Any]] = {}
        self._td_errors: list[Any] = []
        self._unclipped: Gradients = {}
        self._may_step = True

    def _note_train_batch(self, call: Call) -> Any:
        """Remember the train batch, which passes here before it is cut into minibatches."""
        if call.argument(1, "value"):
            with suppress(TypeError):  # A plain dict takes no weak reference, and has no labels.
                self._train_batch = weakref.ref(call.argument(0, "batch"))
            self._wholes = {}
        return call.run()

    def _note_step(self, call: Call) -> Any:
        with suppress(KeyError, TypeError, ValueError):  # Offline algorithms sample nothing.
            self._hooks.step = int(call.argument(0, "timesteps")["num_env_steps_sampled_lifetime"])
        return call.run()

    def _update(self, call: Call) -> Any:
        self._batch = batch = call.argument(0, "batch")
        self._thread = threading.get_ident()
        try:
            with self._hooks.around_backward(lambda: map(self._model, batch), self._unfinished):
                return call.run()
        finally:
            self._forget_update()

    def _compute_losses(self, call: Call) -> Any:
        """Catch the terms of the loss on their way to RLlib's metrics, which would skip a NaN."""
        if self._thread != threading.get_ident():
            return call.run()
        self._outputs = call.argument(0, "fwd_out")
        with closing(Patches()) as patches:
            with self._hooks.faults.guard("The terms of the loss are not seen"):
                patches.wrap(self._learner.metrics, {"log_value": self._log_value})
            self._losses = call.run()
        return self._losses

    def _log_value(self, call: Call) -> Any:
        key, value = call.argument(0, "key"), call.argument(1, "value")
        is_term = isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], str)
        if is_term and self._thread == threading.get_ident():
            if key[1] == "td_error":
                self._td_errors.append(value)
            elif rllib.is_number(value):
                self._terms.setdefault(key[0], {})[key[1]] = rllib.as_number(value)
        return call.run()

    def _postprocess_gradients(self, call: Call) -> Any:
        if self._thread == threading.get_ident():
            self._unclipped = call.argument(0, "gradients_dict")
            self._may_step = self._hooks.after_backward(
                lambda: [*map(self._shard, self._policies())]
            )
        return call.run()

    def _apply_gradients(self, call: Call) -> Any:
        def by_policy() -> dict[str, Tensors]:
            # With `log_gradients` and no clip RLlib passes none on, and steps with those it has.
            applied = {**self._unclipped, **call.argument(0, "gradients_dict")}
            return {str(policy): self._by_layer(policy, applied) for policy in self._policies()}

        if self._thread != threading.get_ident():
            return call.run()
        self._hooks.before_optimizer_step(by_policy)
        returned = call.run() if self._may_step else None
        rllib.forget_td_errors(() if self._may_step else self._td_errors)
        self._hooks.after_optimizer_step()
        return returned

    def _policies(self) -> list[Any]:
        return [policy for policy in self._losses if policy in self._batch]

    def _model(self, policy: Any) -> nn.Module:
        model: nn.Module = self._learner.module[policy].unwrapped()
        return model

    def _weights(self, policy: Any) -> Tensors:
        """Return all that a policy's optimizers train. What is not in the model has their name."""
        model = self._model(policy)
        if self._layers.get(policy, (None,))[0] is not model:
            trained = {
                weights: name if len(members) == 1 else f"{name}.{index}"
                for name, optimizer in self._learner.get_optimizers_for_module(policy)
                for members in [[p for group in optimizer.param_groups for p in group["params"]]]
                for index, weights in enumerate(members)
            }
            inside = {name: p for name, p in model.named_parameters() if trained.pop(p, None)}
            self._layers[policy] = model, inside | {name: p for p, name in trained.items()}
        return self._layers[policy][1]

    def _by_layer(self, policy: Any, gradients: Gradients) -> Tensors:
        weights = self._weights(policy).items()
        return {name: found for name, p in weights if (found := gradients.get(p)) is not None}

    def _unfinished(self) -> list[Shard]:
        """Describe the policy whose loss has raised. The policies before it have logged terms."""
        unlogged = [policy for policy in self._batch if policy not in self._terms]
        return list(map(self._shard, unlogged[:1] if self._outputs else unlogged))

    def _shard(self, policy: Any) -> Shard:
        loss = rllib.as_number(self._losses.get(policy, math.nan))
        model, outputs = self._model(policy), self._outputs.get(policy, {})
        distribution = getattr(model, "action_dist_cls", None)
        columns = rllib.columns_of(self._batch[policy])
        return Shard(
            policy=str(policy),
            tower=self._tower,
            model=model,
            batch=columns,
            loss=loss,
            terms={**self._terms.get(policy, {}), "total_loss": loss},
            weights=self._weights(policy),
            gradients=self._by_layer(policy, self._unclipped),
            replay_context=functools.partial(self._replay_context, policy),
            log_std=rllib.log_std_of(outputs.get("action_dist_inputs"), distribution),
            clip=self._clip_of(policy),
            real_step_mask=functools.partial(rllib.real_steps, columns),
            whole_batch=self._whole_batch(policy),
        )

    def _whole_batch(self, policy: Any) -> WholeBatch | None:
        if policy not in self._train_batches():
            return None
        if policy not in self._wholes:
            self._wholes[policy] = WholeBatch(functools.partial(self._train_columns, policy))
        return self._wholes[policy]

    def _train_batches(self) -> Mapping[Any, Any]:
        return getattr(self._train_batch(), "policy_batches", {})

    def _train_columns(self, policy: Any) -> dict[str, Any]:
        return rllib.columns_of(self._train_batches().get(policy, {}))

    def _clip_of(self, policy: Any) -> Clip:
        if not self._clips_as_stock:
            return UNKNOWN_CLIP
        return Clip(self._learner.config.get_config_for_module(policy).grad_clip or math.inf)

    def _replay_context(self, policy: Any) -> ReplayContext:
        learner, train_batch = self._learner, self._train_columns(policy)
        state = {
            "policy": policy,
            "order": list(self._batch),
            "coefficients": rllib.coefficients_of(learner),
            # A loss may read other policies, and those before this one draw random numbers.
            "other_batches": {k: v for k, v in self._batch.items() if k != policy},
            "other_weights": {
                other: self._model(other).state_dict()
                for other in learner.module.keys()  # noqa: SIM118
                if other != policy and isinstance(self._model(other), nn.Module)
            },
        }
        return ReplayContext(
            trainer=TRAINER,
            optimizers={k: v.state_dict() for k, v in learner.get_optimizers_for_module(policy)},
            state=state,
            # The spec is of the modules as they are now, since some may have been added.
            code=(type(learner), learner.config, MultiRLModuleSpec.from_module(learner.module)),
            labels=rllib.labels_of(self._batch[policy]),
            train_batch=train_batch,
            train_batch_labels=rllib.labels_of(train_batch),
            sharing_towers=max(learner.config.num_learners, 1),
        )

"""Shows a watcher each update of one learner."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from torch import Tensor, nn

from rl_metrics_plugin.diagnostics.hooks import ReplayContext, Shard, Tensors, UpdateHooks

from ...patches import Patches
from .. import introspection as rllib

TRAINER = "rllib_new"

Gradients = Mapping[Any, Tensor | None]  # By parameter.


class LearnerWrappers:
    def __init__(self, learner: Any, watcher: UpdateHooks, tower: int = 0) -> None:
        if getattr(learner, "_grad_scalers", None) is not None:
            raise NotImplementedError("with torch_grad_scaler_class, gradients are not to scale")
        if getattr(learner, "_torch_compile_complete_update", False):
            raise NotImplementedError("the whole update is compiled; compile only forward_train")
        self._learner, self._watcher, self._tower = learner, watcher, tower
        self._layers: dict[Any, tuple[nn.Module, Tensors]] = {}
        self._train_batch: Callable[[], Any] = lambda: None
        self._updating: threading.Thread | None = None
        self._clips_as_stock = all(
            getattr(getattr(learner, name), "__qualname__", "") == f"Learner.{name}"
            for name in ("postprocess_gradients", "postprocess_gradients_for_module")
        )
        self._forget()
        self._patches = Patches()
        self._patches.wrap(
            learner,
            {
                "_set_slicing_by_batch_id": self._meet_train_batch,
                "before_gradient_based_update": self._meet_step,
                "_update": self._update,
                "compute_losses": self._compute_losses,
                "postprocess_gradients": self._postprocess_gradients,
                "apply_gradients": self._apply_gradients,
            },
        )

    def close(self) -> None:
        self._patches.close()

    def _forget(self) -> None:
        self._batch: Mapping[Any, Any] = {}
        self._outputs: Mapping[Any, Any] = {}
        self._losses: Mapping[Any, Tensor] = {}
        self._terms: dict[Any, dict[str, Any]] = {}
        self._td_errors: list[Any] = []
        self._unclipped: Gradients = {}
        self._allowed = True

    def _meet_train_batch(self, prepare: Callable[..., Any], batch: Any, *, value: bool) -> Any:
        """This sees the batch before it is cut into minibatches."""
        if value:
            self._train_batch = weakref.ref(batch)
        return prepare(batch, value=value)

    def _meet_step(self, before: Callable[..., None], *, timesteps: Mapping[str, Any]) -> None:
        with suppress(KeyError, TypeError, ValueError):  # Offline algorithms sample nothing.
            self._watcher.step = int(timesteps["num_env_steps_sampled_lifetime"])
        before(timesteps=timesteps)

    def _update(self, update: Callable[..., Any], batch: Mapping[Any, Any]) -> Any:
        self._batch, self._updating = batch, threading.current_thread()
        try:
            with self._watcher.around_backward(lambda: map(self._model, batch), self._unfinished):
                return update(batch)
        finally:
            self._updating = None
            self._forget()

    def _compute_losses(self, compute: Callable[..., Any], *, fwd_out: Any, batch: Any) -> Any:
        """A loss returns only its total. Its terms go to the metrics, which skip NaN."""
        self._outputs = fwd_out
        with closing(Patches()) as patches:
            patches.wrap(self._learner.metrics, {"log_value": self._log_value})
            self._losses = compute(fwd_out=fwd_out, batch=batch)
        return self._losses

    def _log_value(self, log: Callable[..., None], key: Any, value: Any, **kwargs: Any) -> None:
        is_term = isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], str)
        if is_term and threading.current_thread() is self._updating:
            if key[1] == "td_error":
                self._td_errors.append(value)
            elif rllib.is_number(value):
                self._terms.setdefault(key[0], {})[key[1]] = rllib.as_number(value)
        log(key, value, **kwargs)

    def _postprocess_gradients(self, clip: Callable[..., Any], gradients: Gradients) -> Any:
        if self._updating:  # Otherwise the user's own code calls it, and there is no batch.
            self._unclipped = gradients
            self._allowed = self._watcher.after_backward(
                lambda: list(map(self._shard, self._policies()))
            )
        return clip(gradients)

    def _apply_gradients(self, apply: Callable[..., None], gradients: Gradients) -> None:
        def by_policy() -> dict[str, Tensors]:
            # With `log_gradients` and no clip RLlib passes none on, and steps with those it has.
            applied = {**self._unclipped, **gradients}
            return {str(each): self._by_layer(each, applied) for each in self._policies()}

        self._watcher.before_optimizer_step(by_policy)
        if self._allowed:
            apply(gradients)
        else:
            rllib.forget_td_errors(self._td_errors)
        self._watcher.after_optimizer_step()

    def _policies(self) -> list[Any]:
        return [policy for policy in self._losses if policy in self._batch]

    def _model(self, policy: Any) -> nn.Module:
        model: nn.Module = self._learner.module[policy].unwrapped()
        return model

    def _weights(self, policy: Any) -> Tensors:
        """All that the policy's optimizers train. What is outside the model has their name."""
        model = self._model(policy)
        if self._layers.get(policy, (None,))[0] is not model:
            trained = {
                weights: name if len(own) == 1 else f"{name}.{index}"
                for name, optimizer in self._learner.get_optimizers_for_module(policy)
                for own in [[p for group in optimizer.param_groups for p in group["params"]]]
                for index, weights in enumerate(own)
            }
            inside = {name: p for name, p in model.named_parameters() if trained.pop(p, None)}
            self._layers[policy] = model, inside | {name: p for p, name in trained.items()}
        return self._layers[policy][1]

    def _by_layer(self, policy: Any, gradients: Gradients) -> Tensors:
        weights = self._weights(policy).items()
        return {name: found for name, each in weights if (found := gradients.get(each)) is not None}

    def _unfinished(self) -> list[Shard]:
        """Of several policies, those before the one that raised have logged their terms."""
        unlogged = [policy for policy in self._batch if policy not in self._terms]
        return list(map(self._shard, unlogged[:1] if self._outputs else unlogged))

    def _shard(self, policy: Any) -> Shard:
        loss = rllib.as_number(self._losses.get(policy, math.nan))
        model, outputs = self._model(policy), self._outputs.get(policy, {})
        distribution = getattr(model, "action_dist_cls", None)
        return Shard(
            policy=str(policy),
            tower=self._tower,
            model=model,
            batch=rllib.columns_of(self._batch[policy]),
            loss=loss,
            terms={**self._terms.get(policy, {}), "total_loss": loss},
            weights=self._weights(policy),
            gradients=self._by_layer(policy, self._unclipped),
            replay_context=functools.partial(self._replay_context, policy),
            log_std=rllib.log_std_of(outputs.get("action_dist_inputs"), distribution),
            unclipped_below=self._clip_of(policy),
        )

    def _clip_of(self, policy: Any) -> float:
        if not self._clips_as_stock:
            return 0.0
        return self._learner.config.get_config_for_module(policy).grad_clip or math.inf

    def _replay_context(self, policy: Any) -> ReplayContext:
        learner = self._learner
        whole = getattr(self._train_batch(), "policy_batches", {})
        train_batch = rllib.columns_of(whole.get(policy, {}))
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
            code=rllib.pickled((type(learner), learner.config, _module_spec(learner))),
            labels=rllib.labels_of(self._batch[policy]),
            train_batch=train_batch,
            train_batch_labels=rllib.labels_of(train_batch),
            sharing_towers=max(learner.config.num_learners, 1),
        )


def _module_spec(learner: Any) -> Any:
    """Of the modules that it has now: some may have been added since it was built."""
    return type(learner._module_spec).from_module(learner.module)

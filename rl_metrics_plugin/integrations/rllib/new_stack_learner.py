"""Makes a learner of the new stack call its watcher in each update."""

import functools
import math
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, cast
from weakref import WeakKeyDictionary

from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from torch import Tensor, nn

from rl_metrics_plugin.integrations.patches import Call, Patches
from rl_metrics_plugin.integrations.rllib.shared import (
    coefficients_of,
    columns_of,
    forget_td_errors,
    is_number,
    labels_of,
    log_std_of,
    real_steps,
    samples_without_lag,
    single_number,
    with_first_ratio,
)
from rl_metrics_plugin.updates.sizes import weight_numbers
from rl_metrics_plugin.updates.tensors import Numbers, Tensors, global_norm, to_host
from rl_metrics_plugin.updates.update import (
    Audited,
    ReplayContext,
    Update,
    UpdateSummary,
    WholeBatch,
)
from rl_metrics_plugin.updates.watcher import UNWATCHED, Watcher

NEW_STACK = "rllib_new"

Gradients = Mapping[Any, Tensor | None]  # By parameter.


class LearnerWrappers:
    """Wraps the methods of an update. Called outside an update, each of them runs as it is."""

    def __init__(self, learner: Any, watcher: Watcher, tower: int = 0) -> None:
        if getattr(learner, "_grad_scalers", None) is not None:
            raise NotImplementedError("with torch_grad_scaler_class, gradients are not to scale")
        if getattr(learner, "_torch_compile_complete_update", False):
            raise NotImplementedError("the whole update is compiled; compile only forward_train")
        self._learner = learner
        self._watcher = watcher
        self._guard = watcher.faults.guard(UNWATCHED)
        self._tower = tower
        self._has_stock_postprocessing = all(
            getattr(getattr(learner, name), "__func__", None) is getattr(Learner, name)
            for name in ("postprocess_gradients", "postprocess_gradients_for_module")
        )
        self._layers: dict[Any, tuple[nn.Module, Tensors]] = {}
        self.lock = threading.Lock()  # It is held in each update, which may have its own thread.
        self.normalizer: Mapping[str, Any] = {}  # The state of the env runners' connectors.
        self._train_batches: dict[Any, dict[str, Any]] = {}  # Each policy's columns, unshuffled.
        self._episodes: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()  # By train batch.
        self._train_episodes: list[Any] = []
        self._wholes: dict[Any, WholeBatch] = {}  # Each policy's part of that train batch.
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
        with watcher.faults.guard("Dumps will not say which episode a bad value came from"):
            self.patches.wrap(
                learner,
                {
                    "_set_slicing_by_batch_id": self._note_train_batch,
                    "after_gradient_based_update": self._forget_train_batch,
                },
            )
            if hasattr(learner, "_make_batch_if_necessary"):
                self.patches.wrap(learner, {"_make_batch_if_necessary": self._note_episodes})

    def _forget_update(self) -> None:
        self._thread: int | None = None  # The one that is in an update.
        self._batch: Mapping[Any, Any] = {}
        self._outputs: Mapping[Any, Any] = {}
        self._losses: Mapping[Any, Tensor] = {}
        self._terms: dict[Any, dict[str, Any]] = {}
        self._td_errors: list[Any] = []
        self._unclipped: Gradients = {}
        self._may_step = True
        self._has_passed = False  # Whether the screen has let the running update pass.

    def _note_train_batch(self, call: Call) -> Any:
        """Remember the train batch, which passes here before it is cut into minibatches."""
        if call.argument(1, "value"):  # Each minibatch passes here too, with False.
            self._keep_train_batch(call.argument(0, "batch"))
        return call.run()

    def _forget_train_batch(self, call: Call) -> Any:
        self._keep_train_batch(None)
        return call.run()

    def _keep_train_batch(self, batch: Any) -> None:
        by_policy = getattr(batch, "policy_batches", {})
        self._train_batches = {policy: columns_of(each) for policy, each in by_policy.items()}
        self._train_episodes = self._episodes.get(batch, []) if by_policy else []
        self._wholes = {}

    def _note_episodes(self, call: Call) -> Any:
        batch = call.run()
        with suppress(AttributeError, TypeError):
            if episodes := call.argument(0, "training_data").episodes:
                self._episodes[batch] = list(episodes)
        return batch

    def _note_step(self, call: Call) -> Any:
        with suppress(KeyError, TypeError, ValueError):  # Offline algorithms sample nothing.
            self._watcher.step = int(
                call.argument(0, "timesteps")["num_env_steps_sampled_lifetime"]
            )
        return call.run()

    def _update(self, call: Call) -> Any:
        self._batch = batch = call.argument(0, "batch")
        self._thread = threading.get_ident()
        try:
            with (
                self.lock,
                self._watcher.around_backward(lambda: map(self._model, batch), self._unfinished),
            ):
                return call.run()
        finally:
            self._forget_update()

    def _compute_losses(self, call: Call) -> Any:
        """Catch the terms of the loss on their way to RLlib's metrics, which would skip a NaN."""
        if self._thread != threading.get_ident():
            return call.run()
        self._outputs = call.argument(0, "fwd_out")
        with closing(Patches()) as patches:
            with self._watcher.faults.guard("The terms of the loss are not seen"):
                patches.wrap(self._learner.metrics, {"log_value": self._log_value})
            self._losses = call.run()
        return self._losses

    def _log_value(self, call: Call) -> Any:
        key = call.argument(0, "key")
        value = call.argument(1, "value")
        is_term = isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], str)
        if is_term and self._thread == threading.get_ident():
            if key[1] == "td_error":
                self._td_errors.append(value)
            elif is_number(value):
                self._terms.setdefault(key[0], {})[key[1]] = single_number(value)
        return call.run()

    def _postprocess_gradients(self, call: Call) -> Any:
        if self._thread != threading.get_ident():
            return call.run()
        self._unclipped = call.argument(0, "gradients_dict")
        with self._guard:
            self._has_passed = self._passes_screen()
        if not self._has_passed:
            self._may_step = self._watcher.after_backward(
                lambda: [*map(self._describe, self._policies())]
            )
        return call.run()

    def _passes_screen(self) -> bool:
        """Screen the update if it is of one policy, and if RLlib is going to leave its norm be."""
        if len(self._batch) != 1:
            return False
        (policy,) = self._batch
        screen = self._watcher.screen_for(str(policy), self._tower)
        batch = self._whole_batch(policy)
        if not (screen and batch and policy in self._losses and self._is_unclipped(policy)):
            return False
        gradients = self._by_layer(policy, self._unclipped)
        if not gradients:
            return False
        terms, numbers = to_host([self._terms_of(policy), {"norm": global_norm(gradients)}])
        norm = numbers["norm"]
        summary = UpdateSummary(self._watcher.step, terms["total_loss"], norm, terms, norm)
        return screen.lets_pass(summary, batch, functools.partial(self._weight_numbers, policy))

    def _is_unclipped(self, policy: Any) -> bool:
        config = self._learner.config.get_config_for_module(policy)
        return self._has_stock_postprocessing and not config.grad_clip

    def _weight_numbers(self, policy: Any) -> Numbers:
        return weight_numbers(self._weights(policy), self._log_std(policy))

    def _apply_gradients(self, call: Call) -> Any:
        def by_policy() -> dict[str, Tensors]:
            # With `log_gradients` and no clip RLlib passes none on, and steps with those it has.
            applied = {**self._unclipped, **call.argument(0, "gradients_dict")}
            return {str(policy): self._by_layer(policy, applied) for policy in self._policies()}

        if self._has_passed or self._thread != threading.get_ident():
            return call.run()
        self._watcher.before_optimizer_step(by_policy)
        returned = call.run() if self._may_step else None
        forget_td_errors(() if self._may_step else self._td_errors)
        self._watcher.after_optimizer_step()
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

    def _unfinished(self) -> list[Update]:
        """Describe the policy whose loss has raised. The policies before it have logged terms."""
        unlogged = [policy for policy in self._batch if policy not in self._terms]
        return list(map(self._describe, unlogged[:1] if self._outputs else unlogged))

    def _describe(self, policy: Any) -> Update:
        terms = self._terms_of(policy)
        loss = terms["total_loss"]
        columns = columns_of(self._batch[policy])
        return Update(
            policy=str(policy),
            tower=self._tower,
            model=self._model(policy),
            live_batch=columns,
            live_loss=loss,
            live_terms=terms,
            live_weights=self._weights(policy),
            live_gradients=self._by_layer(policy, self._unclipped),
            replay_context=functools.partial(self._replay_context, policy),
            log_std=self._log_std(policy),
            real_steps=functools.partial(real_steps, columns),
            whole_batch=self._whole_batch(policy),
            for_audit=functools.partial(self._for_audit, policy, loss, columns),
        )

    def _terms_of(self, policy: Any) -> dict[str, Any]:
        loss = single_number(self._losses.get(policy, math.nan))
        return {**self._terms.get(policy, {}), "total_loss": loss}

    def _log_std(self, policy: Any) -> Tensor | None:
        outputs = self._outputs.get(policy, {}).get("action_dist_inputs")
        return log_std_of(outputs, getattr(self._model(policy), "action_dist_cls", None))

    def _for_audit(self, policy: Any, loss: Any, columns: Mapping[str, Any]) -> Audited:
        learner = self._learner
        optimizers = dict(learner.get_optimizers_for_module(policy)).values()
        if not samples_without_lag(vars(learner.config), columns, optimizers):
            return Audited([loss])

        def new_logp() -> Any:
            kind = cast(Any, self._model(policy)).get_train_action_dist_cls()
            outputs = self._outputs[policy]["action_dist_inputs"]
            return kind.from_logits(outputs).logp(columns["actions"])

        return with_first_ratio(loss, columns, new_logp)

    def _whole_batch(self, policy: Any) -> WholeBatch | None:
        if policy not in self._train_batches:
            return None
        if policy not in self._wholes:
            self._wholes[policy] = WholeBatch(functools.partial(self._train_columns, policy))
        return self._wholes[policy]

    def _train_columns(self, policy: Any) -> dict[str, Any]:
        return self._train_batches.get(policy, {})

    def _replay_context(self, policy: Any) -> ReplayContext:
        learner = self._learner
        train_batch = self._train_columns(policy)
        state = {
            "policy": policy,
            "order": list(self._batch),
            "coefficients": coefficients_of(learner),
            # A loss may read other policies, and those before this one draw random numbers.
            "other_batches": {k: v for k, v in self._batch.items() if k != policy},
            "other_weights": {
                other: self._model(other).state_dict()
                for other in learner.module.keys()  # noqa: SIM118
                if other != policy and isinstance(self._model(other), nn.Module)
            },
        }
        return ReplayContext(
            trainer=NEW_STACK,
            optimizers={k: v.state_dict() for k, v in learner.get_optimizers_for_module(policy)},
            state=state,
            # The spec is of the modules as they are now, since some may have been added.
            code=(type(learner), learner.config, MultiRLModuleSpec.from_module(learner.module)),
            labels=labels_of(self._batch[policy]),
            train_batch=train_batch,
            train_batch_labels=labels_of(train_batch),
            normalizer=self.normalizer,
            details_of=functools.partial(_details_of, self._train_episodes, train_batch),
        )


def _details_of(
    episodes: list[Any], columns: Mapping[str, Any], row: tuple[int, ...]
) -> dict[str, Any]:
    """The rows are the episodes' steps in order, unless they are padded or of several agents."""
    is_single_agent = not any(hasattr(episode, "agent_episodes") for episode in episodes)
    if not is_single_agent or sum(map(len, episodes)) != len(columns.get("rewards", ())):
        return {}
    step = row[0]
    for episode in episodes:
        if step < len(episode):
            info = episode.get_infos(step + 1)
            return {
                "episode": episode.id_,
                "step in the episode": episode.t_started + step,
                "info": info,
            }
        step -= len(episode)
    return {}

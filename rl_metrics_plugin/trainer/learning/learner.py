"""One policy's learner on one tower: its model, its optimizer, and its updates."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.trainer.config import PolicyConfig, scheduled
from rl_metrics_plugin.trainer.learning.collectives import Collectives, RecordedGather, UpdateStats
from rl_metrics_plugin.trainer.learning.description import describe_update, nested
from rl_metrics_plugin.trainer.learning.epochs import Epoch, Settings, TakenUpdate
from rl_metrics_plugin.trainer.learning.losses import Coefficients, of_valid_steps, total_loss
from rl_metrics_plugin.trainer.learning.minibatches import (
    Minibatch,
    Shuffler,
    TrainBatch,
    shuffled_parts,
)
from rl_metrics_plugin.trainer.learning.optimizers import (
    FIRST_LR,
    Optimizer,
    adapted_lr,
    clip_gradients,
    damped_lr,
    norm_after_clipping,
)
from rl_metrics_plugin.trainer.learning.screening import Audience, run_watched
from rl_metrics_plugin.trainer.learning.statistics import ForwardPass, statistics
from rl_metrics_plugin.trainer.learning.targets import TargetPolicy, standardized, with_targets
from rl_metrics_plugin.trainer.models.distributions import masked_like
from rl_metrics_plugin.trainer.models.model import (
    Model,
    ModelSpec,
    Prediction,
    RunningMoments,
    precision_for,
)
from rl_metrics_plugin.trainer.sampling.batches import Batch
from rl_metrics_plugin.updates.forward_state import Buffers
from rl_metrics_plugin.updates.tensors import global_norm
from rl_metrics_plugin.updates.update import Update, WholeBatch
from rl_metrics_plugin.updates.watcher import Watcher

_KL_ROWS = 16  # The KL that the learning rate follows is measured on a batch's first time steps,
_KL_INTERVAL = 8  # and after at least this many updates since the last measurement.
_MAGNET_BATCHES = 20  # Over about this many, the magnet averages the weights.
_MIN_KL_COEFF = 1e-4  # Halving without end would leave it too far down to ever come back.

Minibatches = Callable[[], Iterator[Minibatch]]  # Gives the same ones on each call.


class ImpalaLearner:
    """Trains one policy on one tower, and calls `watcher` at each stage of an update."""

    def __init__(
        self,
        spec: ModelSpec,
        config: PolicyConfig,
        group: Collectives,
        seed: int,
        policy: str = DEFAULT_POLICY,
    ) -> None:
        self.config = config
        self.group = group
        self.policy = policy
        self.has_own_code = spec.config.has_own_code
        self.watcher = Watcher()
        self.saved_copies: list[Tensor] = []  # Room for what `run_watched` goes back to.
        self.model = Model(spec, seed, config.initial_log_std).to(group.device)
        self.model.precision = precision_for(config.precision, spec, group.device)
        self.model.takes_shortcuts = True
        self.return_moments = RunningMoments().to(group.device)
        self.weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._parameters = list(self.weights.values())
        self._statistics = functools.partial(
            statistics, distribution=self.model.distribution, config=config
        )
        self.optimizer = Optimizer(self._parameters, config)
        # A slow average of the model. Its pull keeps self-play from circling an equilibrium.
        self.magnet = _frozen_copy(self.model) if config.magnet_coeff else None

        self.updates = 0
        self.adaptive_lr = FIRST_LR
        self.lr_scale = 1.0  # A rollback lowers it.
        self._lr_adapted_at = 0
        self._scaler_updates = 0  # A batch is scaled again only when this has changed.
        self._seed = seed

    def train_epoch(self, batch: TrainBatch, step: int) -> list[UpdateStats]:
        """Make one pass over a batch. `step` counts the sampled steps, which schedules follow."""
        config = self.config
        self.watcher.step = step
        is_first = batch.epochs == 0
        if is_first:
            self._choose_shortcuts([leaf.flatten(0, 1) for leaf in batch.columns["obs"]])
        is_adaptive = config.lr is None and config.lr_schedule is None
        if is_first and is_adaptive and self.updates >= self._lr_adapted_at + _KL_INTERVAL:
            batch.outputs_before = self._outputs(self.model, batch.columns, _KL_ROWS)
        moments_before = Buffers(
            [self.return_moments] if is_first and config.has_minibatches else []
        )

        minibatches = self._minibatches(batch)
        run = functools.partial(self._run_epoch, batch, minibatches, self._settings(batch, step))
        epoch = run_watched(self, run)

        batch.epochs += 1
        if batch.has_skipped:
            moments_before.restore()
        elif batch.epochs == config.num_epochs:
            self._end_batch(batch, epoch, step)
        return epoch.stats()

    def _run_epoch(
        self, batch: TrainBatch, minibatches: Minibatches, settings: Settings, audience: Audience
    ) -> Epoch:
        updates = []
        for minibatch in minibatches():
            updates.append(self.update(minibatch, settings, audience))
        is_last = batch.epochs + 1 == self.config.num_epochs and not batch.has_skipped
        kl = self._kl_over(batch) if is_last else None
        return Epoch(updates, minibatch, kl)

    def update(self, minibatch: Minibatch, settings: Settings, audience: Audience) -> TakenUpdate:
        """Take one gradient step. `settings` has the values of those that change during a run."""
        config = self.config
        valid_steps = minibatch.valid_steps
        settings = self._with_latest(settings)
        taken = TakenUpdate(valid_steps, settings, self._statistics)
        prediction = None
        loss = None

        def describe(**fields: Any) -> list[Update]:
            return [describe_update(self, minibatch, settings, prediction, **fields)]

        with audience.before_forward().around_backward(self.stateful_modules, describe):
            self.optimizer.zero_grad()
            columns: Batch | None = minibatch.columns
            if valid_steps:
                prediction = self._predict(minibatch)
            current = prediction
            if not config.has_minibatches:  # Then the targets come from this same forward pass.
                columns = self._with_targets(minibatch, prediction)
                current = prediction and prediction.without_last_row()
            if columns and current:
                columns = self._with_latest_target(columns)
                loss = self._loss(columns, current, settings, valid_steps)
                loss.backward()
                taken.forward = ForwardPass.of(columns, current, loss, self.updates)
            self.group.average_gradients(self._parameters, valid_steps)
        # A lone update has no others to wait for, and a custom model's outputs may be views of
        # its weights.
        if self.has_own_code or not config.has_minibatches:
            taken.measure_now()

        gradients = {name: p.grad for name, p in self.weights.items() if p.grad is not None}
        taken.norm = norm = self._as_number(global_norm(gradients))
        watcher = audience.after_backward(minibatch, taken)
        may_step = watcher.after_backward(
            lambda: describe(
                live_loss=0.0 if loss is None else loss,  # A shard with no valid step adds nothing.
                live_terms=taken.terms(),
                live_gradients=gradients,
                live_grad_norm=norm,
                live_clipped_norm=norm_after_clipping(config, norm),
            )
        )
        clip_gradients(self._parameters, config.grad_clip, config.grad_clip_by, norm)
        watcher.before_optimizer_step(lambda: {self.policy: gradients})

        if may_step:
            self.optimizer.step(settings["learning_rate"])
            self.updates += 1
            if minibatch.is_first_epoch:
                self._update_scalers(minibatch.columns)
            self._after_step(taken)
        elif minibatch.batch:
            minibatch.batch.has_skipped = True
        watcher.after_optimizer_step()
        return taken

    def _choose_shortcuts(self, observations: list[Tensor]) -> None:
        self.model.choose_shortcuts(observations, trains=True)

    def _minibatches(self, batch: TrainBatch) -> Minibatches:
        """Prepare what each update of an epoch trains on. Shuffled parts share their targets."""
        is_first_epoch = batch.epochs == 0
        valid_steps = int(batch.valid.sum())
        if self.model.dense and valid_steps and batch.scaled_at != self._scaler_updates:
            batch.scaled_at = self._scaler_updates
            batch.inputs = self.model.dense_inputs(batch.columns["obs"])

        def whole() -> Minibatch:
            gather = RecordedGather(self.group)
            columns = batch.columns
            return Minibatch(
                columns, valid_steps, is_first_epoch, gather, batch, None, batch.inputs
            )

        if self.config.minibatch_size is None:
            return lambda: iter([whole()])

        if batch.shuffler is None:
            has_state = self.model.state_size > 0
            size = self.config.minibatch_size
            batch.shuffler = Shuffler(batch.valid, size, self.group, by_sequence=has_state)
        with torch.no_grad(), _evaluating(self.model):
            prediction = self._predict_for_targets(whole()) if valid_steps else None
            prepared = self._with_targets(whole(), prediction)
        if prepared and is_first_epoch:
            batch.whole = WholeBatch(functools.partial(nested, self.model, prepared))
        deal = batch.shuffler.deal(np.random.default_rng([self._seed, self.updates]))
        return functools.partial(shuffled_parts, batch, prepared, deal)

    def _predict(self, minibatch: Minibatch) -> Prediction:
        columns = minibatch.columns
        dense = self.model.dense
        if dense and minibatch.inputs is not None and not dense.has_hooks:
            shape = minibatch.inputs.shape[:2]
            outputs, values = dense(minibatch.inputs.flatten(0, 1))
            prediction = Prediction(outputs.view(*shape, -1), values.view(shape))
        else:
            prediction = self.model(columns["obs"], columns["first"], columns["state"][0])
        if minibatch.batch and not minibatch.batch.has_masks:
            return prediction
        return prediction._replace(outputs=masked_like(prediction.outputs, columns["outputs"]))

    def _predict_for_targets(self, whole: Minibatch) -> Prediction:
        """Once the target policy is settled for the batch, only the values change."""
        target = whole.batch and whole.batch.target
        if not (target and self.model.dense and whole.inputs is not None):
            return self._predict(whole)
        values = self.model.dense.values(whole.inputs.flatten(0, 1))
        return Prediction(target.outputs, values.view(whole.inputs.shape[:2]))

    def _outputs(self, model: Model, batch: Batch, rows: int | None = None) -> Tensor:
        """Return a policy's outputs for the first `rows` steps, as it would act on them."""
        if not batch.num_sequences:
            return cast(Tensor, batch["outputs"])
        observations = [leaf[:-1][:rows] for leaf in batch["obs"]]
        with _evaluating(model):
            outputs = model.outputs(observations, batch["first"][:-1][:rows], batch["state"][0])
        return of_valid_steps(masked_like(outputs, batch["outputs"][:rows]), batch.valid[:rows])

    def _with_targets(self, whole: Minibatch, prediction: Prediction | None) -> Batch | None:
        """Add the targets to a batch. A shard with no valid step only joins the collectives."""
        config = self.config
        columns = whole.columns
        rewards = columns["rewards"]
        if config.scale_rewards:
            moments = self.return_moments
            if whole.is_first_epoch:
                is_new = columns.valid & columns["fresh"]
                moments.update(columns["discounted_returns"], whole.gather, is_new)
            # Until returns differ there is no scale, and dividing would blow the rewards up.
            rewards = rewards / moments.deviation.where(moments.variance > 1e-8, 1.0)

        prepared = None
        if prediction:
            values = prediction.values.detach()
            target = self._target_policy(whole, prediction)
            prepared = with_targets(columns, rewards, values, target, config)
            if self.magnet:
                prepared["magnet_outputs"] = self._magnet_outputs(self.magnet, whole)
        if not config.standardize_advantages:
            return prepared

        advantages = prepared["advantages"] if prepared else rewards
        advantages, deviation = standardized(advantages, columns.valid, whole.gather)
        if whole.batch and config.has_minibatches and config.scale_rewards:
            whole.batch.advantage_deviation = deviation
        return prepared and Batch(prepared, advantages=advantages)

    def _magnet_outputs(self, magnet: Model, whole: Minibatch) -> Tensor:
        batch = whole.batch
        if batch is None:
            return self._outputs(magnet, whole.columns)
        if batch.magnet_outputs is None:
            batch.magnet_outputs = self._outputs(magnet, whole.columns)
        return batch.magnet_outputs

    def _target_policy(self, whole: Minibatch, current: Prediction) -> TargetPolicy:
        return TargetPolicy.of(whole.columns, current.outputs[:-1], self.model.distribution)

    def _with_latest_target(self, batch: Batch) -> Batch:
        return batch

    def _with_latest(self, settings: Settings) -> Settings:
        """Add the settings that may change within an epoch."""
        return settings

    def _loss(
        self, batch: Batch, current: Prediction, settings: Settings, valid_steps: int
    ) -> Tensor:
        coefficients = Coefficients(settings["entropy_coeff"], settings.get("kl_coeff", 0.0))
        distribution = self.model.distribution
        return total_loss(batch, current, distribution, self.config, coefficients, valid_steps)

    def _as_number(self, value: Tensor | float) -> Tensor | float:
        """Read a value on a CPU. On a GPU it stays there, so that the host need not wait."""
        return value.item() if isinstance(value, Tensor) and value.is_cpu else value

    def _after_step(self, taken: TakenUpdate) -> None:
        """Do what an algorithm has to do after the optimizer's step. IMPALA has nothing."""

    def _update_scalers(self, batch: Batch) -> None:
        if self.model.scalers:
            self._scaler_updates += 1
            observed = [leaf[:-1] for leaf in batch["obs"]]
            self.model.update_scalers(observed, batch.valid & batch["fresh"], self.group.gather)

    def _end_batch(self, batch: TrainBatch, epoch: Epoch, step: int) -> None:
        if (kl := epoch.kl_over_batch()) is not None:
            updates = self.config.num_epochs * (batch.shuffler.count if batch.shuffler else 1)
            is_discrete = not self.model.distribution.num_log_stds
            is_discrete_impala = is_discrete and self.config.algorithm == "IMPALA"
            self.adaptive_lr = adapted_lr(
                self.adaptive_lr, kl, updates, step, is_discrete_impala=is_discrete_impala
            )
            self._lr_adapted_at = self.updates
        if self.config.has_minibatches:  # Only now, so that all epochs have seen the same inputs.
            self._update_scalers(batch.columns)
        if self.magnet:
            self.magnet.move_towards(self.model, 1 / _MAGNET_BATCHES)

    def _kl_over(self, batch: TrainBatch) -> Tensor | None:
        """Return how far a batch has moved the policy, if the learning rate is due to follow that.

        The KL from the behaviour policy would not do: its lag alone would push the rate down.
        """
        if batch.outputs_before is None:
            return None
        kl = torch.zeros((), device=self.group.device)
        steps = int(batch.valid[:_KL_ROWS].sum())
        if steps:
            outputs_after = self._outputs(self.model, batch.columns, _KL_ROWS)
            kl = self.model.distribution.kl(batch.outputs_before, outputs_after).sum() / steps
        self.group.average([kl], steps)
        return kl

    def _settings(self, batch: TrainBatch, step: int) -> Settings:
        """Return the values that an epoch uses for the settings that change during a run."""
        config = self.config
        lr: Tensor | float = self.adaptive_lr
        if config.lr is not None or config.lr_schedule is not None:
            lr = scheduled(config.lr_schedule, config.lr or 0.0, step)
        elif batch.advantage_deviation is not None:
            lr = self._as_number(damped_lr(self.adaptive_lr, batch.advantage_deviation))
        lr = self.lr_scale * lr
        settings: Settings = {
            "learning_rate": lr.float() if isinstance(lr, Tensor) else lr,
            "entropy_coeff": scheduled(config.entropy_coeff_schedule, config.entropy_coeff, step),
        }
        if batch.shuffler:
            settings["updates_per_batch"] = batch.shuffler.count * config.num_epochs
        return settings

    def stateful_modules(self) -> list[nn.Module]:
        return [self.model, self.return_moments] if self.config.scale_rewards else [self.model]

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "opt_type": self.config.opt_type,
            "optimizer": dict(self.optimizer.state),
            "return_moments": self.return_moments.state_dict(),
            "updates": self.updates,
            "adaptive_lr": self.adaptive_lr,
            "lr_scale": self.lr_scale,
            **({"magnet": self.magnet.state_dict()} if self.magnet else {}),
        }

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        """Replace some or all of the weights, before the first update."""
        self.model.load_state_dict(weights, strict=False)
        if self.magnet:
            self.magnet.copy_weights(self.model)

    def load_state(self, state: dict[str, Any]) -> None:
        """Load what `state` returned. The settings stay those of the config, as PBT needs."""
        self.model.load_state_dict(state["model"])
        if self.magnet:
            self.magnet.load_state_dict(state.get("magnet") or state["model"])
        self.return_moments.load_state_dict(state["return_moments"])
        self.updates = self._lr_adapted_at = state["updates"]
        self.adaptive_lr = state["adaptive_lr"]
        self.lr_scale = state["lr_scale"]
        is_same_optimizer = state["opt_type"] == self.config.opt_type
        self.optimizer.load_state(state["optimizer"] if is_same_optimizer else {})


class AppoLearner(ImpalaLearner):
    """Trains with APPO's clipped surrogate and KL penalty, and keeps its target network."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.target = _frozen_copy(self.model)
        self.kl_coeff = self.config.kl_coeff
        self._latest: TakenUpdate | None = None  # Only if the KL penalty follows it.
        self._refreshed_at: int | None = None  # The count of updates at the last refresh.

    def _choose_shortcuts(self, observations: list[Tensor]) -> None:
        super()._choose_shortcuts(observations)
        self.target.choose_shortcuts(observations, trains=False)

    def _end_batch(self, batch: TrainBatch, epoch: Epoch, step: int) -> None:
        super()._end_batch(batch, epoch, step)
        if self.config.target_network_update_freq is None:
            self._refresh_target()

    def _target_policy(self, whole: Minibatch, current: Prediction) -> TargetPolicy:
        batch = whole.batch
        if batch and batch.target:
            return batch.target
        is_settled = not self.config.target_network_update_freq  # For all epochs of the batch.
        is_same_network = self._refreshed_at == self.updates and self.config.has_minibatches
        if is_settled and is_same_network:
            outputs = current.outputs[:-1]
        else:
            outputs = self._outputs(self.target, whole.columns)
        target = TargetPolicy.of(whole.columns, outputs, self.model.distribution)
        if batch and is_settled:
            batch.target = target
        return target

    def _with_latest_target(self, batch: Batch) -> Batch:
        """The target network may have been refreshed since the epoch began."""
        if not (self.config.has_minibatches and self.config.target_network_update_freq):
            return batch
        outputs = self.target.outputs(batch["obs"], batch["first"], batch["state"][0])
        outputs = of_valid_steps(masked_like(outputs, batch["outputs"]), batch.valid)
        log_prob = self.model.distribution.log_prob(outputs, batch["actions"])
        return Batch(batch, target_outputs=outputs, log_rho=log_prob - batch["action_logp"])

    def _with_latest(self, settings: Settings) -> Settings:
        return {**settings, "kl_coeff": self.kl_coeff} if self.config.use_kl_loss else settings

    def _after_step(self, taken: TakenUpdate) -> None:
        if self.config.use_kl_loss:
            self._latest = taken
        period = self.config.target_network_update_freq
        if period and self.updates % period == 0:
            self._refresh_target()

    def _refresh_target(self) -> None:
        if latest := self._latest:
            kl = torch.zeros((), device=self.group.device) + latest.terms().get("target_kl", 0.0)
            self.group.average([kl], latest.valid_steps)
            self.kl_coeff = adapted(self.kl_coeff, kl.item(), self.config.kl_target)
        self.target.copy_weights(self.model)
        self._refreshed_at = self.updates

    def state(self) -> dict[str, Any]:
        kl = {"kl_coeff": self.kl_coeff, "first_kl_coeff": self.config.kl_coeff}
        return {**super().state(), "target": self.target.state_dict(), **kl}

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        super().start_from(weights)
        self.target.copy_weights(self.model)

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.target.load_state_dict(state["target"])
        self._refreshed_at = None
        unchanged = state["first_kl_coeff"] == self.config.kl_coeff
        self.kl_coeff = state["kl_coeff"] if unchanged else self.config.kl_coeff


def new_learner(
    spec: ModelSpec, config: PolicyConfig, group: Collectives, seed: int, policy: str
) -> ImpalaLearner:
    kind = AppoLearner if config.algorithm == "APPO" else ImpalaLearner
    return kind(spec, config, group, seed, policy)


def adapted(kl_coeff: float, kl: float, kl_target: float) -> float:
    """Return the weight of the KL penalty, moved so that the KL comes closer to its target."""
    if kl > 2 * kl_target:
        return kl_coeff * 1.5
    if kl < kl_target / 2:
        return max(kl_coeff / 2, min(kl_coeff, _MIN_KL_COEFF))
    return kl_coeff


def _frozen_copy(model: Model) -> Model:
    return copy.deepcopy(model).requires_grad_(False).eval()


@contextmanager
def _evaluating(model: Model) -> Iterator[None]:
    """Turn a custom model's dropout and batch statistics off, for a pass that trains nothing."""
    is_switched = model.training and model.spec.config.has_own_code
    if is_switched:
        model.eval()
    try:
        yield
    finally:
        if is_switched:
            model.train()

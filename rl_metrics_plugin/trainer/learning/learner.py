"""One policy's learner on one tower: its model, its optimizer, and its updates."""

import copy
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY
from rl_metrics_plugin.trainer.checkpoint import code_of, describe_model
from rl_metrics_plugin.trainer.config import PolicyConfig, scheduled
from rl_metrics_plugin.trainer.learning.collectives import Collectives, RecordedGather, UpdateStats
from rl_metrics_plugin.trainer.learning.losses import (
    Coefficients,
    Stats,
    appo_loss,
    impala_loss,
    of_valid_steps,
    standardized,
    with_targets,
)
from rl_metrics_plugin.trainer.learning.minibatches import Minibatch, Shuffler, TrainBatch
from rl_metrics_plugin.trainer.learning.optimizers import (
    FIRST_LR,
    adapted_lr,
    clip_gradients,
    damped_lr,
    load_moments,
    new_optimizer,
)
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
from rl_metrics_plugin.updates.tensors import Numbers, global_norm, to_host
from rl_metrics_plugin.updates.update import (
    Audited,
    ColumnsOnDemand,
    ReplayContext,
    Update,
    WholeBatch,
)
from rl_metrics_plugin.updates.watcher import Watcher

BUNDLED = "bundled"  # The `trainer` of its dumps.

_KL_ROWS = 16  # The KL that the learning rate follows is measured on a batch's first time steps,
_KL_INTERVAL = 8  # and after at least this many updates since the last measurement.
_MAGNET_BATCHES = 20  # Over about this many, the magnet averages the weights.
_MIN_KL_COEFF = 1e-4  # Halving without end would leave it too far down to ever come back.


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
        self.watcher = Watcher()
        self.model = Model(spec, seed, config.initial_log_std).to(group.device)
        self.model.precision = precision_for(config.precision, spec, group.device)
        self.model.takes_shortcuts = True
        self.return_moments = RunningMoments().to(group.device)
        self.weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._parameters = list(self.weights.values())
        self.optimizer = new_optimizer(self._parameters, config)
        # A slow average of the model. Its pull keeps self-play from circling an equilibrium.
        self.magnet = _frozen_copy(self.model) if config.magnet_coeff else None

        self.updates = 0
        self.adaptive_lr = FIRST_LR
        self.lr_scale = 1.0  # A rollback lowers it.
        self._lr_adapted_at = 0
        self._seed = seed

    def train_epoch(self, batch: TrainBatch, step: int) -> list[UpdateStats]:
        """Make one pass over a batch. `step` counts the sampled steps, which schedules follow."""
        config = self.config
        self.watcher.step = step
        is_adaptive = config.lr is None and config.lr_schedule is None
        if batch.epochs == 0 and is_adaptive and self.updates >= self._lr_adapted_at + _KL_INTERVAL:
            batch.outputs_before = self._outputs(self.model, batch.columns, _KL_ROWS)

        stats = [
            self.update(each, self._settings(batch, step)) for each in self._minibatches(batch)
        ]

        batch.epochs += 1
        if batch.epochs == config.num_epochs and not batch.has_skipped:
            self._end_batch(batch, step)
        return stats

    def update(self, minibatch: Minibatch, settings: dict[str, float]) -> UpdateStats:
        """Take one gradient step. `settings` has the values of those that change during a run."""
        config = self.config
        valid_steps = minibatch.valid_steps
        prediction = None
        loss = None
        terms: Stats = {}

        def describe(**fields: Any) -> list[Update]:
            return [self._describe(minibatch, settings, prediction, **fields)]

        with self.watcher.around_backward(self._stateful_modules, describe):
            self.optimizer.zero_grad()
            columns: Batch | None = minibatch.columns
            if valid_steps:
                prediction = self._predict(minibatch.columns)
            current = prediction
            if not config.has_minibatches:  # Then the targets come from this same forward pass.
                columns = self._with_targets(minibatch, prediction)
                current = prediction and prediction.without_last_row()
            if columns and current:
                loss, terms = self._loss(columns, current, settings["entropy_coeff"])
                loss.backward()
            self.group.average_gradients(self._parameters, valid_steps)

        gradients = {name: p.grad for name, p in self.weights.items() if p.grad is not None}
        stats, norm = self._as_numbers(terms, global_norm(gradients))
        may_step = self.watcher.after_backward(
            lambda: describe(
                live_loss=0.0 if loss is None else loss,  # A shard with no valid step adds nothing.
                live_terms=stats,
                live_gradients=gradients,
                live_grad_norm=norm,
            )
        )
        clip_gradients(self._parameters, config.grad_clip, config.grad_clip_by, norm)
        self.watcher.before_optimizer_step(lambda: {self.policy: gradients})

        lag = self._policy_lag(minibatch)
        if may_step:
            self.optimizer.param_groups[0]["lr"] = settings["learning_rate"]
            self.optimizer.step()
            self.updates += 1
            if minibatch.is_first_epoch:
                self._update_scalers(minibatch.columns)
            self._after_step(valid_steps, stats)
        elif minibatch.batch:
            minibatch.batch.has_skipped = True
        self.watcher.after_optimizer_step()
        return UpdateStats(valid_steps, {**stats, **lag}, settings)

    def _minibatches(self, batch: TrainBatch) -> Iterator[Minibatch]:
        """Yield what each update of an epoch trains on. Shuffled parts share their targets."""
        is_first_epoch = batch.epochs == 0
        gather = RecordedGather(self.group)
        whole = Minibatch(batch.columns, int(batch.valid.sum()), is_first_epoch, gather, batch)
        if self.config.minibatch_size is None:
            yield whole
            return

        if batch.shuffler is None:
            has_state = self.model.state_size > 0
            size = self.config.minibatch_size
            batch.shuffler = Shuffler(batch.valid, size, self.group, by_sequence=has_state)
        moments_before = Buffers([self.return_moments])
        with torch.no_grad(), _evaluating(self.model):
            prediction = self._predict(batch.columns) if whole.valid_steps else None
            prepared = self._with_targets(whole, prediction)
        if prepared and is_first_epoch:
            batch.whole = WholeBatch(functools.partial(self._nested, prepared))

        by_unit = prepared and prepared.map(batch.shuffler.as_units)
        rng = np.random.default_rng([self._seed, self.updates])
        for units, valid_steps in batch.shuffler.deal(rng):
            select = functools.partial(torch.index_select, dim=1, index=units)
            columns = by_unit.map(select) if by_unit else batch.columns
            yield Minibatch(columns, valid_steps, False, RecordedGather(self.group), batch, units)
        if is_first_epoch and batch.has_skipped:
            moments_before.restore()

    def _predict(self, batch: Batch) -> Prediction:
        outputs, values, losses = self.model(batch["obs"], batch["first"], batch["state"][0])
        return Prediction(masked_like(outputs, batch["outputs"]), values, losses)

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
            outputs = self._target_outputs(whole, prediction)
            prepared = with_targets(
                columns, rewards, values, outputs, self.model.distribution, config
            )
            if self.magnet:
                prepared["magnet_outputs"] = self._magnet_outputs(self.magnet, whole)
        if not config.standardize_advantages:
            return prepared

        advantages = prepared["advantages"] if prepared else rewards
        advantages, deviation = standardized(advantages, columns.valid, whole.gather)
        if whole.batch and config.has_minibatches and config.scale_rewards:
            whole.batch.advantage_deviation = deviation.item()
        return prepared and Batch(prepared, advantages=advantages)

    def _magnet_outputs(self, magnet: Model, whole: Minibatch) -> Tensor:
        batch = whole.batch
        if batch is None:
            return self._outputs(magnet, whole.columns)
        if batch.magnet_outputs is None:
            batch.magnet_outputs = self._outputs(magnet, whole.columns)
        return batch.magnet_outputs

    def _target_outputs(self, whole: Minibatch, current: Prediction) -> Tensor:
        """Return the outputs of the policy whose values and advantages are estimated."""
        return current.outputs[:-1].detach()

    def _loss(
        self, batch: Batch, current: Prediction, entropy_coeff: float
    ) -> tuple[Tensor, Stats]:
        coefficients = Coefficients(entropy_coeff)
        return impala_loss(batch, current, self.model.distribution, self.config, coefficients)

    @torch.no_grad()
    def _as_numbers(self, terms: Stats, norm: Tensor | float) -> tuple[Numbers, Tensor | float]:
        """Read the values on a CPU. On a GPU only detach them, so that the host need not wait."""
        if self.group.device.type != "cpu":
            return {name: term.detach() for name, term in terms.items()}, norm
        groups: list[Numbers] = [terms, {"norm": norm}]
        stats, norms = to_host(groups)
        return stats, norms["norm"]

    def _policy_lag(self, minibatch: Minibatch) -> Numbers:
        if not minibatch.valid_steps:
            return {}
        lags = (self.updates - minibatch.columns["version"]) * minibatch.columns.valid
        return {"policy_lag": lags.sum() / minibatch.valid_steps}

    def _after_step(self, valid_steps: int, stats: Numbers) -> None:
        """Do what an algorithm has to do after the optimizer's step. IMPALA has nothing."""

    def _update_scalers(self, batch: Batch) -> None:
        if self.model.scalers:
            observed = [leaf[:-1] for leaf in batch["obs"]]
            self.model.update_scalers(observed, batch.valid & batch["fresh"], self.group.gather)

    def _end_batch(self, batch: TrainBatch, step: int) -> None:
        if batch.outputs_before is not None:
            self._adapt_lr(batch, batch.outputs_before, step)
        if self.config.has_minibatches:  # Only now, so that all epochs have seen the same inputs.
            self._update_scalers(batch.columns)
        if self.magnet:
            self.magnet.move_towards(self.model, 1 / _MAGNET_BATCHES)

    def _adapt_lr(self, batch: TrainBatch, outputs_before: Tensor, step: int) -> None:
        # Not by the KL from the behaviour policy: its lag alone would push the rate to its floor.
        kl = torch.zeros((), device=self.group.device)
        steps = int(batch.valid[:_KL_ROWS].sum())
        if steps:
            outputs_after = self._outputs(self.model, batch.columns, _KL_ROWS)
            kl = self.model.distribution.kl(outputs_before, outputs_after).sum() / steps
        self.group.average([kl], steps)
        updates = self.config.num_epochs * (batch.shuffler.count if batch.shuffler else 1)
        self.adaptive_lr = adapted_lr(self.adaptive_lr, kl.item(), updates, step)
        self._lr_adapted_at = self.updates

    def _settings(self, batch: TrainBatch, step: int) -> dict[str, float]:
        """Return the values that the next update uses for the settings that change during a run."""
        config = self.config
        lr = (
            damped_lr(self.adaptive_lr, batch.advantage_deviation)
            if config.lr is None
            else config.lr
        )
        settings = {
            "learning_rate": self.lr_scale * scheduled(config.lr_schedule, lr, step),
            "entropy_coeff": scheduled(config.entropy_coeff_schedule, config.entropy_coeff, step),
        }
        if batch.shuffler:
            settings["updates_per_batch"] = batch.shuffler.count * config.num_epochs
        return settings

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "opt_type": self.config.opt_type,
            "optimizer": self.optimizer.state_dict()["state"],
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
        load_moments(self.optimizer, state["optimizer"] if is_same_optimizer else {})

    # Nothing below runs unless the learner is watched.

    def _stateful_modules(self) -> list[nn.Module]:
        return [self.model, self.return_moments] if self.config.scale_rewards else [self.model]

    def _nested(self, batch: Batch) -> dict[str, Any]:
        """Return the columns with the observations nested as their space is."""
        return {**batch, "obs": self.model.observations.unflatten(batch["obs"])}

    def _describe(
        self,
        minibatch: Minibatch,
        settings: dict[str, float],
        prediction: Prediction | None,
        **fields: Any,
    ) -> Update:
        log_stds = self.model.distribution.num_log_stds
        return Update(
            policy=self.policy,
            tower=self.group.rank,
            model=self.model,
            live_batch=ColumnsOnDemand(functools.partial(self._nested, minibatch.columns)),
            live_weights=self.weights,
            log_std=prediction.outputs[..., -log_stds:] if log_stds and prediction else None,
            real_steps=lambda: minibatch.columns.valid,
            is_empty=not minibatch.valid_steps,
            whole_batch=minibatch.batch.whole if minibatch.batch else None,
            replay_context=functools.partial(self._replay_context, minibatch, settings),
            for_audit=functools.partial(
                self._for_audit, minibatch, prediction, fields.get("live_loss")
            ),
            **fields,
        )

    def _for_audit(self, minibatch: Minibatch, prediction: Prediction | None, loss: Any) -> Audited:
        columns = minibatch.columns
        if prediction is None or self.updates:  # From then on, its samples lag.
            return Audited([loss])
        log_prob = functools.partial(self.model.distribution.log_prob, actions=columns["actions"])
        shown = {
            "logp": log_prob(of_valid_steps(columns["outputs"], columns.valid)),
            "new_logp": log_prob(
                of_valid_steps(prediction.outputs[: len(columns.valid)], columns.valid)
            ),
        }
        # Only a custom model can differ between samplers and towers by more than their precision.
        is_rounded = not self.model.spec.config.has_own_code or self.config.precision == "bfloat16"
        return Audited([loss], shown, columns.valid, is_low_precision=is_rounded)

    def _replay_context(self, minibatch: Minibatch, settings: dict[str, float]) -> ReplayContext:
        spec = self.model.spec
        state = {
            "config": {**vars(self.config), "precision": self.model.precision},
            "spec": describe_model(spec),
            "learner": {**self.state(), "model": None, "optimizer": {}},
            "valid_steps": minibatch.valid_steps,
            "is_first_epoch": minibatch.is_first_epoch,
            "entropy_coeff": settings["entropy_coeff"],
            "gathered": minibatch.gather.results,
        }
        code = SimpleNamespace(**code_of(spec.config)) if spec.config.has_own_code else None

        batch = minibatch.batch
        assert batch
        whole_labels = _labels(batch.columns)
        labels = whole_labels
        is_part = minibatch.columns is not batch.columns
        if batch.shuffler and is_part:
            by_unit = {name: batch.shuffler.as_units(rows[:-1]) for name, rows in labels.items()}
            labels = {name: units[:, minibatch.units] for name, units in by_unit.items()}
        optimizer = {
            "state": self.optimizer.state_dict()["state"],
            "param_groups": [{"lr": settings["learning_rate"]}],
        }
        return ReplayContext(
            trainer=BUNDLED,
            optimizers={"default": optimizer},
            state=state,
            code=code,
            labels=labels,
            train_batch=self._nested(batch.columns) if is_part else {},
            train_batch_labels=whole_labels,
            precision=self.model.precision,
        )


class AppoLearner(ImpalaLearner):
    """Trains with APPO's clipped surrogate and KL penalty, and keeps its target network."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.target = _frozen_copy(self.model)
        self.kl_coeff = self.config.kl_coeff
        self._latest_kl: tuple[Tensor | float, int] = 0.0, 0  # With its valid steps.
        self._refreshed_at: int | None = None  # The count of updates at the last refresh.

    def _end_batch(self, batch: TrainBatch, step: int) -> None:
        super()._end_batch(batch, step)
        if self.config.target_network_update_freq is None:
            self._refresh_target()

    def _target_outputs(self, whole: Minibatch, current: Prediction) -> Tensor:
        batch = whole.batch
        if batch is None or self.config.target_network_update_freq:
            return self._outputs(self.target, whole.columns)
        if batch.target_outputs is None:  # The target stays the same for all of its epochs.
            is_same_network = self._refreshed_at == self.updates and self.config.has_minibatches
            if is_same_network:
                batch.target_outputs = of_valid_steps(current.outputs[:-1], whole.columns.valid)
            else:
                batch.target_outputs = self._outputs(self.target, whole.columns)
        return batch.target_outputs

    def _loss(
        self, batch: Batch, current: Prediction, entropy_coeff: float
    ) -> tuple[Tensor, Stats]:
        config = self.config
        distribution = self.model.distribution
        if config.has_minibatches and config.target_network_update_freq:
            # The target network may have been refreshed since the epoch began.
            outputs = self.target.outputs(batch["obs"], batch["first"], batch["state"][0])
            outputs = of_valid_steps(masked_like(outputs, batch["outputs"]), batch.valid)
            log_rho = distribution.log_prob(outputs, batch["actions"]) - batch["action_logp"]
            batch = Batch(batch, target_outputs=outputs, log_rho=log_rho)
        coefficients = Coefficients(entropy_coeff, self.kl_coeff if config.use_kl_loss else 0.0)
        return appo_loss(batch, current, distribution, config, coefficients)

    def _after_step(self, valid_steps: int, stats: Numbers) -> None:
        self._latest_kl = stats.get("target_kl", 0.0), valid_steps
        period = self.config.target_network_update_freq
        if period and self.updates % period == 0:
            self._refresh_target()

    def _refresh_target(self) -> None:
        if self.config.use_kl_loss:
            latest, valid_steps = self._latest_kl
            kl = torch.zeros((), device=self.group.device) + latest
            self.group.average([kl], valid_steps)
            self.kl_coeff = adapted(self.kl_coeff, kl.item(), self.config.kl_target)
        self.target.copy_weights(self.model)
        self._refreshed_at = self.updates

    def _settings(self, batch: TrainBatch, step: int) -> dict[str, float]:
        settings = super()._settings(batch, step)
        if self.config.use_kl_loss:
            settings["kl_coeff"] = self.kl_coeff
        return settings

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


def _labels(batch: Batch) -> dict[str, Tensor]:
    """Say where each row came from, as [T + 1, B]. Step 0 acts on the first observation."""
    sampler, environment, before = batch["source"]
    steps = torch.cat([before[None], before + batch.valid.cumsum(0)])
    return {
        "sampler": sampler.expand_as(steps),
        "environment": environment.expand_as(steps),
        "step": steps,
    }

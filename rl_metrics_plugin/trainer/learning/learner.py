"""One policy's learner: its model, its optimizer, and one epoch of updates."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import nan
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_metrics_plugin.diagnostics.forward_state import Buffers
from rl_metrics_plugin.diagnostics.hooks import Numbers, Tensors, UpdateHooks, WholeBatch
from rl_metrics_plugin.diagnostics.norms import global_norm
from rl_metrics_plugin.diagnostics.tensors import read
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from ..config import Config, scheduled
from ..data.device_loader import Loaded
from ..data.fragment import Fragment
from ..models.distributions import masked_like
from ..models.model import Model, ModelSpec, Prediction
from ..models.normalizers import RunningMoments
from ..models.precision import precision_for
from . import learning_rate
from .collectives import Collectives
from .losses import Coefficients, Stats, impala_loss, of_valid_steps
from .minibatches import Minibatch, Shuffler
from .optimizers import Optimizer, clip_gradients
from .shards import columns_of, describe_shard
from .targets import standardized, with_targets
from .update_stats import UpdateStats

_DISCRETE_ENTROPY_COEFF = 0.01
_KL_ROWS = 16  # The KL that the learning rate follows is measured on a batch's first time steps,
_KL_INTERVAL = 8  # and after at least this many updates since the last measurement.


@dataclasses.dataclass
class TrainBatch:
    """One tower's shard of a batch, with what its epochs share."""

    loaded: Loaded
    epochs: int = 0  # How many epochs it has been trained on so far.
    has_skipped: bool = False  # A rule has skipped one of its updates.
    shuffler: Shuffler | None = None
    units: Tensor | None = None  # The indices of the current minibatch's steps or fragments.
    whole: WholeBatch | None = None  # What the first epoch's minibatches are cut from.
    target_outputs: Tensor | None = None
    outputs_before: Tensor | None = None  # What the policy gave before the first epoch.
    advantage_deviation: float = nan  # In the current epoch, if the rewards are scaled.


class ImpalaLearner:
    """Trains one policy on one tower, and calls `hooks` at each stage of an update."""

    def __init__(
        self,
        spec: ModelSpec,
        config: Config,
        group: Collectives,
        seed: int,
        policy: str = DEFAULT_POLICY,
    ) -> None:
        self.config, self.group, self.policy, self.hooks = config, group, policy, UpdateHooks()
        self.model = Model(spec, seed, config.initial_log_std).to(group.device)
        self.model.precision = precision_for(config.precision, spec, group.device)
        self.model.skips_repeated_patches = True
        self.return_moments = RunningMoments().to(group.device)
        self.updates, self.adaptive_lr = 0, learning_rate.FIRST
        self.lr_scale = 1.0  # A rollback lowers it.
        self.weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._parameters, self._seed, self._lr_adapted_at = list(self.weights.values()), seed, 0
        self.optimizer = Optimizer(self._parameters, config)
        # Of the current update, for a dump: its batch, the model's outputs, and what the towers
        # have sent each other. A replay has no other towers, so it reads the last from `to_gather`.
        self.batch: TrainBatch | None = None
        self.latest_outputs: Tensor | None = None
        self.gathered: list[Tensor] = []
        self.to_gather: list[Tensor] = []
        # The current update's global gradient norm, if the clip needs it.
        self.grad_norm: Tensor | float | None = None

    def train_epoch(self, batch: TrainBatch, step: int) -> list[UpdateStats]:
        """Make one pass over a batch. `step` counts the sampled steps, which schedules follow."""
        config, (fragment, valid) = self.config, batch.loaded
        self.batch, self.hooks.step, is_first = batch, step, batch.epochs == 0
        if is_first:
            self._begin_batch(batch)
        if config.has_minibatches:
            stats = self._train_minibatches(batch, step)
        else:
            stats = [self._update(fragment, int(valid.sum()), is_first, step)]
        batch.epochs += 1
        if batch.epochs == config.num_epochs and not batch.has_skipped:
            self._end_batch(batch)
        self.batch = None
        return stats

    def _begin_batch(self, batch: TrainBatch) -> None:
        is_adaptive = self.config.lr is None and self.config.lr_schedule is None
        if is_adaptive and self.updates >= self._lr_adapted_at + _KL_INTERVAL:
            batch.outputs_before = self._outputs(self.model, batch.loaded.batch, _KL_ROWS)

    def _end_batch(self, batch: TrainBatch) -> None:
        fragment, valid = batch.loaded
        if batch.outputs_before is not None:
            # Not the KL from the behaviour policy: its lag alone would push the rate to its floor.
            kl, steps = torch.zeros((), device=self.group.device), int(valid[:_KL_ROWS].sum())
            if steps:
                after = self._outputs(self.model, fragment, _KL_ROWS)
                kl = self.model.distribution.kl(batch.outputs_before, after).sum() / steps
            self.group.average([kl], steps)
            updates = self.config.num_epochs * (batch.shuffler.count if batch.shuffler else 1)
            self.adaptive_lr = learning_rate.adapted_lr(
                self.adaptive_lr, kl.item(), updates, self.hooks.step
            )
            self._lr_adapted_at = self.updates
        if self.config.has_minibatches:  # Only now, so that all epochs have seen the same inputs.
            self._update_scalers(fragment)

    def _update_scalers(self, batch: Fragment[Tensor]) -> None:
        if self.model.scalers:
            observed = [leaf[:-1] for leaf in batch.observations]
            self.model.update_scalers(observed, batch.valid & batch.fresh, self.group.gather)

    def _train_minibatches(self, batch: TrainBatch, step: int) -> list[UpdateStats]:
        """Compute the targets with the current critic, and update on each shuffled minibatch."""
        (fragment, valid), is_first = batch.loaded, batch.epochs == 0
        size, has_lstm = self.config.minibatch_size or 0, self.model.state_size > 0
        batch.shuffler = shuffler = batch.shuffler or Shuffler(
            valid, size, self.group, by_column=has_lstm
        )
        moments_before, self.gathered = Buffers([self.return_moments]), []
        with torch.no_grad(), _evaluating(self.model):
            prediction = self._predict(fragment) if valid.any() else None
            whole = self._prepare(fragment, prediction, is_first)
        units = whole and whole.map(shuffler.as_units)
        if whole and is_first:
            batch.whole = WholeBatch(functools.partial(columns_of, self, whole))
        stats = []
        for batch.units, valid_steps in shuffler.deal(
            np.random.default_rng([self._seed, self.updates])
        ):
            select = functools.partial(torch.index_select, dim=1, index=batch.units)
            stats.append(
                self._update(units.map(select) if units else fragment, valid_steps, False, step)
            )
        if is_first and batch.has_skipped:
            moments_before.restore()
        return stats

    def _update(
        self, batch: Fragment[Tensor] | Minibatch, valid_steps: int, first_epoch: bool, step: int
    ) -> UpdateStats:
        """Take one gradient step."""
        settings = self._settings(step)
        self.optimizer.lr = settings["cur_lr"]
        stats, may_step = self.backward(batch, valid_steps, first_epoch, settings["entropy_coeff"])
        if valid_steps:
            stats["policy_lag"] = ((self.updates - batch.version) * batch.valid).sum() / valid_steps
        config = self.config
        clip_gradients(self._parameters, config.grad_clip, config.grad_clip_by, self.grad_norm)
        self.hooks.before_optimizer_step(lambda: {self.policy: self._gradients()})
        if may_step:
            self.optimizer.step()
            self.updates += 1
            if first_epoch and isinstance(batch, Fragment):
                self._update_scalers(batch)
            self._after_step(valid_steps, stats)
        elif self.batch:
            self.batch.has_skipped = True
        self.hooks.after_optimizer_step()
        return UpdateStats(valid_steps, stats, settings)

    def backward(
        self, batch: Fragment[Tensor] | Minibatch, *arguments: Any
    ) -> tuple[dict[str, Any], bool]:
        """Run `_compute_gradients` between the hooks. Return its stats, and whether to step.

        `arguments` go to that method as they are. A dump stores them, so a replay can repeat it.
        """
        config, shard = self.config, functools.partial(describe_shard, self, batch, arguments)
        stateful = [self.model, self.return_moments] if config.scale_rewards else [self.model]
        # Without minibatches, the moments of the returns are updated in this pass.
        updates_moments = config.scale_rewards and not config.has_minibatches
        self.latest_outputs, self.gathered, self.grad_norm = None, [], None
        with self.hooks.around_backward(
            lambda: stateful,
            lambda: [shard({"total_loss": nan}, {}, None)],
            is_pure=not updates_moments and self.model.spec.config.custom_model is None,
        ):
            stats = self._compute_gradients(batch, *arguments)
        gradients = self._gradients()
        clips_by_norm = config.grad_clip is not None and config.grad_clip_by == "global_norm"
        terms, norm = self._as_numbers(
            stats, {"norm": global_norm(gradients)} if clips_by_norm else {}
        )
        self.grad_norm, loss = norm.get("norm"), stats.get("total_loss")
        return dict(terms), self.hooks.after_backward(lambda: [shard(terms, gradients, loss)])

    @torch.no_grad()
    def _as_numbers(self, *groups: Numbers) -> Sequence[Numbers]:
        """Read the values on a CPU. On a GPU only detach them, so that the host need not wait."""
        if self.group.device.type == "cpu":
            return read(groups)
        return [
            {k: v.detach() if isinstance(v, Tensor) else v for k, v in g.items()} for g in groups
        ]

    def _compute_gradients(
        self,
        batch: Fragment[Tensor] | Minibatch,
        valid_steps: int,
        first_epoch: bool,
        entropy_coeff: float,
    ) -> Stats:
        """Compute the gradients of the mean loss over the valid steps of all towers."""
        self.optimizer.zero_grad()
        prediction = self._predict(batch) if valid_steps else None
        # A whole batch gets its targets from this same forward pass.
        if self.config.has_minibatches:
            minibatch = batch if isinstance(batch, Minibatch) else None
        else:
            assert isinstance(batch, Fragment)
            minibatch = self._prepare(batch, prediction, first_epoch)
            prediction = prediction and Prediction(*(tensor[:-1] for tensor in prediction))
        stats: Stats = {}
        if minibatch and prediction:
            loss, stats = self._loss(minibatch, prediction, entropy_coeff)
            loss.backward()
        if self.group.size > 1:
            self.group.average(list(map(_gradient, self._parameters)), valid_steps)
        return stats

    def _predict(self, batch: Fragment[Tensor] | Minibatch) -> Prediction:
        outputs, values = self.model(batch.observations, batch.first, batch.state[0])
        self.latest_outputs = outputs.detach()
        return Prediction(masked_like(outputs, batch.outputs), values)

    def _outputs(self, model: Model, batch: Fragment[Tensor], rows: int | None = None) -> Tensor:
        """Return a policy's outputs for the first `rows` steps, as it would act on them."""
        if not batch.num_columns:
            return batch.outputs
        observations = [leaf[:-1][:rows] for leaf in batch.observations]
        with _evaluating(model):
            outputs = model.outputs(observations, batch.first[:-1][:rows], batch.state[0])
        return of_valid_steps(masked_like(outputs, batch.outputs[:rows]), batch.valid[:rows])

    def _prepare(
        self, batch: Fragment[Tensor], prediction: Prediction | None, first_epoch: bool
    ) -> Minibatch | None:
        """Add the targets to a batch. A shard with no valid step only joins the collectives."""
        config, rewards, prepared = self.config, batch.rewards, None
        if config.scale_rewards:
            moments = self.return_moments
            if first_epoch:
                moments.update(batch.discounted_returns, self._gather, batch.valid & batch.fresh)
            # Until returns differ there is no scale, and dividing would blow the rewards up.
            rewards = rewards / moments.deviation.where(moments.variance > 1e-8, 1.0)
        if prediction:
            values, outputs = prediction.values.detach(), self._target_outputs(batch, prediction)
            prepared = with_targets(
                batch, rewards, values, outputs, self.model.distribution, config
            )
        if not config.standardize_advantages:
            return prepared
        advantages, deviation = standardized(
            prepared.advantages if prepared else rewards, batch.valid, self._gather
        )
        if self.batch and config.has_minibatches and config.scale_rewards:
            self.batch.advantage_deviation = deviation.item()
        return prepared and dataclasses.replace(prepared, advantages=advantages)

    def _target_outputs(self, batch: Fragment[Tensor], current: Prediction) -> Tensor:
        """Return the outputs of the policy whose values and advantages are estimated."""
        return current.outputs[:-1].detach()

    def _loss(
        self, batch: Minibatch, current: Prediction, entropy_coeff: float
    ) -> tuple[Tensor, Stats]:
        coefficients = Coefficients(entropy_coeff)
        return impala_loss(batch, current, self.model.distribution, self.config, coefficients)

    def _after_step(self, valid_steps: int, stats: Numbers) -> None:
        """Do what an algorithm has to do after the optimizer's step. IMPALA has nothing."""

    def _gather(self, tensor: Tensor) -> Tensor:
        self.gathered.append(self.to_gather.pop(0) if self.to_gather else self.group.gather(tensor))
        return self.gathered[-1]

    def _gradients(self) -> Tensors:
        return {name: p.grad for name, p in self.weights.items() if p.grad is not None}

    def _settings(self, step: int) -> dict[str, float]:
        """Return the values that this update uses for the settings that change during a run."""
        config, entropy_coeff = self.config, self.config.entropy_coeff
        if entropy_coeff is None:  # A bonus would let a Gaussian's deviation grow without end.
            entropy_coeff = 0.0 if self.model.distribution.num_log_stds else _DISCRETE_ENTROPY_COEFF
        deviation = self.batch.advantage_deviation if self.batch else nan
        lr = (
            learning_rate.damped_lr(self.adaptive_lr, deviation) if config.lr is None else config.lr
        )
        settings = {
            "cur_lr": self.lr_scale * scheduled(config.lr_schedule, lr, step),
            "entropy_coeff": scheduled(config.entropy_coeff_schedule, entropy_coeff, step),
        }
        if self.batch and self.batch.shuffler:
            settings["updates_per_batch"] = self.batch.shuffler.count * config.num_epochs
        return settings

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "opt_type": self.config.opt_type,
            "optimizer": self.optimizer.state,
            "return_moments": self.return_moments.state_dict(),
            "updates": self.updates,
            "adaptive_lr": self.adaptive_lr,
            "lr_scale": self.lr_scale,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Load what `state` returned. The settings stay those of the config, as PBT needs."""
        self.model.load_state_dict(state["model"])
        self.return_moments.load_state_dict(state["return_moments"])
        self.updates = self._lr_adapted_at = state["updates"]
        self.adaptive_lr = state.get("adaptive_lr", learning_rate.FIRST)
        self.lr_scale = state.get("lr_scale", 1.0)
        self.optimizer.load(state["optimizer"] if state["opt_type"] == self.config.opt_type else {})


@contextmanager
def _evaluating(model: Model) -> Iterator[None]:
    """Turn a custom model's dropout and batch statistics off, for a pass that trains nothing."""
    is_switched = model.training and model.spec.config.custom_model is not None
    if is_switched:
        model.eval()
    try:
        yield
    finally:
        if is_switched:
            model.train()


def _gradient(weights: nn.Parameter) -> Tensor:
    """Return the gradient, or zeros if there is none: all towers must send as many numbers."""
    if weights.grad is None:
        weights.grad = torch.zeros_like(weights)
    return weights.grad

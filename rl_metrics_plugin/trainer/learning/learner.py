"""One policy's learner: its model, its optimizer, and one update."""

import copy
import dataclasses
import functools
from math import nan
from typing import Any

import torch
from torch import Tensor, nn

from rl_metrics_plugin.diagnostics.hooks import Tensors, UpdateHooks
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY

from ..config import APPOConfig, Config, scheduled
from ..data.fragment import Fragment
from ..models.model import Model, ModelSpec, Prediction
from ..models.normalizers import RunningMoments
from .collectives import Collectives
from .losses import Coefficients, Stats, appo_loss, impala_loss
from .optimizers import Optimizer, clip_gradients
from .shards import describe_shard

_MIN_KL_COEFF = 1e-4  # Halving without end would leave it too far down to ever come back.


@dataclasses.dataclass(frozen=True)
class UpdateStats:
    """One tower's metrics of one update. They stay on the device until someone reads them."""

    valid_steps: int  # With none, there are no metrics.
    on_device: Stats
    known: dict[str, float]

    def read(self) -> dict[str, float]:
        values = torch.stack(list(self.on_device.values())).tolist() if self.on_device else []
        return {**dict(zip(self.on_device, values, strict=True)), **self.known}

    def on_host(self) -> "UpdateStats":
        return UpdateStats(self.valid_steps, {}, self.read())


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
        self.model = Model(spec, seed).to(group.device)
        self.return_moments = RunningMoments().to(group.device)
        self.updates = 0
        self.weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.latest_outputs: Tensor | None = None  # Of the model, in the current update.
        self._parameters = list(self.weights.values())
        self.optimizer = Optimizer(self._parameters, config)

    def update(
        self, batch: Fragment[Tensor], step: int, valid_steps: int, *, first_epoch: bool
    ) -> UpdateStats:
        """Take one gradient step. `step` counts the sampled steps, which the schedules follow."""
        settings = self._settings(step)
        self.optimizer.lr, self.hooks.step = settings["cur_lr"], step
        stats, may_step = self.backward(batch, valid_steps, first_epoch, settings["entropy_coeff"])
        if valid_steps:
            stats["policy_lag"] = ((self.updates - batch.version) * batch.valid).sum() / valid_steps
        clip_gradients(self._parameters, self.config.grad_clip, self.config.grad_clip_by)
        self.hooks.before_optimizer_step(lambda: {self.policy: self._gradients()})
        if may_step:
            self.apply_gradients(batch, valid_steps, first_epoch, stats)
        self.hooks.after_optimizer_step()
        return UpdateStats(valid_steps, stats, settings)

    def backward(self, batch: Fragment[Tensor], *arguments: Any) -> tuple[Stats, bool]:
        """Run `compute_gradients` between the hooks. Return its stats, and whether to step."""
        shard = functools.partial(describe_shard, self, batch, arguments)
        stateful = [self.model, self.return_moments] if self.config.scale_rewards else [self.model]
        self.latest_outputs = None
        with self.hooks.around_backward(lambda: stateful, lambda: [shard({"total_loss": nan}, {})]):
            stats = self.compute_gradients(batch, *arguments)
        may_step = self.hooks.after_backward(lambda: [shard(stats, self._gradients())])
        return {name: value.detach() for name, value in stats.items()}, may_step

    def _gradients(self) -> Tensors:
        return {name: p.grad for name, p in self.weights.items() if p.grad is not None}

    def _settings(self, step: int) -> dict[str, float]:
        config = self.config
        return {
            "cur_lr": scheduled(config.lr_schedule, config.lr, step),
            "entropy_coeff": scheduled(config.entropy_coeff_schedule, config.entropy_coeff, step),
        }

    def compute_gradients(
        self, batch: Fragment[Tensor], valid_steps: int, first_epoch: bool, entropy_coeff: float
    ) -> Stats:
        """Compute the gradients of the mean loss over the valid steps of all towers."""
        if self.config.scale_rewards:
            batch = self._scale_rewards(batch, first_epoch=first_epoch)
        self.optimizer.zero_grad()
        stats: Stats = {}
        if valid_steps:
            loss, stats = self._loss(batch, entropy_coeff)
            loss.backward()
        if self.group.size > 1:
            self.group.average(list(map(_gradient, self._parameters)), valid_steps)
        return stats

    def apply_gradients(
        self, batch: Fragment[Tensor], valid_steps: int, first_epoch: bool, stats: Stats
    ) -> None:
        self.optimizer.step()
        self.updates += 1
        # Only now, so that the loss saw observations scaled as the behaviour policy saw them.
        if first_epoch and self.model.scalers:
            observed = [leaf[:-1] for leaf in batch.observations]
            self.model.update_scalers(observed, batch.valid & batch.fresh, self.group.gather)

    def _predict(self, batch: Fragment[Tensor]) -> Prediction:
        prediction: Prediction = self.model(batch.observations, batch.first, batch.state[0])
        self.latest_outputs = prediction.outputs.detach()
        return prediction

    def _loss(self, batch: Fragment[Tensor], entropy_coeff: float) -> tuple[Tensor, Stats]:
        current, coefficients = self._predict(batch), Coefficients(entropy_coeff)
        return impala_loss(batch, current, self.model.distribution, self.config, coefficients)

    def _scale_rewards(self, batch: Fragment[Tensor], *, first_epoch: bool) -> Fragment[Tensor]:
        moments = self.return_moments
        if first_epoch:
            moments.update(batch.discounted_returns[batch.valid & batch.fresh], self.group.gather)
        # Until returns differ there is no scale, and dividing would blow the rewards up.
        scale = moments.deviation.where(moments.variance > 1e-8, 1.0)
        return dataclasses.replace(batch, rewards=batch.rewards / scale)

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "opt_type": self.config.opt_type,
            "optimizer": self.optimizer.state,
            "return_moments": self.return_moments.state_dict(),
            "updates": self.updates,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Load what `state` returned. The settings stay those of the config, as PBT needs."""
        self.model.load_state_dict(state["model"])
        self.return_moments.load_state_dict(state["return_moments"])
        self.updates = state["updates"]
        self.optimizer.load(state["optimizer"] if state["opt_type"] == self.config.opt_type else {})


class AppoLearner(ImpalaLearner):
    """Adds APPO's clipped surrogate, its target network and its adaptive KL penalty."""

    config: APPOConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.target = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.kl_coeff = self.config.kl_coeff

    def _loss(self, batch: Fragment[Tensor], entropy_coeff: float) -> tuple[Tensor, Stats]:
        target_outputs = self.target.outputs(batch.observations, batch.first, batch.state[0])[:-1]
        coefficients = Coefficients(entropy_coeff, self.kl_coeff * self.config.use_kl_loss)
        distribution = self.model.distribution
        return appo_loss(
            batch, self._predict(batch), target_outputs, distribution, self.config, coefficients
        )

    def _settings(self, step: int) -> dict[str, float]:
        kl = {"cur_kl_coeff": self.kl_coeff} if self.config.use_kl_loss else {}
        return {**super()._settings(step), **kl}

    def apply_gradients(
        self, batch: Fragment[Tensor], valid_steps: int, first_epoch: bool, stats: Stats
    ) -> None:
        super().apply_gradients(batch, valid_steps, first_epoch, stats)
        if self.updates % self.config.target_network_update_freq == 0:
            if self.config.use_kl_loss:
                kl = stats["kl"].clone() if stats else torch.zeros((), device=self.group.device)
                self.group.average([kl], valid_steps)
                self.kl_coeff = adapted(self.kl_coeff, kl.item(), self.config.kl_target)
            self.target.copy_weights(self.model)

    def state(self) -> dict[str, Any]:
        kl = {"kl_coeff": self.kl_coeff, "first_kl_coeff": self.config.kl_coeff}
        return {**super().state(), "target": self.target.state_dict(), **kl}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.target.load_state_dict(state["target"])
        unchanged = state["first_kl_coeff"] == self.config.kl_coeff
        self.kl_coeff = state["kl_coeff"] if unchanged else self.config.kl_coeff


def adapted(kl_coeff: float, kl: float, kl_target: float) -> float:
    """Return the weight of the KL penalty, moved so that the KL comes closer to its target."""
    if kl > 2 * kl_target:
        return kl_coeff * 1.5
    if kl < kl_target / 2:
        return max(kl_coeff / 2, min(kl_coeff, _MIN_KL_COEFF))
    return kl_coeff


def _gradient(weights: nn.Parameter) -> Tensor:
    """Return the gradient, or zeros if there is none: all towers must send as many numbers."""
    if weights.grad is None:
        weights.grad = torch.zeros_like(weights)
    return weights.grad

"""One policy's learner: its model, its optimizer, and one update."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from ..config import APPOConfig, Config, scheduled
from ..data.fragment import Fragment
from ..models.model import Model, ModelSpec
from ..models.normalizers import RunningMoments
from .collectives import Collectives
from .losses import Coefficients, Stats, appo_loss, impala_loss
from .optimizers import Optimizer, clip_gradients

_MIN_KL_COEFF = 1e-4  # Halving without end would leave it too far down to ever come back.


@dataclasses.dataclass(frozen=True)
class UpdateStats:
    """One tower's figures of one update. They stay on the device until someone reads them."""

    valid_steps: int  # With none, there are no figures.
    on_device: Stats
    known: dict[str, float]

    def read(self) -> dict[str, float]:
        values = torch.stack(list(self.on_device.values())).tolist() if self.on_device else []
        return {**dict(zip(self.on_device, values, strict=True)), **self.known}

    def on_host(self) -> "UpdateStats":
        return UpdateStats(self.valid_steps, {}, self.read())


class ImpalaLearner:
    def __init__(self, spec: ModelSpec, config: Config, group: Collectives, seed: int) -> None:
        self.config, self.group = config, group
        self.model = Model(spec, seed).to(group.device)
        self.return_moments = RunningMoments().to(group.device)
        self.updates = 0
        self._parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = Optimizer(self._parameters, config)

    def update(
        self, batch: Fragment[Tensor], step: int, valid_steps: int, *, first_epoch: bool
    ) -> UpdateStats:
        """One gradient step. `step` is the count of sampled steps, which the schedules follow."""
        settings = self._settings(step)
        self.optimizer.lr = settings["cur_lr"]
        stats = self.compute_gradients(batch, valid_steps, first_epoch, settings["entropy_coeff"])
        stats = {name: value.detach() for name, value in stats.items()}
        if valid_steps:
            stats["policy_lag"] = ((self.updates - batch.version) * batch.valid).sum() / valid_steps
        clip_gradients(self._parameters, self.config.grad_clip, self.config.grad_clip_by)
        self.apply_gradients(batch, valid_steps, first_epoch, stats)
        return UpdateStats(valid_steps, stats, settings)

    def _settings(self, step: int) -> dict[str, float]:
        config = self.config
        return {
            "cur_lr": scheduled(config.lr_schedule, config.lr, step),
            "entropy_coeff": scheduled(config.entropy_coeff_schedule, config.entropy_coeff, step),
        }

    def compute_gradients(
        self, batch: Fragment[Tensor], valid_steps: int, first_epoch: bool, entropy_coeff: float
    ) -> Stats:
        """Those of the mean loss over the valid steps of all towers."""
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

    def _loss(self, batch: Fragment[Tensor], entropy_coeff: float) -> tuple[Tensor, Stats]:
        current = self.model(batch.observations, batch.first, batch.state[0])
        coefficients = Coefficients(entropy_coeff)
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
        """Settings stay those of the config, so that PBT can change them."""
        self.model.load_state_dict(state["model"])
        self.return_moments.load_state_dict(state["return_moments"])
        self.updates = state["updates"]
        self.optimizer.load(state["optimizer"] if state["opt_type"] == self.config.opt_type else {})


class AppoLearner(ImpalaLearner):
    config: APPOConfig

    def __init__(self, spec: ModelSpec, config: Config, group: Collectives, seed: int) -> None:
        super().__init__(spec, config, group, seed)
        self.target = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.kl_coeff = self.config.kl_coeff

    def _loss(self, batch: Fragment[Tensor], entropy_coeff: float) -> tuple[Tensor, Stats]:
        inputs = batch.observations, batch.first, batch.state[0]
        target_outputs = self.target.outputs(*inputs)[:-1]
        coefficients = Coefficients(entropy_coeff, self.kl_coeff * self.config.use_kl_loss)
        distribution = self.model.distribution
        return appo_loss(
            batch, self.model(*inputs), target_outputs, distribution, self.config, coefficients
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
    if kl > 2 * kl_target:
        return kl_coeff * 1.5
    if kl < kl_target / 2:
        return max(kl_coeff / 2, min(kl_coeff, _MIN_KL_COEFF))
    return kl_coeff


def _gradient(weights: nn.Parameter) -> Tensor:
    """Zeros where this tower's shard gave none, since all towers must send as many numbers."""
    if weights.grad is None:
        weights.grad = torch.zeros_like(weights)
    return weights.grad

"""APPO's learner: IMPALA's, with a clipped surrogate, a target network and a KL penalty."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor

from rl_metrics_plugin.diagnostics.hooks import Numbers

from ..config import APPOConfig
from ..data.fragment import Fragment
from ..models.distributions import masked_like
from ..models.model import Prediction
from .learner import ImpalaLearner, TrainBatch
from .losses import Coefficients, Stats, appo_loss, of_valid_steps
from .minibatches import Minibatch

_MIN_KL_COEFF = 1e-4  # Halving without end would leave it too far down to ever come back.


class AppoLearner(ImpalaLearner):
    """Trains one policy on one tower with APPO's loss, and keeps its target network."""

    config: APPOConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.target = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.kl_coeff = self.config.kl_coeff
        self._latest_kl: tuple[Tensor | float, int] = 0.0, 0  # With its valid steps.
        self._refreshed_at: int | None = None  # The count of updates at the last refresh.

    def _end_batch(self, batch: TrainBatch) -> None:
        super()._end_batch(batch)
        if self.config.target_network_update_freq is None:
            self._refresh_target()

    def _target_outputs(self, batch: Fragment[Tensor], current: Prediction) -> Tensor:
        if self.batch is None or self.config.target_network_update_freq:
            return self._outputs(self.target, batch)
        if self.batch.target_outputs is None:  # The target stays the same for all of its epochs.
            if self._refreshed_at == self.updates and self.config.has_minibatches:
                outputs = of_valid_steps(current.outputs[:-1], batch.valid)  # It is the same net.
            else:
                outputs = self._outputs(self.target, batch)
            self.batch.target_outputs = outputs
        return self.batch.target_outputs

    def _loss(
        self, batch: Minibatch, current: Prediction, entropy_coeff: float
    ) -> tuple[Tensor, Stats]:
        config, distribution = self.config, self.model.distribution
        if config.has_minibatches and config.target_network_update_freq:
            # The target network may have been refreshed since the epoch began.
            outputs = self.target.outputs(batch.observations, batch.first, batch.state[0])
            outputs = of_valid_steps(masked_like(outputs, batch.outputs), batch.valid)
            log_rho = distribution.log_prob(outputs, batch.actions) - batch.action_logp
            batch = dataclasses.replace(batch, target_outputs=outputs, log_rho=log_rho)
        coefficients = Coefficients(entropy_coeff, self.kl_coeff * config.use_kl_loss)
        return appo_loss(batch, current, distribution, config, coefficients)

    def _after_step(self, valid_steps: int, stats: Numbers) -> None:
        self._latest_kl = stats.get("kl", 0.0), valid_steps
        if (period := self.config.target_network_update_freq) and self.updates % period == 0:
            self._refresh_target()

    def _refresh_target(self) -> None:
        if self.config.use_kl_loss:
            latest, valid_steps = self._latest_kl
            kl = torch.zeros((), device=self.group.device) + latest
            self.group.average([kl], valid_steps)
            self.kl_coeff = adapted(self.kl_coeff, kl.item(), self.config.kl_target)
        self.target.copy_weights(self.model)
        self._refreshed_at = self.updates

    def _settings(self, step: int) -> dict[str, float]:
        kl = {"cur_kl_coeff": self.kl_coeff} if self.config.use_kl_loss else {}
        return {**super()._settings(step), **kl}

    def state(self) -> dict[str, Any]:
        kl = {"kl_coeff": self.kl_coeff, "first_kl_coeff": self.config.kl_coeff}
        return {**super().state(), "target": self.target.state_dict(), **kl}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.target.load_state_dict(state["target"])
        self._refreshed_at = None
        unchanged = state["first_kl_coeff"] == self.config.kl_coeff
        self.kl_coeff = state["kl_coeff"] if unchanged else self.config.kl_coeff


def adapted(kl_coeff: float, kl: float, kl_target: float) -> float:
    """Return the weight of the KL penalty, moved so that the KL comes closer to its target."""
    if kl > 2 * kl_target:
        return kl_coeff * 1.5
    if kl < kl_target / 2:
        return max(kl_coeff / 2, min(kl_coeff, _MIN_KL_COEFF))
    return kl_coeff

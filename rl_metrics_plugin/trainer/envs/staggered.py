"""Moves environments whose long episodes all end together out of step with each other.

In step, a batch would hold only one phase of the task, such as the balancing that follows a
swing-up. Several epochs on it make the policy and the critic forget the other phases.
"""

from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import Array

from .gym import GymEnvs
from .steppers import ListStepper, Outcome


class StaggeredEnvs(GymEnvs):
    """Delays each environment's next episode by its own share of an episode's length.

    It does so if all have ended an episode of over `fragment_length` steps at once. No episode is
    cut short. To the learner, a step of waiting is like a reset: it is in no loss and no count.
    """

    _stepper: ListStepper

    def __init__(self, stepper: ListStepper, fragment_length: int) -> None:
        super().__init__(stepper)
        self._fragment_length = fragment_length

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._delays = np.zeros(self.count, np.int64)

    def _count_steps(self, rewards: Array, is_real: Array) -> None:
        if self.ended.all() and (length := self._lengths.min() + 1) > self._fragment_length:
            self._delays = self.environments * length // self.count
        super()._count_steps(rewards, is_real)

    def _step(self, actions: Any, resetting: Array) -> tuple[Outcome, Array]:
        waiting = (self._delays > 0) & ~resetting
        self._delays -= waiting
        outcome = self._stepper.step(actions, resetting, set(waiting.nonzero()[0].tolist()))
        return outcome, ~(resetting | waiting)

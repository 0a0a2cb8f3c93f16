"""What the monitor needs from a trainer. Each integration provides it for one kind of trainer."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

from rl_metrics_plugin.common.action_masks import flat_mask, sample_legal
from rl_metrics_plugin.diagnostics.messages import LearnerReport, LearnerSetup
from rl_metrics_plugin.metrics.episodes import Episode

_EXTENDED_EPISODES, _FURTHER_STEPS, _FURTHER_S = 400, 1000, 3


class StopRollout(BaseException):
    """Unwinds a trainer's own sampling loop, which has no other way to stop in mid-episode.

    It is no `Exception`, which that loop would take for a failed environment.
    """


class EpisodeCollector:
    """Collects finished episodes, and ends the rollout once it has enough or reaches a cap.

    With `extends`, it goes on a little after that if episodes are short, for a more exact mean.
    """

    def __init__(
        self, episodes: int, max_steps: int, timeout_s: float, *, extends: bool = False
    ) -> None:
        self.episodes: list[Episode] = []
        self.steps = 0
        self._wanted, self._max_steps, self._extends = episodes, max_steps, extends
        self._deadline = time.monotonic() + timeout_s

    def add(self, episode: Episode) -> None:
        self.episodes.append(episode)
        if len(self.episodes) < self._wanted:
            return
        if not self._extends or self.steps > _FURTHER_STEPS or self._wanted >= _EXTENDED_EPISODES:
            raise StopRollout
        self._wanted, self._extends = _EXTENDED_EPISODES, False
        self._max_steps = min(self._max_steps, self.steps + _FURTHER_STEPS)
        self._deadline = min(self._deadline, time.monotonic() + _FURTHER_S)

    def before_step(self) -> None:
        if self.steps >= self._max_steps or time.monotonic() >= self._deadline:
            raise StopRollout
        self.steps += 1


class WatchedLearners(ABC):
    """The learners of one trainer, each with an `UpdateMonitor` on its updates."""

    def refresh(self) -> None:  # noqa: B027
        """Before each iteration, start to watch the policies and samplers that are new."""

    @abstractmethod
    def reports(self) -> list[tuple[int, LearnerReport]]:
        """After each iteration, return the number and the report of each learner that answers."""

    @abstractmethod
    def close(self) -> None:
        """Leave the learners as they were before they were watched."""


class TrainerAdapter(ABC):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @property
    def is_untrained(self) -> bool:
        """Whether the trainer has made no update yet, so that step zero can be measured."""
        return bool(self.trainer.iteration == 0)

    @property
    def baselines(self) -> tuple[str, ...]:
        """The baselines to measure, if the run has none yet."""
        return ("untrained", "random") if self.is_untrained else ()

    @abstractmethod
    def steps_sampled(self) -> int:
        """Return the environment steps so far. Right after a restore, those of the checkpoint."""

    @abstractmethod
    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        """Run a copy of the policy in a new environment, until `collector` raises."""

    @abstractmethod
    def watch(self, setup: LearnerSetup) -> WatchedLearners:
        """Start to watch the updates of each learner."""

    @property
    def can_lower_rate(self) -> bool:
        """Whether `roll_back` obeys its `lr_factor`."""
        return True

    def keep_lowered_rate(self) -> None:  # noqa: B027 - Most trainers do so by themselves.
        """Keep the rate of a restored checkpoint, which an earlier rollback has lowered."""

    def snapshot(self) -> Any:
        """Return a copy of all that training changes, or None if a part of it is not finite."""
        raise NotImplementedError("it needs the bundled trainer, or RLlib's new API stack")

    def roll_back(self, snapshot: Any, lr_factor: float) -> None:
        """Put a snapshot back, with its learning rate times `lr_factor`, and start new episodes."""
        raise NotImplementedError


class RandomActions:
    """Draws from copies of action spaces, since the originals may be shared with training."""

    def __init__(self, space_of: Callable[[Any], Any], seed: int) -> None:
        self._space_of, self._seed = space_of, seed
        self._spaces: dict[Hashable, Any] = {}

    def draw(self, agent: Hashable = None, mask: Any = None) -> Any:
        """Draw an action of `agent`. `mask` is its action mask as the environment has given it."""
        if agent not in self._spaces:
            self._spaces[agent] = copy.deepcopy(self._space_of(agent))
            self._spaces[agent].seed(self._seed + len(self._spaces))
        space = self._spaces[agent]
        return sample_legal(space, flat_mask(mask, space))

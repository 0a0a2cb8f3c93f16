"""What the monitor needs from a trainer. Each library has one subclass of `Integration`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from rl_metrics_plugin.health.goal import Goal
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.run.normalizers import Moments
from rl_metrics_plugin.updates.dumps.format import Dump
from rl_metrics_plugin.updates.watcher import LearnerReport, LearnerSetup, Watcher

_EXTENDED_EPISODES = 400
_FURTHER_STEPS = 1000
_FURTHER_S = 3

Capability = Literal["roll_back", "lower_rate", "replay"]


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
        self._wanted = episodes
        self._max_steps = max_steps
        self._extends = extends
        self._deadline = time.monotonic() + timeout_s

    def add(self, episode: Episode) -> None:
        self.episodes.append(episode)
        if len(self.episodes) < self._wanted:
            return
        if not self._extends or self.steps > _FURTHER_STEPS or self._wanted >= _EXTENDED_EPISODES:
            raise StopRollout
        self._wanted = _EXTENDED_EPISODES
        self._extends = False
        self._max_steps = min(self._max_steps, self.steps + _FURTHER_STEPS)
        self._deadline = min(self._deadline, time.monotonic() + _FURTHER_S)

    def before_step(self) -> None:
        if self.steps >= self._max_steps or time.monotonic() >= self._deadline:
            raise StopRollout
        self.steps += 1


class Integration(ABC):
    """Gives a monitor its hold on one trainer.

    Each integration can watch updates and roll out step zero. `capabilities` says what else it can
    do, and a method for anything else is never called.
    """

    capabilities: frozenset[Capability] = frozenset()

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

    @property
    def least_episodes(self) -> int:
        """How many episodes a baseline needs, if that is more than the default."""
        return 0

    @abstractmethod
    def steps_sampled(self) -> int:
        """Return the environment steps so far. Right after a restore, those of the checkpoint."""

    @abstractmethod
    def roll_out(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        """Run a copy of the policy in a new environment, until `collector` raises."""

    def new_env(self) -> Any:
        """Build or copy one environment with all of its wrappers, for the audit to play."""
        raise NotImplementedError

    def actors(self) -> Mapping[str, Any]:
        """Return the handles of the trainer's Ray actors, by the names that messages give them."""
        return {}

    def normalizers(self) -> Mapping[str, Moments]:
        """Return the statistics of each running normalizer, by what it scales."""
        return {}

    def judge_by(self, goal: Goal, marked_stage: str | None) -> None:  # noqa: B027 - Few have to.
        """Have the trainer rank its own checkpoints by the run's goal, before each iteration."""

    def around_roll_out(self) -> AbstractContextManager[None]:
        """Undo what `roll_out` changes. Unlike that method, this is never abandoned in a thread."""
        return nullcontext()

    @abstractmethod
    def watch(self, setup: LearnerSetup) -> None:
        """Put an `UpdateWatcher` on the updates of each learner."""

    def refresh(self) -> None:  # noqa: B027 - Most trainers keep their learners.
        """Before each iteration, start to watch the policies and samplers that are new."""

    @abstractmethod
    def reports(self) -> list[tuple[int, LearnerReport]]:
        """After each iteration, return the number and the report of each learner that answers."""

    @abstractmethod
    def close(self) -> None:
        """Leave the learners as they were before they were watched."""

    def snapshot(self) -> Any:
        """Return a copy of all that training changes, or None if a part of it is not finite."""
        raise NotImplementedError

    def restore(self, snapshot: Any, lr_factor: float) -> None:
        """Put a snapshot back, with its learning rate times `lr_factor`, and start new episodes."""
        raise NotImplementedError

    def keep_lowered_rate(self, lr_scale: float) -> None:  # noqa: B027 - Some do so by themselves.
        """Keep the rate of a restored checkpoint, which an earlier rollback has lowered."""

    @staticmethod
    def replay(dump: Dump, watcher: Watcher, code: Callable[[], Any]) -> None:
        """Run a dump's update again on the CPU. `code` loads what the dump holds as a pickle."""
        raise NotImplementedError

"""What an adapter does, and the tally that it keeps while it plays."""

import copy
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Protocol

from rl_metrics_plugin.metrics.episodes import Episode

if TYPE_CHECKING:
    from rl_metrics_plugin.diagnostics.report import LearnerReport
    from rl_metrics_plugin.diagnostics.setup import LearnerSetup

if TYPE_CHECKING:
    pass


class StopRollout(BaseException):
    """Unwinds a trainer's own sampling loop, which has no other way to stop in mid-episode.

    It is no `Exception`, which that loop would take for a failed environment.
    """


class EpisodeCollector:
    """Collects finished episodes, and ends the play when there are enough or a cap is reached."""

    def __init__(self, episodes: int, max_steps: int, timeout_s: float) -> None:
        self.episodes: list[Episode] = []
        self.steps = 0
        self._wanted, self._max_steps = episodes, max_steps
        self._deadline = time.monotonic() + timeout_s

    def add(self, episode: Episode) -> None:
        self.episodes.append(episode)
        if len(self.episodes) >= self._wanted:
            raise StopRollout

    def before_step(self) -> None:
        if self.steps >= self._max_steps or time.monotonic() >= self._deadline:
            raise StopRollout
        self.steps += 1


class WatchedLearners(Protocol):
    """The probes in a trainer's learners."""

    def refresh(self) -> None:
        """Before each iteration: watch the policies that have come since the last one."""

    def reports(self) -> "list[tuple[int, LearnerReport]]":
        """After each iteration: those of the learners that answer, each with its number."""

    def close(self) -> None: ...


class TrainerAdapter(Protocol):
    def steps_sampled(self) -> int:
        """Environment steps so far. Right after a restore, those of the checkpoint."""

    def play(self, collector: EpisodeCollector, *, seed: int, random_actions: bool) -> None:
        """Play on a copy of the policy and a new environment, until `tally` raises."""

    def watch(self, setup: "LearnerSetup") -> WatchedLearners:
        """Put a probe into each learner."""


class RandomActions:
    """Draws from copies of action spaces, since the originals may be shared with training."""

    def __init__(self, space_of: Callable[[Any], Any], seed: int) -> None:
        self._space_of, self._seed = space_of, seed
        self._spaces: dict[Hashable, Any] = {}

    def draw(self, agent: Hashable = None) -> Any:
        if agent not in self._spaces:
            self._spaces[agent] = copy.deepcopy(self._space_of(agent))
            self._spaces[agent].seed(self._seed + len(self._spaces))
        return self._spaces[agent].sample()

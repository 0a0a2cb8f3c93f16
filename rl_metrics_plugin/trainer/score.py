"""Scores a checkpoint by episodes that its own weights have played.

The training return cannot do that. Its episodes were played by the weights of many earlier updates,
so it stays high for a while after a policy has collapsed.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_metrics_plugin.common.display import as_number

from .sampling.rollout import Played

_STEPS_PER_SCORE = 5000
_FEWEST_EPISODES, _MOST_EPISODES = 10, 200
_LEAST_STEP_LIMIT, _STEP_LIMIT_FACTOR = 1000, 4


@dataclass(frozen=True)
class Score:
    """The names of these fields are part of the checkpoint format."""

    return_mean: float
    episodes: int
    cut_short: int
    explore: bool

    @classmethod
    def of(cls, played: Played, *, explore: bool) -> "Score | None":
        """Return None if time ran out, since a part of an episode compares with no whole one."""
        mean = played.metrics()["return_mean"]
        if played.has_timed_out or not math.isfinite(mean):
            return None
        return cls(mean, len(played.episodes), played.cut_short, explore)

    @classmethod
    def in_checkpoint(cls, contents: Mapping[str, Any]) -> "Score | None":
        stored = contents.get("score")
        return cls(**stored) if stored else None

    def __str__(self) -> str:
        actions = "exploring" if self.explore else "greedy"
        text = (
            f"a mean return of {as_number(self.return_mean)} in {self.episodes} {actions} episodes"
        )
        return f"{text}, of which {self.cut_short} were cut short" if self.cut_short else text


def scoring_effort(lengths: Sequence[int]) -> tuple[int, int]:
    """Return how many episodes to play and their most steps, given recent episodes' lengths."""
    episodes = round(_STEPS_PER_SCORE / statistics.mean(lengths))
    step_limit = max(_LEAST_STEP_LIMIT, _STEP_LIMIT_FACTOR * max(lengths))
    return min(max(episodes, _FEWEST_EPISODES), _MOST_EPISODES), step_limit

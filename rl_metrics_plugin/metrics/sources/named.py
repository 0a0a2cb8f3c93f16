"""Builds normalized results for a run that has none of its own, only numbers with names.

A PyTorch loop, Stable-Baselines3 and the logs that they have stored all go through here.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import count

from ..episodes import Episode, EpisodeMetrics, no_episodes, summarize
from ..learner_info import DEFAULT_POLICY, STATS
from .tags import EVALUATION_NAMES, LEARNER_NAMES, SAMPLING_NAMES, SECONDS

RECENT_EPISODES = 100
RESERVED_KEYS = ("rl", "info", "config", "evaluation", "training_iteration", "timesteps_total")


class ResultBuilder:
    """Builds one run's results in order. The latest returns stay in them until there are newer.

    For a resumed run, `episodes` and `iteration` are the counts that it goes on from.
    """

    def __init__(self, window: int = RECENT_EPISODES, episodes: int = 0, iteration: int = 0):
        self._recent: deque[Episode] = deque(maxlen=window)
        self._episodes, self._iteration, self._has_new_episodes = episodes, iteration, False
        self._sampling: EpisodeMetrics = no_episodes()
        self._evaluation: EpisodeMetrics = {}

    def add_episode(self, episode: Episode) -> None:
        self._recent.append(episode)
        self._episodes, self._has_new_episodes = self._episodes + 1, True

    def build(
        self, step: int | None, named: Mapping[str, float], own: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the next result. `named` is in our vocabulary, and `own` keeps its names."""
        self._iteration += 1
        result = {key: value for key, value in own.items() if key not in RESERVED_KEYS}
        result["training_iteration"] = self._iteration
        rl: dict[str, Any] = {}
        if step is not None:
            rl["step"] = result["timesteps_total"] = step
        if SECONDS in named:
            result[SECONDS] = named[SECONDS]
        rl["sampling"] = self._next_sampling(_among(SAMPLING_NAMES, named))
        if evaluation := _among(EVALUATION_NAMES, named):
            if "return_mean" in evaluation:
                self._evaluation = {}
                # Under this key, as in RLlib's results, an evaluation is known to be new.
                result["evaluation"] = {"episode_return_mean": evaluation["return_mean"]}
            self._evaluation = {**self._evaluation, **evaluation}
        if "return_mean" in self._evaluation:
            rl["evaluation"] = self._evaluation
        if learner := _among(LEARNER_NAMES, named):
            rl["learner"] = {DEFAULT_POLICY: learner}
        stats = {DEFAULT_POLICY: {STATS: dict(learner)}} if learner else {}
        return {**result, "info": {"learner": stats}, "rl": rl}

    def _next_sampling(self, given: EpisodeMetrics) -> EpisodeMetrics:
        if "episodes" in given:
            given["episodes"] = count(given["episodes"]) or 0
        if self._has_new_episodes:
            self._sampling = {**summarize(self._recent), "episodes": self._episodes}
        elif "return_mean" in given:
            self._sampling = {}
        self._has_new_episodes = False
        self._sampling = {**self._sampling, **given}
        return self._sampling


def _among(names: frozenset[str], values: Mapping[str, float]) -> dict[str, Any]:
    return {name.rpartition("/")[2]: value for name, value in values.items() if name in names}

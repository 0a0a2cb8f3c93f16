"""Counts what a run and its current iteration have done, and reports it as a result."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_metrics_plugin.common.nested import unflatten
from rl_metrics_plugin.metrics.episodes import Episode, EpisodeMetrics, no_episodes, summarize
from rl_metrics_plugin.metrics.reduce import (
    DEFAULT_POLICY,
    STATS,
    Reducer,
)
from rl_metrics_plugin.metrics.schema import learner_reduction
from rl_metrics_plugin.trainer.learning.collectives import UpdateStats, over_towers
from rl_metrics_plugin.trainer.sampling.sampler import Sample

RECENT_EPISODES = 100


@dataclass
class Iteration:
    """What has happened so far in one call of `train()`."""

    start: float = field(default_factory=time.perf_counter)
    sampled_steps: int = 0
    trained_steps: float = 0  # Each step once, however many epochs or replays it gets.
    learner_wait_s: float = 0.0
    sampler_busy_s: float = 0.0
    sampler_idle_s: float = 0.0
    updates: list[tuple[str, Sequence[UpdateStats]]] = field(default_factory=list)  # By tower.

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start

    def throughput(self) -> dict[str, float]:
        seconds = self.seconds
        sampler_s = self.sampler_busy_s + self.sampler_idle_s
        return {
            "sampled_steps_per_s": self.sampled_steps / seconds,
            "trained_steps_per_s": self.trained_steps / seconds,
            "learner_wait_share": self.learner_wait_s / seconds,
            **({"sampler_wait_share": self.sampler_idle_s / sampler_s} if sampler_s else {}),
        }

    def learner_metrics(self) -> dict[str, dict[str, Any]]:
        """Return each policy's metrics, over its updates and its towers."""
        reducers: dict[str, Reducer] = defaultdict(lambda: Reducer(learner_reduction))
        for policy, towers in self.updates:
            reducers[policy].add(over_towers(towers))
        return {policy: unflatten(reducer.result()) for policy, reducer in reducers.items()}

    def towers(self) -> dict[str, dict[str, Any]]:
        """Return each tower's own metrics, over the updates in which it had a valid step."""
        reducers: dict[tuple[str, int], Reducer] = defaultdict(lambda: Reducer(learner_reduction))
        for policy, towers in self.updates:
            for number, stats in enumerate(towers):
                if len(towers) > 1 and stats.valid_steps:
                    reducers[policy, number].add(stats.reported())
        metrics: dict[str, dict[str, Any]] = {}
        for (policy, number), reducer in reducers.items():
            metrics.setdefault(policy, {})[str(number)] = unflatten(reducer.result())
        return metrics


def with_all_policies(policies: Sequence[str], metrics: EpisodeMetrics) -> EpisodeMetrics:
    """Give each named policy its keys from the start, since Tune aborts on a missing metric."""
    if list(policies) == [DEFAULT_POLICY]:
        return dict(metrics)
    names = "agent_return_mean", "summed_return_mean", "return_min", "return_max"
    none = dict.fromkeys(names, math.nan)
    return {**metrics, "policies": {p: metrics.get("policies", {}).get(p, none) for p in policies}}


@dataclass
class Progress:
    """The counts and the recent episodes of a whole run. A checkpoint holds them."""

    steps: int = 0
    episodes: int = 0
    recent: deque[Episode] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    evaluation: EpisodeMetrics = field(default_factory=no_episodes)
    sampler_restarts: int = 0

    def add_sample(self, sample: Sample, iteration: Iteration) -> None:
        self.steps += sample.steps
        self.episodes += len(sample.episodes) + sample.other_episodes
        self.recent.extend(sample.episodes)
        iteration.sampled_steps += sample.steps
        iteration.sampler_busy_s += sample.busy_s
        iteration.sampler_idle_s += sample.idle_s

    def add_evaluation(self, metrics: EpisodeMetrics) -> None:
        self.evaluation = {**metrics, "episodes": self.evaluation["episodes"] + metrics["episodes"]}

    def result(self, iteration: Iteration, policies: Sequence[str]) -> dict[str, Any]:
        learner = iteration.learner_metrics()
        sampling = with_all_policies(
            policies, {**summarize(self.recent), "episodes": self.episodes}
        )
        towers = iteration.towers()
        rl = {
            "step": self.steps,
            "sampling": sampling,
            "learner": learner,
            **({"towers": towers} if towers else {}),
            "health": {"sampler_restarts": self.sampler_restarts},
            "throughput": iteration.throughput(),
        }
        return {
            "rl": rl,
            "info": {
                "learner": {policy: {STATS: dict(stats)} for policy, stats in learner.items()}
            },
            "timesteps_total": self.steps,
            "episodes_total": self.episodes,
            "episode_reward_mean": sampling["return_mean"],
            "episode_len_mean": sampling["length_mean"],
        }

    def state(self) -> dict[str, Any]:
        """Return the fields as a checkpoint stores them, with each episode as a plain tuple."""
        return {**vars(self), "recent": [tuple(vars(each).values()) for each in self.recent]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        recent = deque((Episode(*row) for row in state["recent"]), maxlen=RECENT_EPISODES)
        return cls(**{**state, "recent": recent})

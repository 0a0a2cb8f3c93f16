"""Counts what a run and its current iteration have done, and reports it as a result."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_metrics_plugin.metrics.episodes import Episode, EpisodeMetrics, no_episodes, summarize
from rl_metrics_plugin.metrics.learner_info import DEFAULT_POLICY, STATS, LearnerInfoBuilder, reduce
from rl_metrics_plugin.metrics.sources.rllib import learners

from .learning.update_stats import UpdateStats, over_towers
from .sampling.sampler import Sample
from .stored_fields import EPISODE, PROGRESS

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
        seconds, sampler_s = self.seconds, self.sampler_busy_s + self.sampler_idle_s
        return {
            "sampled_steps_per_s": self.sampled_steps / seconds,
            "trained_steps_per_s": self.trained_steps / seconds,
            "learner_wait_share": self.learner_wait_s / seconds,
            **({"sampler_wait_share": self.sampler_idle_s / sampler_s} if sampler_s else {}),
        }

    def learner_info(self) -> dict[str, Any]:
        builder = LearnerInfoBuilder()
        for policy, towers in self.updates:
            builder.add_learn_on_batch_results({STATS: over_towers(towers)}, policy)
        return builder.finalize()

    def towers(self) -> dict[str, dict[str, Any]]:
        """Return each tower's own metrics, over the updates in which it had a valid step."""
        updates: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for policy, towers in self.updates:
            for number, stats in enumerate(towers):
                if len(towers) > 1 and stats.valid_steps:
                    updates[policy][str(number)].append(stats.read())
        return {
            policy: {number: _vocabulary({STATS: reduce(rows)}) for number, rows in towers.items()}
            for policy, towers in updates.items()
        }


def with_all_policies(policies: Sequence[str], metrics: EpisodeMetrics) -> EpisodeMetrics:
    """Give each named policy its keys from the start, since Tune aborts on a missing metric."""
    if list(policies) == [DEFAULT_POLICY]:
        return dict(metrics)
    none = dict.fromkeys(("return_mean", "return_min", "return_max", "agent_return_mean"), math.nan)
    return {**metrics, "policies": {p: metrics.get("policies", {}).get(p, none) for p in policies}}


def _vocabulary(entry: Mapping[str, Any]) -> dict[str, float]:
    return learners.vocabulary(entry, {})["learner"]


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
        self.episodes += len(sample.episodes)
        self.recent.extend(sample.episodes)
        iteration.sampled_steps += sample.steps
        iteration.sampler_busy_s += sample.busy_s
        iteration.sampler_idle_s += sample.idle_s

    def add_evaluation(self, metrics: EpisodeMetrics) -> None:
        self.evaluation = {**metrics, "episodes": self.evaluation["episodes"] + metrics["episodes"]}

    def result(self, iteration: Iteration, policies: Sequence[str]) -> dict[str, Any]:
        info = iteration.learner_info()
        sampling = with_all_policies(
            policies, {**summarize(self.recent), "episodes": self.episodes}
        )
        towers = iteration.towers()
        rl = {
            "step": self.steps,
            "sampling": sampling,
            "learner": {p: _vocabulary(entry) for p, entry in info.items()},
            **({"towers": towers} if towers else {}),
            "health": {"sampler_restarts": self.sampler_restarts},
            "throughput": iteration.throughput(),
        }
        return {
            "rl": rl,
            "info": {"learner": info},
            "timesteps_total": self.steps,
            "episodes_total": self.episodes,
            "episode_reward_mean": sampling["return_mean"],
            "episode_len_mean": sampling["length_mean"],
        }

    def state(self) -> dict[str, Any]:
        recent = [tuple(EPISODE.write(episode).values()) for episode in self.recent]
        return {**PROGRESS.write(self), "recent": recent}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        rows = (dict(zip(EPISODE.attributes, row, strict=False)) for row in state["recent"])
        recent = deque((Episode(**EPISODE.read(row)) for row in rows), maxlen=RECENT_EPISODES)
        return cls(**PROGRESS.read({**state, "recent": recent}))

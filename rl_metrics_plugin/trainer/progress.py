"""Counts what a run and its current iteration have done, and reports it as a result."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..stats import learners
from ..stats.builder import LearnerInfoBuilder
from ..stats.episodes import Episode, Figures, no_episodes, summarize
from .learner import UpdateStats
from .sampler import Sample

RECENT_EPISODES = 100


@dataclass
class Iteration:
    start: float = field(default_factory=time.perf_counter)
    sampled_steps: int = 0
    trained_steps: int = 0  # Each step once, however many passes or replays it gets.
    learner_wait_s: float = 0.0
    sampler_busy_s: float = 0.0
    sampler_idle_s: float = 0.0
    updates: list[tuple[str, UpdateStats]] = field(default_factory=list)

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
        for policy, stats in self.updates:
            builder.add_learn_on_batch_results({"learner_stats": stats.read()}, policy)
        return builder.finalize()


@dataclass
class Progress:
    steps: int = 0
    episodes: int = 0
    recent: deque[Episode] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    evaluation: Figures = field(default_factory=no_episodes)

    def add_sample(self, sample: Sample, iteration: Iteration) -> None:
        self.steps += sample.steps
        self.episodes += len(sample.episodes)
        self.recent.extend(sample.episodes)
        iteration.sampled_steps += sample.steps
        iteration.sampler_busy_s += sample.busy_s
        iteration.sampler_idle_s += sample.idle_s

    def add_evaluation(self, episodes: list[Episode]) -> None:
        if episodes:
            total = self.evaluation["episodes"] + len(episodes)
            self.evaluation = {**summarize(episodes), "episodes": total}

    def result(self, iteration: Iteration) -> dict[str, Any]:
        info = iteration.learner_info()
        sampling = {**summarize(self.recent), "episodes": self.episodes}
        rl = {
            "step": self.steps,
            "sampling": sampling,
            "learner": {p: learners.vocabulary(own, {})["learner"] for p, own in info.items()},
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
        recent = [(episode.total_return, episode.length) for episode in self.recent]
        return {**vars(self), "recent": recent}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Progress":
        recent = deque((Episode(*each) for each in state["recent"]), maxlen=RECENT_EPISODES)
        return cls(**{**state, "recent": recent})

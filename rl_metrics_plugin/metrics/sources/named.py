"""Builds normalized results from numbers with names, and maps other libraries' tags to ours.

A PyTorch loop, Stable-Baselines3 and the stored logs of all other libraries go through here.
"""

from collections import deque
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from rl_metrics_plugin.common.nested import count
from rl_metrics_plugin.common.validation import spelling_hint
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.episodes import (
    Episode,
    EpisodeMetrics,
    is_placeholder,
    no_episodes,
    no_returns_logged,
    summarize,
)
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY, STATS

STEP = "step"
SECONDS = "time_total_s"
Q_MEAN = "train/q_mean"  # Stable-Baselines3 has no such tag. `attach` measures it.
# One point for each episode.
EPISODE_RETURN = "episode_return"
EPISODE_LENGTH = "episode_length"
EPISODE_SUCCESS = "episode_success"
BY_EPISODE = (EPISODE_RETURN, EPISODE_LENGTH, EPISODE_SUCCESS)

_EPISODE_NAMES = [
    metric.name
    for metric in schema.EPISODES
    if "<" not in metric.name and metric.name not in schema.OF_GAMES
]
LEARNER_NAMES = frozenset(metric.name for metric in schema.LEARNER)
SAMPLING_NAMES = frozenset(_EPISODE_NAMES)
EVALUATION_NAMES = frozenset(f"evaluation/{name}" for name in _EPISODE_NAMES)
VOCABULARY = LEARNER_NAMES | SAMPLING_NAMES | EVALUATION_NAMES
_NAMES = VOCABULARY | {STEP, SECONDS, *BY_EPISODE}

SHORT_NAMES = {"kl": "behaviour_kl"}  # What a user may write in the place of a name of ours.
RECENT_EPISODES = 100
RESERVED_KEYS = ("rl", "info", "config", "evaluation", "training_iteration", "timesteps_total")


class Tag(NamedTuple):
    """Says which of our metrics a logged tag holds."""

    tag: str
    name: str
    is_negated: bool = False
    only_with: str = ""  # Another tag, without which this one may mean something else.
    only_without: str = ""  # Another tag, with which it does.

    def applies_to(self, logged: Container[str]) -> bool:
        is_logged = self.tag in logged and (self.only_with or self.tag) in logged
        return is_logged and self.only_without not in logged


STABLE_BASELINES3 = (
    Tag("time/total_timesteps", STEP),
    Tag("time/total timesteps", STEP),
    Tag("time/time_elapsed", SECONDS),
    Tag("time/episodes", "episodes"),
    Tag("rollout/ep_rew_mean", "return_mean"),
    Tag("rollout/ep_len_mean", "length_mean"),
    Tag("rollout/success_rate", "success_rate"),
    Tag("eval/mean_reward", "evaluation/return_mean"),
    Tag("eval/mean_ep_length", "evaluation/length_mean"),
    Tag("eval/success_rate", "evaluation/success_rate"),
    Tag("train/loss", "total_loss"),
    Tag("train/loss", "q_loss", only_with="rollout/exploration_rate"),
    Tag("train/policy_gradient_loss", "policy_loss"),
    Tag("train/policy_loss", "policy_loss"),
    Tag("train/actor_loss", "policy_loss"),
    Tag("train/value_loss", "value_loss"),
    Tag("train/critic_loss", "critic_loss", only_with="train/ent_coef"),
    Tag("train/critic_loss", "critic_loss_total", only_without="train/ent_coef"),
    Tag("train/entropy_loss", "entropy", is_negated=True),
    Tag("train/approx_kl", "behaviour_kl"),
    Tag("train/kl_divergence_loss", "behaviour_kl"),
    Tag("train/policy_objective", "policy_loss", is_negated=True),
    Tag("train/clip_fraction", "surrogate_clipped_fraction"),
    Tag("train/explained_variance", "explained_variance"),
    Tag("train/ent_coef", "alpha"),
    Tag("train/ent_coef_loss", "alpha_loss"),
    Tag("train/learning_rate", "learning_rate"),
    Tag(Q_MEAN, "q_mean"),
)


def parse_tag(text: str) -> Tag:
    """Read a user's `TAG=NAME`, where a minus before the name negates the values."""
    tag, _, target = (part.strip() for part in text.rpartition("="))
    if not tag or not target:
        raise ValueError("it must be TAG=NAME, such as my/reward=return_mean")
    name = target.removeprefix("-").removeprefix("rl/").removeprefix("sampling/")
    name = name.removeprefix("learner/").removeprefix("default_policy/")
    name = SHORT_NAMES.get(name, name)
    if name not in _NAMES:
        raise ValueError(f"there is no metric {name!r}.{spelling_hint(name, _NAMES)}")
    return Tag(tag, name, is_negated=target.startswith("-"))


def translate_tags(
    logged: Mapping[str, float], table: Iterable[Tag]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the values under our names, and the rest under their own tags. The first row wins."""
    named: dict[str, float] = {}
    rest = dict(logged)
    for row in table:
        if row.applies_to(logged) and row.name not in named:
            named[row.name] = -logged[row.tag] if row.is_negated else logged[row.tag]
            rest.pop(row.tag, None)
    return named, rest


class ResultBuilder:
    """Builds one run's results in order. The latest returns stay in them until there are newer.

    For a resumed run, `episodes` and `iteration` are the counts that it goes on from.
    """

    def __init__(self, window: int = RECENT_EPISODES, episodes: int = 0, iteration: int = 0):
        self.recent: deque[Episode] = deque(maxlen=window)
        self._episodes = episodes
        self._iteration = iteration
        self._has_new_episodes = False
        self._sampling: EpisodeMetrics = no_returns_logged()
        self._evaluation: EpisodeMetrics = {}

    def add_earlier_episodes(self, episodes: Iterable[Episode]) -> None:
        """Start the window with episodes that have been counted before a restore."""
        self.recent.extend(episodes)
        if self.recent:
            self._sampling = {**summarize(self.recent), "episodes": self._episodes}

    def expect_episodes(self) -> None:
        """Say that episodes are being reported, so that none so far means that none has ended."""
        if is_placeholder(self._sampling):
            self._sampling = no_episodes()

    def add_episode(self, episode: Episode) -> None:
        self.recent.append(episode)
        self._episodes += 1
        self._has_new_episodes = True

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
            self._sampling = {**summarize(self.recent), "episodes": self._episodes}
        elif "return_mean" in given:
            self._sampling = {}
        self._has_new_episodes = False
        self._sampling = {**self._sampling, **given}
        return self._sampling


def _among(names: frozenset[str], values: Mapping[str, float]) -> dict[str, Any]:
    return {name.rpartition("/")[2]: value for name, value in values.items() if name in names}

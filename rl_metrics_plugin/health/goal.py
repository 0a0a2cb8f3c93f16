"""The metric by which a run is judged, and the key that marks the stages of its curriculum."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl_metrics_plugin.common.nested import mapping_at, scalar
from rl_metrics_plugin.common.validation import spelling_hint
from rl_metrics_plugin.metrics import schema
from rl_metrics_plugin.metrics.episodes import is_placeholder

RETURN = "rl/sampling/return_mean"
EVALUATION_RETURN = "rl/evaluation/return_mean"
WIN_RATE = "rl/evaluation/win_rate"
STAGE = "stage"  # The key of a result that marks stages, unless the user names another.
STAGE_BEGAN_AT = "stage_began_at"  # Under `rl/health`, from the second stage on.

_OF_EPISODES = re.compile("rl/(sampling|evaluation)/(.+)")


def full_key(key: str) -> str:
    """Complete a key such as `success_rate`. One that is none of ours is a metric of the user's."""
    key = re.sub(r"((?:^|/)policies/[^/]+)/return_mean$", r"\1/agent_return_mean", key.strip("/ "))
    if key in schema.OF_GAMES:
        return key
    for prefix in ("", "rl/", "rl/sampling/"):
        if f"{prefix}{key}".startswith("rl/") and schema.find(f"{prefix}{key}".removeprefix("rl/")):
            return f"{prefix}{key}"
    if key.startswith(("rl/", "sampling/", "evaluation/", "policies/")) or not key:
        known = schema.paths(("sampling", "evaluation"), {})
        hint = spelling_hint(key.removeprefix("rl/"), known) or " The manual lists the metrics."
        raise ValueError(f"there is no metric {key!r}.{hint}")
    return key


def not_of_trainer(key: str) -> str:
    """Return the end of a sentence that says that the bundled trainer has no such key."""
    if key in schema.OF_GAMES:
        return f"reports no metric {key!r}. Write evaluation/{key}, or one under sampling/ or info/"
    return f"reports no metric {key!r}. For one in info, write info/{key}"


def value_at(result: Mapping[str, Any], key: str) -> Any:
    """Return what a result has under one of Tune's keys. A mean of no episodes is None."""
    *parents, name = key.split("/")
    holder = mapping_at(result, *parents)
    return (
        None
        if _OF_EPISODES.match(key) and is_placeholder(holder)
        else holder.get(name, result.get(key))
    )


def trains_on_dataset(result: Mapping[str, Any]) -> bool:
    """Whether an RLlib algorithm trains on a dataset, and so has no training episodes."""
    config = mapping_at(result, "config")
    return any(
        config.get(key) not in (None, "", "sampler") and not callable(config[key])
        for key in ("input", "input_")
    )


def plays_matches(rl: Mapping[str, Any]) -> bool:
    """Whether a run is of a competitive game, in which the return of training says nothing."""
    return mapping_at(rl, "evaluation").keys() >= {"win_rate", "rating"}


@dataclass(frozen=True)
class Goal:
    """`metric` is None unless the user has named one. Higher is better."""

    metric: str | None = None
    stage: str = STAGE

    @classmethod
    def in_options(cls, options: Mapping[str, Any]) -> "Goal":
        """Read the goal from a run's options as plain data."""
        goal = mapping_at(options, "goal")
        metric, stage = goal.get("metric"), goal.get("stage")
        return cls(
            metric if isinstance(metric, str) else None, stage if isinstance(stage, str) else STAGE
        )

    def metric_for(self, result: Mapping[str, Any]) -> str:
        if self.metric:
            return self.metric
        if plays_matches(mapping_at(result, "rl")):
            return WIN_RATE
        return EVALUATION_RETURN if trains_on_dataset(result) else RETURN

    def value_in(self, result: Mapping[str, Any]) -> float | None:
        return scalar(value_at(result, self.metric_for(result)))

    def stage_in(self, result: Mapping[str, Any]) -> str | None:
        """Return a result's stage as text, or None if it does not say."""
        stage = value_at(result, self.stage)
        if marked := mapping_at(result, "rl", "health").get("marked_stages"):
            stage = marked
        if stage is None or isinstance(stage, str):
            return stage
        number = scalar(stage)
        return None if number is None or math.isnan(number) else f"{number:g}"


def within_episodes(metric: str) -> str | None:
    """Return a metric's path within a set of episodes, such as `success_rate`, or else None."""
    match = _OF_EPISODES.fullmatch(metric)
    return match[2] if match else None


def noun_for(metric: str) -> str:
    """Return what messages call a metric."""
    nouns = {RETURN: "return", EVALUATION_RETURN: "evaluation return", WIN_RATE: "win rate"}
    return nouns.get(metric, metric.removeprefix("rl/").removeprefix("sampling/"))


def at_step_zero(result: Mapping[str, Any], baseline: str, metric: str) -> float | None:
    """Return what the `"random"` or the `"untrained"` policy has got in a metric.

    Where the random policy has played on for a more exact return, that one counts.
    """
    episodes = mapping_at(result, "rl", "step_zero", baseline)
    path = within_episodes(metric)
    if path in mapping_at(episodes, "extended"):
        episodes = episodes["extended"]
    return None if path is None or is_placeholder(episodes) else scalar(value_at(episodes, path))


def is_in_later_stage(result: Mapping[str, Any]) -> bool:
    """Whether a curriculum has left the stage in which step zero was played."""
    return STAGE_BEGAN_AT in mapping_at(result, "rl", "health")


def comparable_baseline(result: Mapping[str, Any], baseline: str, metric: str) -> float | None:
    """Return the step-zero value, or None once a curriculum has left its first stage."""
    return None if is_in_later_stage(result) else at_step_zero(result, baseline, metric)

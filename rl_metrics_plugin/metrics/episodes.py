"""Episode figures: `sampling/`, `evaluation/` and `step_zero/` share one shape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import is_nan

from .learner_info import DEFAULT_POLICY

EpisodeMetrics = dict[str, Any]

STATISTICS = ("return_mean", "return_min", "return_max", "length_mean")


@dataclass(frozen=True)
class Episode:
    """One finished episode. `policy_returns` may name a policy once for each of its agents."""

    total_return: float
    length: int
    policy_returns: Sequence[tuple[str, float]] = field(default=())


def no_episodes() -> EpisodeMetrics:
    """Tune aborts on a missing metric, so the keys are there before any episode has ended."""
    return {**dict.fromkeys(STATISTICS, math.nan), "episodes": 0}


def is_placeholder(figures: Mapping[str, Any]) -> bool:
    """Whether the NaNs in `figures` stand for "no episode". A real episode has a length."""
    return figures.get("episodes") == 0 or is_nan(figures.get("length_mean"))


def summarize(episodes: Sequence[Episode]) -> EpisodeMetrics:
    if not episodes:
        return no_episodes()
    by_policy: dict[str, list[float]] = {}
    for episode in episodes:
        for policy, policy_return in episode.policy_returns:
            by_policy.setdefault(policy, []).append(policy_return)
    figures: EpisodeMetrics = _returns([episode.total_return for episode in episodes])
    figures["length_mean"] = float(np.mean([episode.length for episode in episodes]))
    figures["episodes"] = len(episodes)
    return with_policies(figures, {p: _returns(returns) for p, returns in by_policy.items()})


def _returns(returns: Sequence[float]) -> EpisodeMetrics:
    return {
        "return_mean": float(np.mean(returns)),
        "return_min": float(np.min(returns)),
        "return_max": float(np.max(returns)),
    }


def with_policies(figures: EpisodeMetrics, policies: dict[str, EpisodeMetrics]) -> EpisodeMetrics:
    """A lone default policy would only repeat the figures above it."""
    return {**figures, "policies": policies} if policies.keys() - {DEFAULT_POLICY} else figures

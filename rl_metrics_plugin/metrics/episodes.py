"""Builds episode metrics, in the shape that `sampling/`, `evaluation/` and `step_zero/` share."""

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
    """Describes one finished episode. `policy_returns` may name a policy once for each agent."""

    total_return: float
    length: int
    policy_returns: Sequence[tuple[str, float]] = field(default=())


def no_episodes() -> EpisodeMetrics:
    """Return placeholder metrics for the time before any episode has ended.

    Tune aborts on a missing metric, so the keys must exist from the first result on.
    """
    return {**dict.fromkeys(STATISTICS, math.nan), "episodes": 0}


def is_placeholder(metrics: Mapping[str, Any]) -> bool:
    """Return whether the NaNs in `metrics` mean "no episode". A real episode has a length."""
    return metrics.get("episodes") == 0 or is_nan(metrics.get("length_mean"))


def summarize(episodes: Sequence[Episode]) -> EpisodeMetrics:
    """Return the statistics of returns and lengths over `episodes`, and of returns by policy."""
    if not episodes:
        return no_episodes()
    by_policy: dict[str, list[float]] = {}
    for episode in episodes:
        for policy, policy_return in episode.policy_returns:
            by_policy.setdefault(policy, []).append(policy_return)
    metrics: EpisodeMetrics = _return_stats([episode.total_return for episode in episodes])
    metrics["length_mean"] = float(np.mean([episode.length for episode in episodes]))
    metrics["episodes"] = len(episodes)
    return with_policies(metrics, {p: _return_stats(returns) for p, returns in by_policy.items()})


def _return_stats(returns: Sequence[float]) -> EpisodeMetrics:
    return {
        "return_mean": float(np.mean(returns)),
        "return_min": float(np.min(returns)),
        "return_max": float(np.max(returns)),
    }


def with_policies(metrics: EpisodeMetrics, policies: dict[str, EpisodeMetrics]) -> EpisodeMetrics:
    """Return `metrics` with the per-policy metrics under `policies`.

    A lone default policy is left out, because it would only repeat the overall metrics.
    """
    return {**metrics, "policies": policies} if policies.keys() - {DEFAULT_POLICY} else metrics

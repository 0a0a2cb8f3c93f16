"""Builds episode metrics, in the shape that `sampling/`, `evaluation/` and `step_zero/` share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import is_nan

from .learner_info import DEFAULT_POLICY
from .reduce import combine

EpisodeMetrics = dict[str, Any]

STATISTICS = ("return_mean", "return_min", "return_max", "length_mean")
_SUCCESS = ("is_success", "success")


@dataclass(frozen=True)
class Episode:
    """Describes one finished episode. `policy_returns` may name a policy once for each agent."""

    total_return: float
    length: int | None  # A user's own loop may report only returns.
    policy_returns: Sequence[tuple[str, float]] = field(default=())
    info: Mapping[str, float] = field(default_factory=dict)  # The numbers in its last `info`.
    agent_returns: Sequence[tuple[str, str, float]] = ()  # Each agent, its policy and its return.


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
    metrics: EpisodeMetrics = _return_stats([episode.total_return for episode in episodes])
    if lengths := [episode.length for episode in episodes if episode.length is not None]:
        metrics["length_mean"] = float(np.mean(lengths))
    metrics["episodes"] = len(episodes)
    info = mean_info([episode.info for episode in episodes])
    if name := next((name for name in _SUCCESS if name in info), None):
        # Many environments set this key only on a success, so an episode without it has failed.
        info[name] = float(np.mean([episode.info.get(name, 0.0) for episode in episodes]))
    metrics |= info_metrics(info)
    agents = [entry for episode in episodes for entry in episode.agent_returns]
    by_agent = _grouped((agent, total) for agent, _, total in agents)
    metrics |= agent_metrics({agent: float(np.mean(totals)) for agent, totals in by_agent.items()})
    by_policy = _grouped(entry for episode in episodes for entry in episode.policy_returns)
    per_agent = _grouped((policy, total) for _, policy, total in agents)
    policies = {
        policy: {
            **_return_stats(totals),
            "agent_return_mean": float(np.mean(per_agent.get(policy, totals))),
        }
        for policy, totals in by_policy.items()
    }
    return with_policies(metrics, policies)


def _grouped(returns: Iterable[tuple[str, float]]) -> dict[str, list[float]]:
    groups: dict[str, list[float]] = {}
    for name, total in returns:
        groups.setdefault(name, []).append(total)
    return groups


def agent_metrics(means: Mapping[str, float]) -> EpisodeMetrics:
    """Return `agents`, given each agent's mean return. A lone agent's is the overall one."""
    by_agent = {agent: {"return_mean": mean} for agent, mean in means.items()}
    return {"agents": by_agent} if len(by_agent) > 1 else {}


def mean_info(infos: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each name over the infos that have it."""
    names = dict.fromkeys(name for info in infos for name in info)
    return {name: combine("mean", [info[name] for info in infos if name in info]) for name in names}


def info_metrics(means: Mapping[str, float]) -> EpisodeMetrics:
    """Return `success_rate` and `info`, given the means of the numbers that episodes report."""
    success = next((name for name in _SUCCESS if name in means), None)
    others = {name: mean for name, mean in means.items() if name != success}
    return {
        **({"success_rate": means[success]} if success else {}),
        **({"info": others} if others else {}),
    }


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

"""Builds episode metrics, in the shape that `sampling/`, `evaluation/` and `step_zero/` share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.common.nested import NUMBERS, flatten, is_mapping, is_nan, mapping_at, scalar
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY, combine

EpisodeMetrics = dict[str, Any]

STATISTICS = ("return_mean", "return_min", "return_max", "length_mean")
OUTCOMES = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1}  # By the sign of the margin.
_SUCCESS = ("is_success", "success")

_MOST_NAMES = 100
_NOT_METRICS: tuple[str, ...] = (
    MASK,
    "final_obs",
    "env_id",
    "frame_number",
    "episode_frame_number",
)
_NOT_METRICS += ("terminal_observation", "TimeLimit.truncated")  # Stable-Baselines3 adds these.


@dataclass(frozen=True)
class Episode:
    """Describes one finished episode. `policy_returns` may name a policy once for each agent."""

    total_return: float
    length: int | None  # A user's own loop may report only returns.
    policy_returns: Sequence[tuple[str, float]] = field(default=())
    info: Mapping[str, float] = field(default_factory=dict)  # The numbers in its last `info`.
    agent_returns: Sequence[tuple[str, str, float]] = ()  # Each agent, its policy and its return.
    margin: float | None = None  # By how much the policy's return is above an opponent's.


def no_episodes() -> EpisodeMetrics:
    """Return placeholder metrics for the time before any episode has ended.

    Tune aborts on a missing metric, so the keys must exist from the first result on.
    """
    return {**dict.fromkeys(STATISTICS, math.nan), "episodes": 0}


def no_returns_logged() -> EpisodeMetrics:
    """Return the placeholders for a run that does not say whether any episode has ended."""
    return dict.fromkeys(STATISTICS, math.nan)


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
    if margins := [episode.margin for episode in episodes if episode.margin is not None]:
        signs = np.sign(margins)
        metrics |= {name: float(np.mean(signs == sign)) for name, sign in OUTCOMES.items()}
    agents = [entry for episode in episodes for entry in episode.agent_returns]
    by_agent = _grouped((agent, total) for agent, _, total in agents)
    metrics |= agent_metrics({agent: float(np.mean(totals)) for agent, totals in by_agent.items()})
    return with_policies(metrics, _policy_metrics(episodes))


def _policy_metrics(episodes: Sequence[Episode]) -> dict[str, EpisodeMetrics]:
    """Return each policy's returns per agent, and their sum where the agents are known."""
    per_agent: list[tuple[str, float]] = []
    summed: list[tuple[str, float]] = []
    for episode in episodes:
        own = [(policy, total) for _, policy, total in episode.agent_returns]
        per_agent += own or episode.policy_returns
        summed += [(policy, sum(totals)) for policy, totals in _grouped(own).items()]

    policies = {}
    for policy, totals in _grouped(per_agent).items():
        policies[policy] = _return_stats(totals)
        policies[policy]["agent_return_mean"] = policies[policy].pop("return_mean")
    for policy, totals in _grouped(summed).items():
        policies[policy]["summed_return_mean"] = float(np.mean(totals))
    return policies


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


def finished_episode(total_return: float, length: int, info: Mapping[str, Any]) -> Episode:
    """Describe an episode. `RecordEpisodeStatistics` knows its return from before any scaling."""
    recorded = scalar(mapping_at(info, "episode").get("r"))
    return Episode(total_return if recorded is None else recorded, length, info=numbers_in(info))


def numbers_in(info: Mapping[str, Any]) -> dict[str, float]:
    """Return the single numbers and flags of an `info`, with nested names joined by `/`."""
    kept = {
        k: v
        for k, v in info.items()
        if k not in _NOT_METRICS and not (k == "episode" and is_mapping(v))
    }
    numbers = {
        name: number
        for name, value in flatten(kept).items()
        if isinstance(value, NUMBERS) or getattr(value, "shape", None) in ((), (1,))
        if (number := scalar(value)) is not None
    }
    return dict(list(numbers.items())[:_MOST_NAMES])


def best_return(so_far: float | None, rl: Mapping[str, Any]) -> float | None:
    """Return the higher of `so_far` and a result's mean training return, leaving out a NaN."""
    means = so_far, scalar(mapping_at(rl, "sampling").get("return_mean"))
    return max((mean for mean in means if mean is not None and not math.isnan(mean)), default=None)

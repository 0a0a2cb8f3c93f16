"""Episode figures: `sampling/`, `evaluation/` and `step_zero/` share one shape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_metrics_plugin.common.nested import count, is_mapping, is_nan, mapping_at, scalar

from .learner_info import DEFAULT_POLICY
from .sources.rllib import layouts, names
from .sources.rllib.layouts import Result

Figures = dict[str, Any]

_RLLIB_WINDOW = 100


@dataclass(frozen=True)
class Episode:
    """One finished episode. `policy_returns` may name a policy once for each of its agents."""

    total_return: float
    length: int
    policy_returns: Sequence[tuple[str, float]] = field(default=())


def no_episodes() -> Figures:
    """Tune aborts on a missing metric, so the keys are there before any episode has ended."""
    return {**{str(row.name): math.nan for row in names.EPISODES}, "episodes": 0}


def is_placeholder(figures: Mapping[str, Any]) -> bool:
    """Whether the NaNs in `figures` stand for "no episode". A real episode has a length."""
    return figures.get("episodes") == 0 or is_nan(figures.get("length_mean"))


def summarize(episodes: Sequence[Episode]) -> Figures:
    if not episodes:
        return no_episodes()
    by_policy: dict[str, list[float]] = {}
    for episode in episodes:
        for policy, policy_return in episode.policy_returns:
            by_policy.setdefault(policy, []).append(policy_return)
    figures: Figures = _returns([episode.total_return for episode in episodes])
    figures["length_mean"] = float(np.mean([episode.length for episode in episodes]))
    figures["episodes"] = len(episodes)
    return _with_policies(figures, {p: _returns(returns) for p, returns in by_policy.items()})


def _returns(returns: Sequence[float]) -> Figures:
    return {
        "return_mean": float(np.mean(returns)),
        "return_min": float(np.min(returns)),
        "return_max": float(np.max(returns)),
    }


def sampling(result: Result) -> Figures:
    block = layouts.episode_block(result)
    return _read(block, _lifetime_episodes(result, block), result)


def evaluation(result: Result) -> Figures | None:
    """None unless the result has an evaluation, or its config asks for one."""
    block = layouts.episode_block(layouts.evaluation_of(result))
    if not block and not evaluation_interval(result):
        return None
    return _read(block, count(block.get("num_episodes_lifetime")), result)


def evaluation_interval(result: Result) -> int | None:
    return count(mapping_at(result, "config").get("evaluation_interval"))


def has_new_evaluation(result: Result) -> bool | None:
    """None if only its figures can tell: the new stack repeats its last evaluation."""
    block = layouts.episode_block(layouts.evaluation_of(result))
    interval, iteration = evaluation_interval(result), count(result.get("training_iteration"))
    if block and interval and iteration:
        return iteration % interval == 0
    return None if "num_episodes_lifetime" in block else bool(block)


def has_bare_return(block: Mapping[str, Any]) -> bool:
    """Whether a trainer reports a return with no length or count that could qualify it."""
    qualified = "episode_len_mean" in block or episodes_this_iteration(block) is not None
    return not qualified and any(key in block for key in names.EPISODES[0].sources)


def episodes_this_iteration(block: Mapping[str, Any]) -> int | None:
    return layouts.first_count(block, (("num_episodes",), ("episodes_this_iter",)))


def _lifetime_episodes(result: Result, block: Mapping[str, Any]) -> int | None:
    for reported in (block.get("num_episodes_lifetime"), result.get("num_episodes_lifetime")):
        if (total := count(reported)) is not None:
            return total
    if (total := count(result.get("episodes_total"))) is not None:
        return total
    # The old stack of recent releases keeps no total. Early in a run it can be worked out.
    iteration = count(result.get("training_iteration"))
    if iteration == 1:
        return episodes_this_iteration(block)
    window = count(mapping_at(result, "config").get("metrics_num_episodes_for_smoothing"))
    recent = mapping_at(block, "hist_stats").get("episode_reward")
    never_restored = iteration is not None and iteration == result.get("iterations_since_restore")
    if never_restored and isinstance(recent, list) and len(recent) < (window or _RLLIB_WINDOW):
        return len(recent)
    return None


def _read(block: Mapping[str, Any], lifetime: int | None, result: Result) -> Figures:
    figures: Figures = {}
    for row in names.EPISODES:
        for source in row.sources:
            if source in block and (value := scalar(block[source])) is not None:
                figures.setdefault(str(row.name), value)
    no_return = math.isnan(figures.get("return_mean", math.nan))
    no_length = math.isnan(figures.get("length_mean", 0.0 if lifetime else math.nan))
    policies = {name: _no_policy_episodes() for name in _configured_policies(result)}
    if "return_mean" not in figures or (no_return and no_length):
        figures = {**no_episodes(), "episodes": lifetime or 0}
    else:
        policies.update(_read_policies(block, real_nan=no_return))
        if lifetime:
            figures["episodes"] = lifetime
    return _with_policies(figures, policies)


def _read_policies(block: Mapping[str, Any], *, real_nan: bool) -> dict[str, Figures]:
    """A policy's NaN is real only if it made the episodes' return NaN too."""
    policies: dict[str, Figures] = {}
    for row in names.POLICY_EPISODES:
        for source in row.sources:
            for policy, reported in mapping_at(block, source).items():
                value = scalar(reported)
                if value is not None and (real_nan or not math.isnan(value)):
                    policies.setdefault(str(policy), {}).setdefault(str(row.name), value)
    return policies


def _no_policy_episodes() -> Figures:
    return {"return_mean": math.nan, "episodes": 0}


def _configured_policies(result: Result) -> list[str]:
    policies: Any = mapping_at(result, "config").get("policies")
    named = is_mapping(policies) or isinstance(policies, set | list | tuple)
    return sorted(map(str, policies)) if named else []


def _with_policies(figures: Figures, policies: dict[str, Figures]) -> Figures:
    """A lone default policy would only repeat the figures above it."""
    return {**figures, "policies": policies} if policies.keys() - {DEFAULT_POLICY} else figures

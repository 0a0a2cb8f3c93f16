"""Reads the metrics of sampled and evaluation episodes from an RLlib result."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import (
    all_numbers,
    count,
    flatten,
    is_mapping,
    mapping_at,
    scalar,
)

from ...episodes import EpisodeMetrics, agent_metrics, info_metrics, no_episodes, with_policies
from . import agents, layouts, names
from .layouts import Result

_RLLIB_WINDOW = 100
_RLLIBS_OWN = re.compile(  # The keys that the new stack's env runners log by themselves.
    r"num_(env|agent|module)_steps|num_episodes|(agent_|module_)?episode_(return|len|duration)"
    r"|agent_steps|env_to_module|module_to_env|env_runner_|mean_num_|time_between_sampling"
    r"|(sample|timers|weights_seq_no|custom_metrics|.*_timer|.*_throughput)$"
)


def sampling(result: Result) -> EpisodeMetrics:
    """Return the metrics of the training episodes in `result`."""
    block = layouts.episode_block(result)
    return _read(block, _lifetime_episodes(result, block), result)


def evaluation(result: Result) -> EpisodeMetrics | None:
    """Return the evaluation metrics, or None if there are none and the config asks for none."""
    block = layouts.episode_block(layouts.evaluation_of(result))
    if not block and not evaluation_interval(result):
        return None
    return _read(block, count(block.get("num_episodes_lifetime")), result)


def evaluation_interval(result: Result) -> int | None:
    return count(mapping_at(result, "config").get("evaluation_interval"))


def has_new_evaluation(result: Result) -> bool | None:
    """Return whether an evaluation ran in this iteration.

    Return None if only a comparison of metrics can tell, since RLlib's new API stack repeats its
    last evaluation.
    """
    block = layouts.episode_block(layouts.evaluation_of(result))
    interval, iteration = evaluation_interval(result), count(result.get("training_iteration"))
    if block and interval and iteration:
        return iteration % interval == 0
    return None if "num_episodes_lifetime" in block else bool(block)


def has_bare_return(block: Mapping[str, Any]) -> bool:
    """Return whether `block` has a return, but no length or count to show that episodes ended."""
    qualified = "episode_len_mean" in block or episodes_this_iteration(block) is not None
    return not qualified and any(key in block for key in names.EPISODES[0].sources)


def episodes_this_iteration(block: Mapping[str, Any]) -> int | None:
    return layouts.first_count(block, (("num_episodes",), ("episodes_this_iter",)))


def _lifetime_episodes(result: Result, block: Mapping[str, Any]) -> int | None:
    """Return how many episodes have ended so far, or None if the result does not tell."""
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


def _read(block: Mapping[str, Any], lifetime: int | None, result: Result) -> EpisodeMetrics:
    """Translate a block of episode metrics to our names, or return placeholders if none ended."""
    metrics: EpisodeMetrics = {}
    for row in names.EPISODES:
        for source in row.sources:
            if source in block and (value := scalar(block[source])) is not None:
                metrics.setdefault(str(row.name), value)
    no_return = math.isnan(metrics.get("return_mean", math.nan))
    no_length = math.isnan(metrics.get("length_mean", 0.0 if lifetime else math.nan))
    policies = {name: _no_policy_episodes() for name in _configured_policies(result)}
    if "return_mean" not in metrics or (no_return and no_length):
        metrics = {**no_episodes(), "episodes": lifetime or 0}
    else:
        policies.update(_read_policies(block, real_nan=no_return))
        returns = agents.returns_in(block, real_nan=no_return)
        metrics |= agent_metrics(returns)
        for policy, mean in agents.means_by_policy(block, returns, policies).items():
            policies[policy]["agent_return_mean"] = mean
        if lifetime:
            metrics["episodes"] = lifetime
        metrics |= info_metrics(_custom_metrics(block, is_top_level=block is result))
    return with_policies(metrics, policies)


def _custom_metrics(block: Mapping[str, Any], *, is_top_level: bool) -> dict[str, float]:
    """Return the means of what the user's callbacks have logged for each episode."""
    custom = flatten(mapping_at(block, "custom_metrics"))
    # The old stack adds a mean, a minimum and a maximum. The new stack takes any key of the user's.
    means = {
        k.removesuffix("_mean"): v for k, v in custom.items() if not k.endswith(("_min", "_max"))
    }
    if "num_env_steps_sampled_lifetime" in block and not is_top_level:
        means = flatten({k: v for k, v in block.items() if not _RLLIBS_OWN.match(str(k))}) | custom
    numbers = {name: all_numbers(value) for name, value in means.items() if not is_mapping(value)}
    found = {name: float(v.mean()) for name, v in numbers.items() if v is not None and v.size}
    return {name: mean for name, mean in found.items() if not math.isnan(mean)}  # NaN fills a gap.


def _read_policies(block: Mapping[str, Any], *, real_nan: bool) -> dict[str, EpisodeMetrics]:
    """Return each policy's episode metrics.

    A policy's NaN is real only if it made the overall return NaN too, which `real_nan` says.
    """
    policies: dict[str, EpisodeMetrics] = {}
    for row in names.POLICY_EPISODES:
        for source in row.sources:
            for policy, reported in mapping_at(block, source).items():
                value = scalar(reported)
                if value is not None and (real_nan or not math.isnan(value)):
                    policies.setdefault(str(policy), {}).setdefault(str(row.name), value)
    return policies


def _no_policy_episodes() -> EpisodeMetrics:
    return {"return_mean": math.nan, "agent_return_mean": math.nan, "episodes": 0}


def _configured_policies(result: Result) -> list[str]:
    policies: Any = mapping_at(result, "config").get("policies")
    named = is_mapping(policies) or isinstance(policies, set | list | tuple)
    return sorted(map(str, policies)) if named else []

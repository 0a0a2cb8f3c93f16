"""Reads the metrics of sampled and evaluation episodes from an RLlib result."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rl_metrics_plugin.common.nested import (
    all_numbers,
    count,
    flatten,
    is_mapping,
    mapping_at,
    scalar,
)
from rl_metrics_plugin.metrics.episodes import (
    EpisodeMetrics,
    agent_metrics,
    info_metrics,
    is_placeholder,
    no_episodes,
    with_policies,
)
from rl_metrics_plugin.metrics.sources.rllib_layouts import (
    EPISODES,
    POLICY_EPISODES,
    Result,
    episode_block,
    evaluation_of,
    first_count,
)

HAS_NAN_RETURN = "episode_return_has_nan"  # A watched env runner adds this, once it has met one.

_RLLIB_WINDOW = 100
_RLLIBS_OWN = re.compile(  # The keys that the new stack's env runners log by themselves.
    r"num_(env|agent|module)_steps|num_episodes|(agent_|module_)?episode_(return|len|duration)"
    r"|agent_steps|env_to_module|module_to_env|env_runner_|mean_num_|time_between_sampling"
    r"|(sample|timers|weights_seq_no|custom_metrics|.*_timer|.*_throughput)$"
)

_RETURNS = ("agent_episode_returns_mean", "agent_episode_return_mean")
_MOST_GROUPS = 10_000  # Past this many ways to group the agents, the search is given up.


def sampling_metrics(result: Result) -> EpisodeMetrics:
    """Return the metrics of the training episodes in `result`."""
    block = episode_block(result)
    lifetime = _lifetime_episodes(result, block)
    metrics = _read(block, lifetime, result)
    has_block = bool(block) and block is not result
    if lifetime is None and not has_block and not block.keys() & set(EPISODES[0].sources):
        del metrics["episodes"]  # Nothing says that none has ended.
    return metrics


def evaluation_metrics(result: Result) -> EpisodeMetrics | None:
    """Return the evaluation metrics, or None if there are none and the config asks for none."""
    block = episode_block(evaluation_of(result))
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
    block = episode_block(evaluation_of(result))
    interval = evaluation_interval(result)
    iteration = count(result.get("training_iteration"))
    if block and interval and iteration:
        return iteration % interval == 0
    return None if "num_episodes_lifetime" in block else bool(block)


def has_bare_return(block: Mapping[str, Any]) -> bool:
    """Return whether `block` has a return, but no length or count to show that episodes ended."""
    qualified = "episode_len_mean" in block or episodes_this_iteration(block) is not None
    return not qualified and any(key in block for key in EPISODES[0].sources)


def episodes_this_iteration(block: Mapping[str, Any]) -> int | None:
    return first_count(block, (("num_episodes",), ("episodes_this_iter",)))


def _lifetime_episodes(result: Result, block: Mapping[str, Any]) -> int | None:
    """Return how many episodes have ended so far, or None if the result does not tell."""
    for reported in (block.get("num_episodes_lifetime"), result.get("num_episodes_lifetime")):
        total = count(reported)
        if total is not None:
            return total
    total = count(result.get("episodes_total"))
    if total is not None:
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
    for row in EPISODES:
        for source in row.sources:
            if source in block and (value := scalar(block[source])) is not None:
                metrics.setdefault(str(row.name), value)
    if scalar(block.get(HAS_NAN_RETURN)) == 1:
        metrics |= dict.fromkeys(("return_mean", "return_min", "return_max"), math.nan)
    no_return = math.isnan(metrics.get("return_mean", math.nan))
    no_length = math.isnan(metrics.get("length_mean", 0.0 if lifetime else math.nan))
    policies = {name: _no_policy_episodes(result) for name in _configured_policies(result)}
    if "return_mean" not in metrics or (no_return and no_length):
        metrics = {**no_episodes(), "episodes": lifetime or 0}
    else:
        policies.update(_read_policies(block, real_nan=no_return))
        returns = returns_in(block, real_nan=no_return)
        metrics |= agent_metrics(returns)
        for policy, mean in means_by_policy(block, returns, policies).items():
            policies[policy]["agent_return_mean"] = mean
        policies |= {name: _no_policy_episodes(result) for name in idle_policies(block, policies)}
        if lifetime:
            metrics["episodes"] = lifetime
        metrics |= info_metrics(_custom_metrics(block, is_top_level=block is result))
    return with_policies(metrics, policies)


def idle_policies(block: Mapping[str, Any], policies: Iterable[str]) -> list[str]:
    """Name those that have played no step in this iteration, while others have."""
    steps = {
        str(name): count(n) for name, n in mapping_at(block, "num_module_steps_sampled").items()
    }
    return [name for name in policies if not steps.get(name)] if any(steps.values()) else []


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
    for row in POLICY_EPISODES:
        for source in row.sources:
            for policy, reported in mapping_at(block, source).items():
                value = scalar(reported)
                if value is not None and (real_nan or not math.isnan(value)):
                    policies.setdefault(str(policy), {}).setdefault(str(row.name), value)
    return policies


def _no_policy_episodes(result: Result) -> EpisodeMetrics:
    placeholders = {"agent_return_mean": math.nan, "episodes": 0}
    if mapping_at(result, "config").get("enable_env_runner_and_connector_v2"):
        placeholders["summed_return_mean"] = math.nan
    return placeholders


def _configured_policies(result: Result) -> list[str]:
    policies: Any = mapping_at(result, "config").get("policies")
    named = is_mapping(policies) or isinstance(policies, set | list | tuple)
    return sorted(map(str, policies)) if named else []


def returns_in(block: Mapping[str, Any], *, real_nan: bool) -> dict[str, float]:
    """Return each agent's mean return. Unless `real_nan`, a NaN means that it ended no episode."""
    means = {str(a): scalar(mean) for key in _RETURNS for a, mean in mapping_at(block, key).items()}
    return {a: m for a, m in means.items() if m is not None and (real_nan or not math.isnan(m))}


def means_by_policy(
    block: Mapping[str, Any], returns: Mapping[str, float], policies: Mapping[str, EpisodeMetrics]
) -> dict[str, float]:
    """Return each policy's mean return per agent, where the counts of steps tell its agents."""
    sums = {
        policy: metrics["summed_return_mean"]
        for policy, metrics in policies.items()
        if "summed_return_mean" in metrics and not is_placeholder(metrics)
    }
    if returns and len(sums) == 1:
        return dict.fromkeys(sums, sum(returns.values()) / len(returns))
    steps = {
        kind: {
            str(name): count(n) or 0
            for name, n in mapping_at(block, f"num_{kind}_steps_sampled_lifetime").items()
        }
        for kind in ("agent", "module")
    }
    groups = {(0, 0)}  # The steps and the size of each group that the agents can form.
    for agent_steps in steps["agent"].values():
        groups |= {(total + agent_steps, size + 1) for total, size in groups}
        if len(groups) > _MOST_GROUPS:
            return {}
    # Ray 2.44 reports the return of just one of a policy's agents, so its sums do not add up.
    adds_up = math.isclose(sum(sums.values()), sum(returns.values()), rel_tol=1e-4, abs_tol=1e-6)
    means = {}
    for policy, total in sums.items():
        sizes = {size for n, size in groups if n == steps["module"].get(policy) and size}
        if sizes == {1} or (adds_up and len(sizes) == 1):
            means[policy] = total / sizes.pop()
    return means

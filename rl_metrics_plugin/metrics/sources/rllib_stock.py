"""Recovers a result as its trainer reported it, which is what Tune's own logger would receive."""

import re
from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import KeyPath, flatten, is_nan, mapping_at, unflatten
from rl_metrics_plugin.metrics.episodes import is_placeholder
from rl_metrics_plugin.metrics.reduce import DEFAULT_POLICY, STATS, towers_of
from rl_metrics_plugin.metrics.sources.rllib_layouts import (
    BOOKKEEPING,
    EPISODE_BLOCKS,
    EPISODES,
    EVALUATIONS,
    NEW_STACK_LEARNERS,
    Result,
    is_normalized,
    lacks_policy_id,
    new_stack_policies,
    old_stack_policies,
)
from rl_metrics_plugin.metrics.sources.rllib_learners import is_filler

# RLlib's own paths at which a NaN means that nothing was measured or no episode ended.
_BLOCK = "(({})/)?(({})/)?".format("|".join(EVALUATIONS), "|".join(EPISODE_BLOCKS))
_UNMEASURED = re.compile(
    rf"{_BLOCK}(timers|perf|sampler_perf|connector_metrics|\w+_connector|info/learner_queue)/"
    r"|(learner_group|env_runner_group|replay_buffer)/|num_weight_broadcasts$|mean_num_\w+$"
    r"|(evaluation/)?env_runners/((mean_)?num_\w+|\w+_timer|env_to_module_\w+|sample"
    r"|time_between_sampling|weights_seq_no|env_runner_state_server_pull)(/|$)"
    r"|num_env_steps_\w+_throughput\w*$"
)
_EPISODE_METRIC = re.compile(
    rf"{_BLOCK}((agent_|module_)?episode_(returns?|reward|len|duration_sec)|policy_reward)"
    rf"_(mean|min|max)(/|$)|{_BLOCK}agent_steps/"
)
# The top-level keys that Tune and RLlib fill by themselves.
_STOCK_KEY = re.compile(
    r"(num|mean_num|time|timesteps|episodes?|policy_reward|sampler|env_runners?|learners?)(_\w+)?"
    r"|(evaluation|iterations|agent_timesteps|optimizer_steps|warmup|fault)(_\w+)?"
    r"|info|perf|timers|counters|hist_stats|connector_metrics|off_policy_estimator|replay_buffer"
    r"|training_iteration|timestamp|pid|trial_id|experiment_(id|tag)"
)


def without_added_keys(result: Result) -> dict[str, Any]:
    """Return `result` without `rl`, and without the `learner_stats` that copy other keys."""
    if not is_normalized(result):
        return dict(result)
    reported = {key: value for key, value in result.items() if key != "rl"}
    if learner := mapping_at(result, "info", "learner"):
        copied = set(new_stack_policies(result))
        if lacks_policy_id(learner):
            copied.add(DEFAULT_POLICY)
        policies = old_stack_policies(result)
        entries = {
            key: _without_copies(entry) if key in policies else entry
            for key, entry in learner.items()
            if key not in copied
        }
        reported["info"] = {**result["info"], "learner": entries}
    return reported


def _without_copies(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Drop the `learner_stats` whose keys also appear in `entry` itself or in its towers."""
    copies = set(entry).union(*(tower[STATS] for tower in towers_of(entry).values()))
    stats = {key: value for key, value in mapping_at(entry, STATS).items() if key not in copies}
    return {**entry, STATS: stats}


def custom_metrics(result: Result) -> dict[str, Any]:
    """Return the numbers that the user has added to a result, under their own paths."""
    original = without_added_keys(result)
    flat = flatten({key: value for key, value in original.items() if key != "config"})
    return unflatten(
        {
            path: value
            for path, value in flat.items()
            if type(value) in (int, float)
            and ("custom_metrics/" in path or not _STOCK_KEY.fullmatch(path.partition("/")[0]))
        }
    )


def is_filler_nan(result: Result, path: KeyPath) -> bool:
    """Return whether the NaN at `path` is RLlib's way of saying that it has no value there."""
    if not is_normalized(result):
        return False
    joined = "/".join(map(str, path))
    if _UNMEASURED.match(joined):
        return True
    if path[0] in NEW_STACK_LEARNERS and len(path) > 2:
        entry = mapping_at(result, *path[:2])
        return path[1] in BOOKKEEPING or is_filler(entry, path[2])
    if _EPISODE_METRIC.match(joined):
        # The NaN is real if it made the return of real episodes NaN.
        metrics = mapping_at(result, "rl", "evaluation" if path[0] in EVALUATIONS else "sampling")
        return is_placeholder(metrics) or not is_nan(metrics.get("return_mean"))
    return False


def episode_paths(result: Result) -> dict[KeyPath, str]:
    """Map each path at which the trainer reports a sampled episode metric to our name for it."""
    found = {
        (*block, source): str(row.name)
        for block in (*zip(EPISODE_BLOCKS), ())
        for row in EPISODES
        for source in row.sources
        if source in mapping_at(result, *block)
    }
    if not found and "num_env_steps_sampled_lifetime" in result:
        # The new stack has no such keys until an episode has ended.
        return {("env_runners", row.sources[0]): str(row.name) for row in EPISODES}
    return found

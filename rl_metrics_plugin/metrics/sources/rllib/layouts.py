"""Lists where each RLlib release puts its metrics. To support a new layout, extend the tables."""

from collections.abc import Mapping
from typing import Any

from rl_metrics_plugin.common.nested import KeyPath, count, is_mapping, mapping_at, unflatten

from ...learner_info import DEFAULT_POLICY, STATS, tower_number
from .names import LEARNER_SOURCES

Result = Mapping[str, Any]

# In each table, the first entry that is found in a result wins.
STEPS = (
    # First, because the old stack fills the others with agent steps under `count_steps_by`.
    ("num_env_steps_sampled",),
    ("num_env_steps_sampled_lifetime",),
    ("env_runners", "num_env_steps_sampled_lifetime"),
    ("timesteps_total",),
    ("info", "num_env_steps_sampled"),
    ("info", "num_steps_sampled"),
)
STEPS_THIS_ITERATION = {
    "sampled": (("num_env_steps_sampled_this_iter",), ("env_runners", "num_env_steps_sampled")),
    # The new stack's count of trained steps is inflated, so it has no entry.
    "trained": (("num_env_steps_trained_this_iter",),),
}
EPISODE_BLOCKS = ("env_runners", "env_runner_results", "sampler_results")  # Or the top level.
EVALUATIONS = ("evaluation", "evaluation_results")
NEW_STACK_LEARNERS = ("learners", "learner_results")
BOOKKEEPING = frozenset(
    {"__all_modules__", "__all__", "batch_count", "learner_queue", "timing_breakdown"}
)
# Tune puts these in every result.
TUNES_TEXTS = frozenset(
    {"date", "hostname", "node_ip", "trial_id", "experiment_id", "experiment_tag"}
    | {"checkpoint_dir_name"}
)

_RL_KEYS = frozenset(
    {"episode_reward_mean", "episode_return_mean"}
    | {"num_env_steps_sampled", "num_env_steps_sampled_lifetime"}
)


def is_rl(result: Result) -> bool:
    """Return whether `result` comes from an RL trainer, judging by its keys."""
    return (
        not _RL_KEYS.isdisjoint(result)
        or is_normalized(result)
        or bool(_first_dict(result, EPISODE_BLOCKS))
        or not _RL_KEYS.isdisjoint(episode_block(evaluation_of(result)))
        or any(not LEARNER_SOURCES.isdisjoint(s) for s in new_stack_policies(result).values())
        or bool(mapping_at(result, "info", "learner"))
    )


def is_normalized(result: Result) -> bool:
    return bool(mapping_at(result, "rl", "sampling"))


def is_offline(result: Result) -> bool:
    """Return whether the config says that the run trains on stored data, and samples none."""
    config = mapping_at(result, "config")
    source = config.get("input", config.get("input_"))
    return isinstance(source, str | list) and source != "sampler"


def nested(result: Result) -> Result:
    """Return `result` as nested dicts.

    Tune's schedulers, and the rows of `progress.csv`, hold a result with its keys joined by `/`.
    """
    if _first_dict(result, (*EPISODE_BLOCKS, "info")):
        return result
    is_flat = any(type(key) is str and key.startswith(_FLAT_PREFIXES) for key in result)
    return unflatten(result) if is_flat else result


_FLAT_PREFIXES = tuple(f"{key}/" for key in (*EPISODE_BLOCKS, *NEW_STACK_LEARNERS, "info/learner"))


def first_count(result: Result, paths: tuple[KeyPath, ...]) -> int | None:
    """Return the first valid count at any of `paths`, or None."""
    for *parents, key in paths:
        holder = mapping_at(result, *parents) if parents else result
        if key in holder and (found := count(holder[key])) is not None:
            return found
    return None


def episode_block(result: Result) -> Mapping[str, Any]:
    """Return the dict that holds the episode metrics of a result, or of an evaluation."""
    return _first_dict(result, EPISODE_BLOCKS) or result


def evaluation_of(result: Result) -> Mapping[str, Any]:
    return _first_dict(result, EVALUATIONS)


def _first_dict(result: Result, keys: tuple[str, ...]) -> Mapping[Any, Any]:
    """Return the first non-empty dict under any of `keys`, or an empty dict."""
    for key in keys:
        if key in result and (found := mapping_at(result, key)):
            return found
    return {}


def policies_in(learners: Mapping[Any, Any]) -> dict[Any, Mapping[Any, Any]]:
    """Return the entries of a `learners` or `info/learner` dict that are policies."""
    if not learners:
        return {}
    entries = {key: value for key, value in learners.items() if key not in BOOKKEEPING}
    if lacks_policy_id(entries):
        return {DEFAULT_POLICY: entries.get(DEFAULT_POLICY, entries)}
    return {key: value for key, value in entries.items() if is_mapping(value)}


def lacks_policy_id(learners: Mapping[Any, Any]) -> bool:
    """Return whether one policy's stats stand where policy ids belong, as in early releases."""
    return any(
        key == STATS
        or tower_number(key) is not None
        or (key in LEARNER_SOURCES and not is_mapping(value))
        for key, value in learners.items()
    )


def new_stack_policies(result: Result) -> dict[Any, Mapping[Any, Any]]:
    return policies_in(_first_dict(result, NEW_STACK_LEARNERS))


def old_stack_policies(result: Result) -> dict[Any, Mapping[Any, Any]]:
    return policies_in(mapping_at(result, "info", "learner"))

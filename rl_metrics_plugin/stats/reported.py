"""A result as its trainer reported it: what Tune's stock logger would have been given."""

import re
from collections.abc import Mapping
from typing import Any

from . import episodes, layouts, learners, names
from .builder import DEFAULT_POLICY, STATS, towers_of
from .layouts import Result
from .values import Path, mapping_at

_UNMEASURED = re.compile(r"timer|throughput|_parameters$|(^|_)perf$|^connector_metrics$|_queue")
_EPISODE_KEYS = re.compile(r"episode|^policy_reward_|^agent_steps$")


def without_added_keys(result: Result) -> dict[str, Any]:
    """`result` less `rl`, and less the `learner_stats` that are copies of other keys."""
    if not layouts.is_normalized(result):
        return dict(result)
    reported = {key: value for key, value in result.items() if key != "rl"}
    if learner := mapping_at(result, "info", "learner"):
        copied = set(layouts.new_stack_policies(result))
        if layouts.lacks_policy_id(learner):
            copied.add(DEFAULT_POLICY)
        policies = layouts.old_stack_policies(result)
        own = {
            key: _without_copies(entry) if key in policies else entry
            for key, entry in learner.items()
            if key not in copied
        }
        reported["info"] = {**result["info"], "learner": own}
    return reported


def _without_copies(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    copies = set(entry).union(*(tower[STATS] for tower in towers_of(entry).values()))
    stats = {key: value for key, value in mapping_at(entry, STATS).items() if key not in copies}
    return {**entry, STATS: stats}


def is_filler_nan(result: Result, path: Path) -> bool:
    """Whether the NaN at `path` is RLlib's way of saying that it has no value there."""
    if not layouts.is_normalized(result):
        return False
    keys = [str(key) for key in path]
    if any(map(_UNMEASURED.search, keys)):
        return True
    if keys[0] in layouts.NEW_STACK_LEARNERS and len(path) > 2:
        entry = mapping_at(result, *path[:2])
        return path[1] in layouts.BOOKKEEPING or learners.is_filler(entry, path[2])
    if any(map(_EPISODE_KEYS.search, keys)):
        evaluated = keys[0] in layouts.EVALUATIONS
        figures = episodes.evaluation(result) if evaluated else episodes.sampling(result)
        return figures is None or episodes.is_placeholder(figures)
    return False


def episode_paths(result: Result) -> dict[Path, str]:
    """Where the trainer reports its sampled episodes, and our name for each figure."""
    found = {
        (*block, source): str(row.name)
        for block in (*zip(layouts.EPISODE_BLOCKS), ())
        for row in names.EPISODES
        for source in row.sources
        if source in mapping_at(result, *block)
    }
    if not found and "num_env_steps_sampled_lifetime" in result:
        # The new stack has no such keys until an episode has ended.
        return {("env_runners", row.sources[0]): str(row.name) for row in names.EPISODES}
    return found

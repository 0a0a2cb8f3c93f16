"""Checks what a learner lives on: that actions matter, rewards come, and episodes end truly."""

import copy
import functools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_metrics_plugin.common.display import counted
from rl_metrics_plugin.environments.deadlines import may_be_the_task
from rl_metrics_plugin.environments.episodes import Budget, Play, Referee, is_same
from rl_metrics_plugin.environments.repeats import SEED, Repeats
from rl_metrics_plugin.health.invariants import Violation

_FEWEST_EPISODES = 3
_FEWEST_STEPS = 100  # Before it is said that something never happens.
_STEPS_WITHOUT_REWARD = 1000
_ENDLESS_STEPS = 30_000
_MOST_PARTS = 32
_EPISODES_FOR_ONE_ACTION = 30


def check_actions(repeats: Repeats, referee: Referee, budget: Budget) -> Iterator[Violation]:
    """Play episodes again with other actions, and then with one part of the action changed."""
    location = referee.location("action", "step")
    if steps := _steps_without_effect(repeats, budget, other_seeds=_FEWEST_STEPS):
        seen = (
            f"Other actions have given the same observations and rewards, in all {steps:,} steps."
        )
        yield Violation("actions_ignored", seen, location)
        return
    referee.player.reset(SEED)
    space = referee.player.action_space(referee.player.acting[0])
    has_parts = isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary)
    if not has_parts or not 1 < np.prod(space.shape) <= _MOST_PARTS:
        return
    for index in np.ndindex(space.shape):
        change = functools.partial(_with_other_part, index, np.random.default_rng(0))
        if steps := _steps_without_effect(repeats, budget, change=change):
            seen = f"Changing action{list(index)} has had no effect, in all {steps:,} steps."
            yield Violation("actions_ignored", seen, location)
            return


def _steps_without_effect(
    repeats: Repeats, budget: Budget, other_seeds: int = 0, **options: Any
) -> int:
    """Return how many steps were the same with other actions, or 0 if any was not or few were.

    Where rewards are rare, a single action of each episode may be all that counts.
    """
    steps = 0
    is_enough = False
    for episodes, seed in enumerate(range(SEED, SEED + _FEWEST_STEPS), 1):
        usual = repeats.replayed(seed, action_seed=seed)
        other = repeats.replayed(seed, action_seed=seed + other_seeds, **options)
        if (usual.has_mask and "change" in options) or not all(
            map(_are_equal, usual.frames, other.frames)
        ):
            return 0
        steps += sum(not equal for equal in map(_are_equal, usual.actions, other.actions))
        paid = sum(bool(np.any(frame.get("reward", 0))) for frame in usual.frames)
        is_enough = episodes >= _EPISODES_FOR_ONE_ACTION or paid > max(usual.steps / 2, 1)
        if (steps >= 5 * _FEWEST_STEPS and is_enough) or not budget.is_left:
            break
    return steps if steps >= _FEWEST_STEPS / 2 and is_enough else 0


def _are_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(is_same(value, second.get(name)) for name, value in first.items())


def _with_other_part(index: Any, generator: np.random.Generator, action: Any, space: Any) -> Any:
    if np.ndim(action) != len(index) or not all(np.less(index, np.shape(action))):
        return action  # It is that of another agent, with another space.
    other = copy.deepcopy(space)
    other.seed(int(generator.integers(2**31)))
    action[index] = other.sample()[index]
    return action


def check_observations(plays: Sequence[Play], referee: Referee) -> Iterator[Violation]:
    steps = 0
    size = 0
    for play in (play for play in plays if play.frames):
        first, *later = (
            {name: value for name, value in frame.items() if name.startswith("observation")}
            for frame in play.frames
        )
        if not all(_are_equal(first, frame) for frame in later):
            return
        steps += max(len(later) - 1, 0)  # A task of one step may well return its start again.
        size = max(map(np.size, first.values()))
    if steps >= _FEWEST_STEPS / 2:
        seen = f"In {steps:,} steps, the observation has never differed from that of the reset."
        # A bandit has nothing to observe, and returns a single number.
        yield Violation(
            "observation_frozen", seen, referee.location("observation", "step"), is_certain=size > 1
        )


def check_rewards(plays: Sequence[Play], referee: Referee, budget: Budget) -> Iterator[Violation]:
    if any(play.has_reward for play in plays):
        return
    steps = sum(play.steps for play in plays)
    episodes = sum(play.ending is not None for play in plays)
    steps_before = budget.steps
    for rewards, has_ended in referee.rush(budget):
        if any(rewards):
            return
        episodes += has_ended
    steps += steps_before - budget.steps
    seen = f"Every reward was 0, in {steps:,} random steps and {counted(episodes, 'episode')}."
    is_certain = steps >= _STEPS_WITHOUT_REWARD and episodes >= _FEWEST_EPISODES
    location = referee.location("reward", "step")
    yield Violation("reward_never_comes", seen, location, is_certain=is_certain)


def check_endings(
    plays: Sequence[Play], referee: Referee, *, is_quick: bool
) -> Iterator[Violation]:
    location = referee.location("step")
    endings = [play.ending for play in plays if play.ending]
    if not endings:
        steps = max(play.steps for play in plays)
        if steps >= _ENDLESS_STEPS:
            yield Violation(
                "end_is_lost", f"No episode has ended in {steps:,} random steps.", location
            )
        return

    longest = max(ending.length for ending in endings)
    at_limit = [ending for ending in endings if ending.length == longest]
    just_before = sum(ending.length == longest - 1 for ending in endings)
    is_a_limit = longest > 1 and len(at_limit) >= _FEWEST_EPISODES + 3 * just_before
    if not is_a_limit or not all(ending.terminated for ending in at_limit):
        return
    share = f"{len(at_limit):,} of {len(endings):,} episodes"
    seen = f"{share} were terminated at step {longest:,}, and none went on for longer."
    if all(ending.truncated for ending in at_limit):
        yield Violation("time_limit_terminates", f"{seen} They were truncated too.", location)
    elif not any(ending.truncated for ending in at_limit):
        ended_there = [each for each in plays if each.ending in at_limit[:1]]
        if is_quick or may_be_the_task(plays, ended_there):  # A few episodes show too little.
            advice = f"{seen} That is right only if the task really ends there."
            yield Violation("time_limit_terminates", advice, location, is_certain=False)
        else:
            unmarked = "Neither the observation nor the reward marks that step as the last."
            yield Violation("time_limit_terminates", f"{seen} {unmarked}", location)


def check_copies(plays: Sequence[Play], referee: Referee) -> Iterator[Violation]:
    """Check that the copies in a vector environment start apart, if its episodes do."""
    starts = [
        [value for name, value in play.frames[0].items() if name.startswith("observation")]
        for play in plays
        if play.frames
    ]
    copies = referee.player.env.num_envs
    by_copy = [np.array_split(np.arange(len(start)), copies) for start in starts]
    are_alike = all(
        is_same(start[ours], start[theirs])
        for start, parts in zip(starts, by_copy, strict=True)
        for part in parts[1:]
        for ours, theirs in zip(parts[0], part, strict=True)
    )
    distinct = len({pickle.dumps(start) for start in starts})
    if copies > 1 and are_alike and distinct >= _FEWEST_EPISODES:
        seen = f"All {copies} copies have begun each of {len(starts)} episodes in the same state."
        yield Violation("seed_ignored", f"{seen} They have one seed.", referee.location("reset"))

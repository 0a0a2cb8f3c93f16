"""Runs all checks on an environment, within a budget of steps and seconds."""

import itertools
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils.env_checker import check_env as check_with_gymnasium

from rl_metrics_plugin.common.locations import line_of_error
from rl_metrics_plugin.environments import signals
from rl_metrics_plugin.environments.episodes import BrokenEnvError, Budget, Notes, Play, Referee
from rl_metrics_plugin.environments.layers import below_running_statistics, same_object_twice
from rl_metrics_plugin.environments.masks import check_masks
from rl_metrics_plugin.environments.players import Player, VectorPlayer, player_for
from rl_metrics_plugin.environments.repeats import SEED, Repeats, seed_global_generators
from rl_metrics_plugin.environments.wrappers import WrapperTrace
from rl_metrics_plugin.health.invariants import INVARIANTS, Violation

_PLAYS_IN_THE_TIME = 20  # One repeated episode may take this share of the seconds.
_FEWEST_EPISODES = 5
_KEPT_EPISODES = 30
_STEPS_FOR_A_REWARD = 100_000
_STEPS_FOR_MASKS = 3000
_UNPLAYABLE = {"all else": "the environment cannot be played on"}


class NoEnvironmentError(TypeError):
    """What was to be checked is of no kind that can be played."""


@dataclass(frozen=True)
class Effort:
    """How long an environment is played.

    Attributes:
        seconds: For random episodes. The comparisons take about as long again.
        steps: The random steps after which the check ends sooner, once it has seen enough.
        most_steps: The limit while few episodes have ended.
        repeated_steps: The length up to which episodes are compared.
        is_quick: Whether to leave out what takes many steps to show: actions and rewards.
    """

    seconds: float
    steps: int = 10_000
    most_steps: int = 60_000
    repeated_steps: int = 1000
    is_quick: bool = False


QUICK = Effort(seconds=1, steps=200, most_steps=600, repeated_steps=60, is_quick=True)


class Outcome(NamedTuple):
    violations: list[Violation]
    steps: int
    episodes: int
    not_checked: dict[str, str]  # The reason for each invariant.


def check(make: Callable[[], Any], effort: Effort) -> Outcome:
    """Build the environment twice, and play both. The global generators are put back afterwards."""
    notes = Notes()
    plays: list[Play] = []
    not_checked: dict[str, str] = {}
    with _generators_restored(), warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module="gymnasium")  # Its own checker would say the same.
        try:
            first = _built(make, notes, stack)
            second = _built(make, notes, stack)
            if seen := same_object_twice([first, second]):
                stack.pop_all()  # It may be in use, and so stays open.
                return Outcome([Violation("state_shared", seen)], 0, 0, _UNPLAYABLE)
            not_checked = _play(first, second, notes, plays, effort)
        except BrokenEnvError:
            not_checked = _UNPLAYABLE
    order = list(INVARIANTS)
    violations = sorted(notes, key=lambda each: order.index(each.check))
    episodes = sum(play.ending is not None for play in plays)
    return Outcome(violations, sum(play.steps for play in plays), episodes, not_checked)


def _built(make: Callable[[], Any], notes: Notes, stack: ExitStack) -> Any:
    seed_global_generators(0)
    try:
        env = make()
    except NoEnvironmentError:
        raise
    except Exception as error:
        seen = f"Building the environment has raised {type(error).__name__}: {error!s:.300}"
        notes.add(Violation("env_raises", seen, line_of_error(error)))
        raise BrokenEnvError from error
    if player_for(env) is None:
        raise NoEnvironmentError(
            f"{env!r:.80} is no environment of gymnasium, PettingZoo or RLlib."
        )
    stack.callback(_close, env)
    return env


def _close(env: Any) -> None:
    with suppress(Exception):
        env.close()


def _referee(env: Any, notes: Notes) -> Referee:
    return Referee(player_for(env) or Player(env), notes)


def _play(env: Any, twin: Any, notes: Notes, plays: list[Play], effort: Effort) -> dict[str, str]:
    """Run the checks, and return those that could not tell."""

    def one_play() -> Budget:
        return Budget(effort.repeated_steps, 2 * effort.seconds / _PLAYS_IN_THE_TIME)

    whole = _referee(env, notes)
    # Running statistics outlast a reset on purpose, so episodes are compared from below them.
    inner, inner_twin = (_referee(below_running_statistics(each), notes) for each in (env, twin))
    repeats = Repeats(inner, inner_twin, one_play)

    not_checked = {}
    trace = WrapperTrace(whole)
    with trace.tracing():
        plays += _random_episodes(whole, effort)
    if trace.skips_resets(len(plays)):
        repeats.is_repeatable = False
        not_checked["state_survives_reset"] = "a wrapper lets the game go on through a reset"
    else:
        repeats.check()
    found = [
        *signals.check_endings(plays, whole, is_quick=effort.is_quick),
        *signals.check_observations(plays, whole),
    ]
    if isinstance(whole.player, VectorPlayer):
        found += signals.check_copies(plays, whole)
    if not any(play.ending for play in plays):
        not_checked["time_limit_terminates"] = "no episode has ended"
    if not effort.is_quick:
        found += signals.check_rewards(plays, whole, Budget(_STEPS_FOR_A_REWARD, effort.seconds))
        if repeats.is_repeatable:
            found += signals.check_actions(repeats, inner, Budget(1, effort.seconds))
        else:
            not_checked["actions_ignored"] = "no episode can be played twice"
        if any(play.has_mask for play in plays):  # This comes last, since it breaks the rules.
            found += check_masks(whole, Budget(_STEPS_FOR_MASKS, effort.seconds))
    for violation in found:
        notes.add(violation)

    is_plain = type(inner_twin.player) is Player and not any(play.has_mask for play in plays)
    if is_plain and not effort.is_quick and not any(each.is_certain for each in notes):
        _ask_gymnasium(inner_twin.player.env, notes)
    return not_checked


def _random_episodes(referee: Referee, effort: Effort) -> Iterator[Play]:
    budget = Budget(effort.most_steps, effort.seconds)
    longest = 0
    for number in itertools.count():
        kept = 20 if number < _KEPT_EPISODES else 0
        play = referee.play(SEED if number == 0 else None, budget, kept, action_seed=number)
        if number >= _KEPT_EPISODES:
            play.frames.clear()
        if play.steps < longest:
            play.last_frames.clear()
        if play.ending:
            longest = max(longest, play.steps)
        yield play
        has_enough = effort.most_steps - budget.steps >= effort.steps and number >= _FEWEST_EPISODES
        if not budget.is_left or has_enough or not play.steps:
            return


def _ask_gymnasium(env: Any, notes: Notes) -> None:
    """That checker takes no heed of masks, and stops at its first complaint."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check_with_gymnasium(env, skip_render_check=True, skip_close_check=True)
    except Exception as error:
        notes.add(Violation("gymnasium_checker", f"Gymnasium's own checker says: {error!s:.300}"))


@contextmanager
def _generators_restored() -> Iterator[None]:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])

"""Plays random legal actions, checks each step, and keeps what happened for comparisons."""

import copy
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tree

from rl_metrics_plugin.common.action_masks import MASK, RandomActions, find_mask, num_choices
from rl_metrics_plugin.common.locations import line_of_error, line_of_method
from rl_metrics_plugin.common.nested import scalar, to_array
from rl_metrics_plugin.environments.layers import layers_of
from rl_metrics_plugin.environments.players import (
    ONLY_AGENT,
    Agent,
    Player,
    VectorPlayer,
    View,
    Views,
    WrongReturnError,
)
from rl_metrics_plugin.environments.values import Problem, problems_of_masks, problems_of_view
from rl_metrics_plugin.health.invariants import Violation

Frame = dict[str, Any]  # Copies of all values of one reset or step, by their names.
ChangeAction = Callable[[Any, Any], Any]  # Takes a drawn action and its space.

_MASK_IN_INFO = f"info[{MASK!r}]"
_ACTION_REPEATS = (1, 2, 1, 4, 16)


class BrokenEnvError(Exception):
    """The environment cannot be played any further. Its violation has been noted."""


class Notes:
    """Keeps the first violation of each invariant by each value."""

    def __init__(self) -> None:
        self._by_subject: dict[tuple[str, str], Violation] = {}

    def add(self, violation: Violation, subject: str = "") -> None:
        self._by_subject.setdefault((violation.check, subject), violation)

    def has(self, *checks: str) -> bool:
        return any(each.check in checks and each.is_certain for each in self)

    def __iter__(self) -> Iterator[Violation]:
        return iter(self._by_subject.values())


class Budget:
    """A number of steps and of seconds, which ends when either is used up."""

    def __init__(self, steps: int, seconds: float) -> None:
        self.steps = steps
        self._deadline = time.monotonic() + seconds

    @property
    def is_left(self) -> bool:
        return self.steps > 0 and time.monotonic() < self._deadline


class Ending(NamedTuple):
    length: int
    terminated: bool
    truncated: bool


@dataclass
class Play:
    """One episode as far as it was played. `frames[0]` is its reset."""

    frames: list[Frame] = field(default_factory=list)
    last_frames: list[Frame] = field(default_factory=list)  # Those around its last step.
    actions: list[Frame] = field(default_factory=list)
    steps: int = 0
    ending: Ending | None = None
    has_reward: bool = False
    has_mask: bool = False


class Referee:
    """Plays one instance of an environment."""

    def __init__(self, player: Player, notes: Notes) -> None:
        self.player = player
        self.notes = notes
        self.layers = layers_of(player.env)
        self._episode = 0
        self._play = Play()

    def location(self, *methods: str) -> str | None:
        return line_of_method(self.layers, *methods)

    def play(self, seed: int | None, budget: Budget, kept: int = 0, **options: Any) -> Play:
        """Play one episode, or until the budget ends. Keep the frames of `kept` steps."""
        *_, play = self.steps(seed, budget, kept, **options)
        return play

    def steps(
        self,
        seed: int | None,
        budget: Budget,
        kept: int = 0,
        *,
        action_seed: int = 0,
        change: ChangeAction = lambda action, space: action,
    ) -> Iterator[Play]:
        """Do what `play` does, and pause after the reset and after each step."""
        player = self.player
        play = self._play = Play()
        self._episode += 1
        random = RandomActions(player.action_space, action_seed)
        views = self._called(lambda: player.reset(seed), None)
        frame = self._checked(views)
        play.frames.append(frame)
        yield play

        while player.acting and budget.is_left:
            budget.steps -= 1
            actions = {
                agent: change(
                    random.draw(agent, self._mask(agent, views)), player.action_space(agent)
                )
                for agent in player.acting
            }
            drawn = _frame_of(actions, "the action")
            play.steps += 1
            earlier_views = views
            masks = _frame_of(_masks_in_info(views), _MASK_IN_INFO)
            views = self._called(functools.partial(player.step, actions), drawn)
            self._note_changes("action_modified", drawn, _named(actions, "the action"))
            self._note_changes("reused_buffer", frame, _named(_observations(earlier_views)))
            self._note_changes(
                "reused_buffer", masks, _named(_masks_in_info(earlier_views), _MASK_IN_INFO)
            )
            play.last_frames = [frame, self._checked(views)]
            frame = play.last_frames[1]
            play.has_reward |= any(scalar(view.reward) for view in views.values())
            if play.steps <= kept:
                play.frames.append(frame)
                play.actions.append(drawn)
            yield play

        if not player.acting and views:
            last = [views[0]] if isinstance(player, VectorPlayer) else list(views.values())
            terminated = all(np.any(view.terminated) for view in last)
            play.ending = Ending(play.steps, terminated, any(np.any(v.truncated) for v in last))

    def rush(self, budget: Budget) -> Iterator[tuple[list[Any], bool]]:
        """Play with no checks, and yield each step's rewards and whether it ends an episode.

        Most episodes repeat their actions for a while, since that gets further than dithering.
        """
        player = self.player
        random = RandomActions(player.action_space, seed=0)
        for repeats in itertools.cycle(_ACTION_REPEATS):
            views = self._called(functools.partial(player.reset, None), None)
            actions: dict[Agent, Any] = {}
            while player.acting and budget.is_left:
                masks = {agent: player.masks(views[agent])[:1] for agent in player.acting}
                if (
                    budget.steps % repeats == 0
                    or any(masks.values())
                    or masks.keys() != actions.keys()
                ):
                    actions = {agent: random.draw(agent, *mask) for agent, mask in masks.items()}
                budget.steps -= 1
                views = self._called(functools.partial(player.step, actions), _named(actions))
                yield [scalar(view.reward) for view in views.values()], not player.acting
            if not actions:
                return

    @property
    def _when(self) -> str:
        steps = self._play.steps
        return f"{f'At step {steps:,}' if steps else 'At the reset'} of episode {self._episode}"

    def _called(self, call: Callable[[], Views], actions: Frame | None) -> Views:
        try:
            return call()
        except WrongReturnError as error:
            self._note(ONLY_AGENT, [("wrong_return_values", str(error))])
        except Exception as error:
            what = "reset" if actions is None else f"step({_shown(actions)})"
            seen = f"{self._when}, {what} has raised {type(error).__name__}: {error!s:.300}"
            if self._play.has_mask and self._play.steps:
                seen += " The action mask had allowed that action."
            self.notes.add(Violation("env_raises", seen, line_of_error(error)))
        raise BrokenEnvError

    def _mask(self, agent: Agent, views: Views) -> Any:
        masks = self.player.masks(views[agent])
        space = self.player.action_space(agent)
        if not masks or not num_choices(space):
            return None
        self._play.has_mask = True
        if not (views[agent].terminated or views[agent].truncated):  # Else it is about to be reset.
            self._note(agent, problems_of_masks(masks, space))
        return masks[0]

    def _checked(self, views: Views) -> Frame:
        for agent, view in views.items():
            space = self.player.observation_space(agent)
            self._note(agent, problems_of_view(view, space, is_masked=self._play.has_mask))
        frame = _frame_of(_observations(views))
        for name in View._fields[2:]:
            frame |= _frame_of({agent: getattr(view, name) for agent, view in views.items()}, name)
        return frame

    def _note_changes(self, check: str, before: Frame, now: Frame) -> None:
        changed = [name for name in now if not is_same(before.get(name), now[name])]
        if changed:
            which = "the previous " if check == "reused_buffer" else ""
            self._note(ONLY_AGENT, [(check, f"{which}{changed[0]} was overwritten in place")])

    def _note(self, agent: Agent, problems: Iterable[Problem]) -> None:
        for check, seen in problems:
            whose = "" if agent is ONLY_AGENT else f", for {agent!r}"
            location = self.location("observation", "step" if self._play.steps else "reset")
            subject = re.sub(r"\[[\d, ]+\]| .*", "", seen)  # Its name, with no index.
            self.notes.add(Violation(check, f"{self._when}{whose}, {seen}", location), subject)


def _observations(views: Views) -> dict[Agent, Any]:
    return {agent: view.observation for agent, view in views.items()}


def _masks_in_info(views: Views) -> dict[Agent, Any]:
    masks = {agent: find_mask(None, view.info) for agent, view in views.items()}
    return {agent: mask for agent, mask in masks.items() if mask is not None}


def _named(by_agent: Mapping[Agent, Any], name: str = "observation") -> Frame:
    """Return each leaf under a name such as `observation['goal'] of 'red'`."""
    named = {}
    for agent, value in by_agent.items():
        whose = "" if agent is ONLY_AGENT else f" of {agent!r}"
        leaves = (
            tree.flatten_with_path(value) if isinstance(value, Mapping | tuple) else [((), value)]
        )
        for path, leaf in leaves:
            named[f"{name}{''.join(f'[{key!r}]' for key in path)}{whose}"] = leaf
    return named


def _frame_of(by_agent: Mapping[Agent, Any], name: str = "observation") -> Frame:
    return {key: copy.deepcopy(leaf) for key, leaf in _named(by_agent, name).items()}


def _shown(actions: Frame) -> str:
    return f"{', '.join(map(str, actions.values())):.80}"


def is_same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.tobytes() == second.tobytes() or np.array_equal(first, second)
    arrays = to_array(first), to_array(second)
    if arrays[0] is not None and arrays[1] is not None:
        return np.array_equal(arrays[0], arrays[1], equal_nan=True)
    return repr(first) == repr(second)


class Difference(NamedTuple):
    step: int
    name: str

    def __str__(self) -> str:
        return f"{self.name} differs {f'at step {self.step:,}' if self.step else 'after the reset'}"


def first_difference(first: Play, second: Play) -> Difference | None:
    """Return where two plays part. A difference that begins as rounding noise does not count."""
    for step, (ours, theirs) in enumerate(zip(first.frames, second.frames, strict=False)):
        changed = [
            name for name in {**ours, **theirs} if not is_same(ours.get(name), theirs.get(name))
        ]
        for name in changed:
            if not _is_rounding(ours.get(name), theirs.get(name)):
                return Difference(step, name)
        if changed:
            return None
    return None


def _is_rounding(first: Any, second: Any) -> bool:
    ours, theirs = np.asarray(first), np.asarray(second)
    are_floats = ours.dtype.kind == theirs.dtype.kind == "f" and ours.shape == theirs.shape
    return are_floats and np.allclose(ours, theirs, rtol=1e-5, atol=1e-6)

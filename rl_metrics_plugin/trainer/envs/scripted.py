"""Players that need no network: a uniformly random one, and a function of the user's."""

import inspect
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_metrics_plugin.common.action_masks import RandomActions, find_mask, flat_mask
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.envs.spaces import Space
from rl_metrics_plugin.trainer.envs.turns import Turn

_EXTRAS = ("info", "agent", "env")  # A function gets those that it names, as keywords.


class RandomOpponent:
    def __init__(self, seed: int) -> None:
        self._spaces: dict[Hashable, Space] = {}
        self._actions = RandomActions(self._spaces.__getitem__, seed)

    def act(self, turns: Sequence[Turn]) -> Sequence[Any]:
        for turn in turns:
            if turn.agent not in self._spaces:
                self._spaces[turn.agent] = turn.env.action_space(turn.agent)
        return [self._actions.draw(t.agent, find_mask(t.observation, t.info)) for t in turns]


class ScriptedPlayer:
    """Calls `function(observation)`, with the observation as the environment has given it."""

    def __init__(self, function: Callable[..., Any] | str) -> None:
        """A string is imported as `module:function`."""
        self.name = function if isinstance(function, str) else getattr(function, "__name__", "it")
        try:
            found = pkgutil.resolve_name(function) if isinstance(function, str) else function
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{self.name} is not found: {error}") from None
        if not callable(found) or isinstance(found, type):
            raise ValueError(f"{self.name} is no function from an observation to an action")
        self._function = found
        later = list(inspect.signature(found).parameters)[1:]
        self._extras = [name for name in _EXTRAS if name in later]

    def with_seed(self, seed: int) -> "ScriptedPlayer":
        """Serve as a `NewOpponent`. A function keeps its own random generator."""
        return self

    def act(self, turns: Sequence[Turn]) -> Sequence[Any]:
        return [self.choose(turn, turn.env.action_space(turn.agent)) for turn in turns]

    def choose(self, turn: Turn, space: Space) -> Any:
        extras = {name: getattr(turn, name) for name in self._extras}
        try:
            action = self._function(turn.observation, **extras)
        except Exception as error:  # It is the user's code, and the environment is not to blame.
            raise ValueError(f"{self.name} has raised {type(error).__name__}: {error}") from error
        try:
            action = _in_form_of(space, action)
        except (TypeError, ValueError, LookupError):
            raise ValueError(
                f"{self.name} has returned {action!r:.80}, which is not in {space}."
            ) from None
        mask = flat_mask(find_mask(turn.observation, turn.info), space)
        # Most games end with a loss for an illegal move, which would flatter the policy.
        if mask is not None and _is_forbidden(action, mask, space):
            raise ValueError(f"{self.name} has returned {action}, which the action mask forbids.")
        return action


def _is_forbidden(action: Any, mask: Array, space: Space) -> bool:
    if not isinstance(space, spaces.Discrete) or len(mask) != space.n:
        return False
    return bool(mask.any() and not mask[action - space.start])


def _in_form_of(space: Space, action: Any) -> Any:
    """Return an action as the policy would give it, or raise. Like the policy's, it is clipped."""
    if isinstance(space, spaces.Dict):
        return {key: _in_form_of(part, action[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_in_form_of(*pair) for pair in zip(space, action, strict=True))
    given = np.reshape(np.asarray(action, float), space.shape or ())
    if isinstance(space, spaces.Box) and not np.isnan(given).any():
        return given.clip(space.low, space.high).astype(space.dtype)
    if not np.array_equal(given, given.round()) or not space.contains(
        given.astype(space.dtype)[()]
    ):
        raise ValueError
    return given.astype(space.dtype)[()]

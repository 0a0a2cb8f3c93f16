"""Finds a wrapper that changes the meaning of what passes through it."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from rl_metrics_plugin.common.locations import line_of_method
from rl_metrics_plugin.common.nested import scalar
from rl_metrics_plugin.environments.episodes import Referee
from rl_metrics_plugin.health.invariants import Violation

_ENDS_IN_A_ROW = 3
_RECORDERS = ("Monitor", "RecordEpisodeStatistics")


class WrapperTrace:
    """Compares what each wrapper returns from a step with what it got from the layer inside it."""

    def __init__(self, referee: Referee) -> None:
        self._referee = referee
        self._layers = (
            []
            if isinstance(referee.player.env, gym.vector.VectorEnv)
            else [layer for layer in referee.layers if isinstance(layer, gym.Env)]
        )
        self._inner: dict[int, list[Any]] = {}  # By depth, what has been returned in this step.
        self._lost_ends: Counter[int] = Counter()  # By depth, how many in a row.
        self._inner_resets = 0
        self._signs: dict[int, list[float]] = {}  # By depth, the product of each pair of rewards.

    @contextmanager
    def tracing(self) -> Iterator[None]:
        wrapped = self._layers if self._layers[1:] else []
        traced = [(n, layer) for n, layer in enumerate(wrapped) if "step" not in vars(layer)]
        for depth, layer in traced:
            vars(layer)["step"] = functools.partial(self._step, depth, layer.step)
        innermost = [layer for layer in wrapped[-1:] if "reset" not in vars(layer)]
        for layer in innermost:
            vars(layer)["reset"] = functools.partial(self._reset, layer.reset)
        try:
            yield
        finally:
            for layer in innermost:
                del vars(layer)["reset"]
            for _, layer in traced:
                del vars(layer)["step"]
        self._check_signs()

    def _reset(self, reset: Any, *args: Any, **kwargs: Any) -> Any:
        self._inner_resets += 1
        return reset(*args, **kwargs)

    def skips_resets(self, resets: int) -> bool:
        """Whether a wrapper lets the game go on through a reset, as after an Atari game's life."""
        return len(self._layers) > 1 and self._inner_resets < resets

    def _step(self, depth: int, step: Any, action: Any) -> Any:
        inner = self._inner[depth + 1] = []
        returned = step(action)
        outcome = tuple(map(scalar, returned[1:4])) if len(returned) == 5 else (None,)
        if None not in outcome:
            if depth in self._inner:
                self._inner[depth].append(outcome)
            if inner:
                self._compare(depth, inner, outcome)
        return returned

    def _compare(self, depth: int, inner: list[Any], outcome: tuple[Any, ...]) -> None:
        reward, terminated, truncated = outcome
        was_terminated = any(each[1] for each in inner)
        was_truncated = any(each[2] for each in inner)
        if inner_reward := sum(each[0] for each in inner):
            self._signs.setdefault(depth, []).append(reward / inner_reward)
        if was_truncated and terminated and not was_terminated:
            self._note(depth, "time_limit_terminates", "has turned a truncation into a termination")
        elif was_terminated and truncated and not (terminated or was_truncated):
            self._note(depth, "end_is_lost", "has turned a termination into a truncation")
        # A wrapper that joins episodes on purpose resets in between, and so meets no second end.
        is_lost = (was_terminated or was_truncated) and not (terminated or truncated)
        self._lost_ends[depth] = self._lost_ends[depth] + 1 if is_lost else 0
        if self._lost_ends[depth] >= _ENDS_IN_A_ROW:
            self._note(depth, "end_is_lost", "steps on after the episode inside it has ended")

    def _check_signs(self) -> None:
        """Negating a cost is right, unless the returns are recorded from before that."""
        for depth, ratios in self._signs.items():
            recorders = [
                type(each).__name__ for each in self._layers if type(each).__name__ in _RECORDERS
            ]
            is_recorded_inside = any(
                type(each).__name__ in _RECORDERS for each in self._layers[depth:]
            )
            if is_recorded_inside and max(ratios) < 0 and np.allclose(ratios, ratios[0]):
                self._note(
                    depth,
                    "reward_negated",
                    f"negates each reward after {recorders[-1]} has recorded it",
                )

    def _note(self, depth: int, check: str, what: str) -> None:
        wrapper = self._layers[depth]
        seen = f"The wrapper {type(wrapper).__name__} {what}."
        self._referee.notes.add(Violation(check, seen, line_of_method([wrapper], "reward", "step")))

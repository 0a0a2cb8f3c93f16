"""Rolls out policies in a batched environment."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tree

from rl_metrics_plugin.core.adapter import RandomActions
from rl_metrics_plugin.metrics.episodes import Episode, EpisodeMetrics, summarize

from ..envs.base import BatchedEnv, PolicySlots
from ..models.model import Model
from .masking import masked

Steps = Iterator[list[tuple[int, Episode]]]  # For each step: the episodes that it has finished.


class PolicyRunner:
    """Chooses actions for all agents that one policy controls, and carries their LSTM state."""

    def __init__(self, model: Model, slots: PolicySlots, rng: np.random.Generator) -> None:
        self.model, self.slots, self._rng = model, slots, rng
        self.state = model.initial_state(len(slots.environments))

    def act(self, *, explore: bool = True) -> Any:
        """Sample actions, or else take the most likely, in the environment's form.

        The model's outputs and the raw actions stay in `outputs` and `actions`, to be recorded.
        """
        model, slots = self.model, self.slots
        outputs, self.state = model.step(slots.observations, slots.first, self.state)
        self.outputs = masked(outputs, slots.masks, model)
        distribution = model.distribution
        if explore:
            self.actions = distribution.sample(self.outputs, self._rng)
        else:
            self.actions = distribution.mode(self.outputs)
        return distribution.to_env(self.actions)


def start_episodes(
    models: Mapping[str, Model], envs: BatchedEnv, seed: int
) -> dict[str, PolicyRunner]:
    """Reset the environments, and return a new runner for each policy."""
    envs.reset(seed)
    rng = np.random.default_rng([seed, 1])  # Differs from the first environment's random stream.
    return {
        policy: PolicyRunner(models[policy], slots, rng) for policy, slots in envs.slots.items()
    }


def roll_out(
    models: Mapping[str, Model],
    envs: BatchedEnv,
    seed: int,
    override: Callable[[str], Any] | None = None,
    *,
    explore: bool = True,
) -> Steps:
    """Step the environments forever, and yield the episodes that each step finishes.

    If given, `override` takes a policy id and returns the actions to use instead of the model's.
    """
    runners = start_episodes(models, envs, seed).items()
    while True:
        envs.step({p: override(p) if override else r.act(explore=explore) for p, r in runners})
        yield envs.take_finished()


def random_actions(envs: BatchedEnv, seed: int) -> Callable[[str], Any]:
    """Return an `override` for `roll_out` that draws uniformly from the legal actions."""
    random = RandomActions(lambda policy: envs.slots[policy].action_space, seed)

    def draw(policy: str) -> Any:
        slots = envs.slots[policy]
        masks = [None] * len(slots.environments) if slots.masks is None else slots.masks
        drawn = [random.draw(policy, mask) for mask in masks]
        return tree.map_structure(lambda *parts: np.stack(parts), *drawn)

    return draw


@dataclass
class Played:
    """The episodes of an evaluation. One that was cut short has its return up to that point."""

    episodes: list[Episode] = field(default_factory=list)
    cut_short: int = 0
    has_timed_out: bool = False

    def metrics(self) -> EpisodeMetrics:
        cut = {"episodes_cut_short": self.cut_short} if self.cut_short else {}
        return {**summarize(self.episodes), **cut}


def play_episodes(
    start: Callable[[int], Steps],
    envs: BatchedEnv,
    episodes: int,
    seed: int,
    *,
    max_steps: float = math.inf,
    timeout_s: float = math.inf,
    on_episodes: Callable[[int], None] = lambda count: None,
) -> Played:
    """Play `episodes` episodes in rounds. `start` takes a seed, and resets and steps `envs`.

    In a round, only each environment's first episode counts, since the first episodes to end would
    be the shortest. An episode is cut short after `max_steps`, or when the time is up.
    """
    played = Played()
    deadline = time.monotonic() + timeout_s
    while (missing := episodes - len(played.episodes)) and not played.has_timed_out:
        running = set(range(min(missing, envs.count)))
        count = len(running)
        for step, finished in enumerate(start(seed + len(played.episodes)), 1):
            for index, episode in finished:
                if index in running:
                    running.remove(index)
                    played.episodes.append(episode)
            if not running or step >= max_steps:
                break
            if time.monotonic() > deadline:
                played.has_timed_out = True
                break
        played.episodes += map(envs.running_episode, sorted(running))
        played.cut_short += len(running)
        on_episodes(count)
        played.has_timed_out |= count < missing and time.monotonic() > deadline
    return played

"""Plays policies in a world."""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode

from ..envs.base import BatchedEnv, PolicySlots
from ..models.model import Model


class PolicyRunner:
    """One policy in its seats."""

    def __init__(self, model: Model, slots: PolicySlots, rng: np.random.Generator) -> None:
        self.model, self.slots, self._rng = model, slots, rng
        self.state = model.initial_state(len(slots.environments))

    def act(self) -> Array:
        """Returns the actions for the environment, and keeps what they were drawn from."""
        model, slots = self.model, self.slots
        self.outputs, self.state = model.step(slots.observations, slots.first, self.state)
        self.actions = model.distribution.sample(self.outputs, self._rng)
        return model.distribution.to_env(self.actions)


def start_episodes(
    models: Mapping[str, Model], world: BatchedEnv, seed: int
) -> dict[str, PolicyRunner]:
    world.reset(seed)
    rng = np.random.default_rng([seed, 1])  # Not the stream of the first environment.
    return {
        policy: PolicyRunner(models[policy], slots, rng) for policy, slots in world.slots.items()
    }


def roll_out(
    models: Mapping[str, Model],
    world: BatchedEnv,
    seed: int,
    override: Callable[[str], Array] | None = None,
) -> Iterator[list[tuple[int, Episode]]]:
    """Step for ever, and yield what each step finishes. `override` gives a policy's actions."""
    players = start_episodes(models, world, seed).items()
    while True:
        world.step(
            {policy: override(policy) if override else each.act() for policy, each in players}
        )
        yield world.take_finished()


def evaluate(
    models: Mapping[str, Model], world: BatchedEnv, episodes: int, seed: int, timeout_s: float
) -> list[Episode]:
    """Each environment has a quota, since the first episodes to end would be the shortest."""
    quotas = [len(range(index, episodes, world.count)) for index in range(world.count)]
    deadline = time.monotonic() + timeout_s
    played = []
    for finished in roll_out(models, world, seed):
        for index, episode in finished:
            if quotas[index]:
                quotas[index] -= 1
                played.append(episode)
        if len(played) == episodes or time.monotonic() > deadline:
            break
    return played

"""Plays policies in a world."""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode

from ..envs.base import Seats, World
from ..models.model import Model


class Player:
    """One policy in its seats."""

    def __init__(self, model: Model, seats: Seats, rng: np.random.Generator) -> None:
        self.model, self.seats, self._rng = model, seats, rng
        self.state = model.initial_state(len(seats.environments))

    def act(self) -> Array:
        """Returns the actions for the environment, and keeps what they were drawn from."""
        model, seats = self.model, self.seats
        self.outputs, self.state = model.step(seats.observations, seats.first, self.state)
        self.actions = model.distribution.sample(self.outputs, self._rng)
        return model.distribution.to_env(self.actions)


def seat(models: Mapping[str, Model], world: World, seed: int) -> dict[str, Player]:
    world.reset(seed)
    rng = np.random.default_rng([seed, 1])  # Not the stream of the first environment.
    return {policy: Player(models[policy], seats, rng) for policy, seats in world.seats.items()}


def play(
    models: Mapping[str, Model],
    world: World,
    seed: int,
    override: Callable[[str], Array] | None = None,
) -> Iterator[list[tuple[int, Episode]]]:
    """Step for ever, and yield what each step finishes. `override` gives a policy's actions."""
    players = seat(models, world, seed).items()
    while True:
        world.step(
            {policy: override(policy) if override else each.act() for policy, each in players}
        )
        yield world.take_finished()


def evaluate(
    models: Mapping[str, Model], world: World, episodes: int, seed: int, timeout_s: float
) -> list[Episode]:
    """Each environment has a quota, since the first episodes to end would be the shortest."""
    quotas = [len(range(index, episodes, world.count)) for index in range(world.count)]
    deadline = time.monotonic() + timeout_s
    played = []
    for finished in play(models, world, seed):
        for index, episode in finished:
            if quotas[index]:
                quotas[index] -= 1
                played.append(episode)
        if len(played) == episodes or time.monotonic() > deadline:
            break
    return played

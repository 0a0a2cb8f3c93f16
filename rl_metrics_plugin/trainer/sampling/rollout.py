"""Rolls out policies in a batched environment."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rl_metrics_plugin.metrics.episodes import Episode

from ..envs.base import BatchedEnv, PolicySlots
from ..models.model import Model
from .masking import masked


class PolicyRunner:
    """Chooses actions for all agents that one policy controls, and carries their LSTM state."""

    def __init__(self, model: Model, slots: PolicySlots, rng: np.random.Generator) -> None:
        self.model, self.slots, self._rng = model, slots, rng
        self.state = model.initial_state(len(slots.environments))

    def act(self) -> Any:
        """Sample actions and return them in the environment's form.

        The model's outputs and the raw actions stay in `outputs` and `actions`, to be recorded.
        """
        model, slots = self.model, self.slots
        outputs, self.state = model.step(slots.observations, slots.first, self.state)
        self.outputs = masked(outputs, slots.masks, model)
        self.actions = model.distribution.sample(self.outputs, self._rng)
        return model.distribution.to_env(self.actions)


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
) -> Iterator[list[tuple[int, Episode]]]:
    """Step the environments forever, and yield the episodes that each step finishes.

    If given, `override` takes a policy id and returns the actions to use instead of the model's.
    """
    runners = start_episodes(models, envs, seed).items()
    while True:
        envs.step(
            {policy: override(policy) if override else runner.act() for policy, runner in runners}
        )
        yield envs.take_finished()


def evaluate(
    models: Mapping[str, Model], envs: BatchedEnv, episodes: int, seed: int, timeout_s: float
) -> list[Episode]:
    """Roll out until `episodes` episodes have ended or time is up, and return those that ended.

    Each environment has a quota of episodes, since the first episodes to end would be the shortest.
    """
    quotas = [len(range(index, episodes, envs.count)) for index in range(envs.count)]
    deadline = time.monotonic() + timeout_s
    counted = []
    for finished in roll_out(models, envs, seed):
        for index, episode in finished:
            if quotas[index]:
                quotas[index] -= 1
                counted.append(episode)
        if len(counted) == episodes or time.monotonic() > deadline:
            break
    return counted

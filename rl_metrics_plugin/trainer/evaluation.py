"""Evaluates a stored policy in an environment, beside a random policy. It needs no Ray."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from rl_metrics_plugin.metrics.episodes import Episode

from .envs.base import BatchedEnv, open_envs
from .envs.source import EnvSource
from .envs.spaces import Observations, Space, describe
from .models.description import describe_space
from .models.model import Model
from .sampling.rollout import counted_episodes, random_actions, roll_out

_MOST_ENVS = 16


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Rolls out `models`, by policy id, in the environment of `source`."""

    models: Mapping[str, Model]
    source: EnvSource
    seed: int
    max_steps: int  # An episode that takes more does not count.

    def check_spaces(self) -> None:
        """Raise unless each policy fits the agents that it is to play."""
        with closing(open_envs(self.source, 1)) as envs:
            for policy, slots in envs.slots.items():
                if policy not in self.models:
                    raise ValueError(
                        f"The environment needs the policy {policy!r}, and the checkpoint has"
                        f" {', '.join(self.models)}."
                    )
                spec = self.models[policy].spec
                for kind, ours, theirs, form in (
                    ("observation", spec.observation_space, slots.observation_space, _layout),
                    ("action", spec.action_space, slots.action_space, describe),
                ):
                    if form(ours) != form(theirs):
                        raise ValueError(
                            f"The environment does not fit the policy {policy}: its {kind} space is"
                            f" {describe_space(theirs, ours)}, and the policy was trained on"
                            f" {describe_space(ours, theirs)}."
                        )

    def play(
        self, episodes: int, on_episode: Callable[[], None], *, explore: bool, is_random: bool
    ) -> list[Episode]:
        """Return the episodes that have ended. One seed gives both policies the same starts."""
        envs: BatchedEnv = open_envs(self.source, min(episodes, _MOST_ENVS))
        with closing(envs):
            override = random_actions(envs, self.seed) if is_random else None
            steps = roll_out(self.models, envs, self.seed, override, explore=explore)
            counted = []
            for episode in counted_episodes(steps, envs.count, episodes, self.max_steps):
                counted.append(episode)
                on_episode()
        return counted


def _layout(space: Space) -> list[Any]:
    """Describe what a network needs of a space. The bounds of a Box may differ."""
    observations = Observations(space)
    return [
        (path, leaf.shape, dtype, None if "Box" in describe(leaf) else describe(leaf))
        for path, leaf, dtype in zip(
            observations.paths, observations.leaves, observations.dtypes, strict=True
        )
    ]

"""Evaluates a stored policy in an environment, beside a random policy. It needs no Ray."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from .envs.base import open_envs
from .envs.source import EnvSource
from .envs.spaces import Observations, Space, describe
from .models.description import describe_space
from .models.model import Model
from .sampling.rollout import Played, play_episodes, random_actions, roll_out

_MOST_ENVS = 16
_SEED_SPACING = 1_000_003  # So that two evaluations with other seeds share no start.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Rolls out `models`, by policy id, in the environment of `source`."""

    models: Mapping[str, Model]
    source: EnvSource
    seed: int
    max_steps: int  # An episode that takes more is cut short.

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
        self, episodes: int, on_episodes: Callable[[int], None], *, explore: bool, is_random: bool
    ) -> Played:
        """Play the policy, or a random one. One seed gives both the same starts."""
        with closing(open_envs(self.source, min(episodes, _MOST_ENVS))) as envs:
            seed = self.seed * _SEED_SPACING % 2**30  # Each episode takes the next seed.
            override = random_actions(envs, seed) if is_random else None
            start = functools.partial(
                roll_out, self.models, envs, override=override, explore=explore
            )
            return play_episodes(
                start, envs, episodes, seed, max_steps=self.max_steps, on_episodes=on_episodes
            )


def _layout(space: Space) -> list[Any]:
    """Describe what a network needs of a space. The bounds of a Box may differ."""
    observations = Observations(space)
    return [
        (path, leaf.shape, dtype, None if "Box" in describe(leaf) else describe(leaf))
        for path, leaf, dtype in zip(
            observations.paths, observations.leaves, observations.dtypes, strict=True
        )
    ]

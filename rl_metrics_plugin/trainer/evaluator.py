"""Plays copies of the weights that are being trained, in environments of their own."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.loggers.tensorboard.values import as_video
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.metrics.record import Video
from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.envs.batched import open_envs
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.league import RIVALS, League
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.sampling.frozen import FrozenOpponent, models_with
from rl_metrics_plugin.trainer.sampling.rollout import (
    Camera,
    Played,
    play_episodes,
    roll_out,
    thinned,
)

_VIDEO_FRAMES = 200
_VIDEO_SIDE = 320


class Match(NamedTuple):
    against_random: Played
    rating: float
    episodes: Sequence[Episode]  # Against all opponents.


class Evaluator:
    """Plays one set of weights, as `evaluation_config` says."""

    def __init__(
        self,
        config: Config,
        env: EnvSource,
        specs: Mapping[str, ModelSpec],
        weights: Mapping[str, Array],
        seed: int,
    ) -> None:
        self._env = env
        self._specs = specs
        self._weights = weights
        self._seed = seed
        self._explore = config.evaluation_config.explore
        self._most_envs = config.num_envs_per_worker
        self._timeout_s = config.evaluation_sample_timeout_s

    @functools.cached_property
    def _models(self) -> dict[str, Model]:
        """Build the models on first use, in the process that evaluates, which may be an actor."""
        return models_with(self._specs, self._weights)

    def play(self, episodes: int, max_steps: float = math.inf) -> Played:
        return self._play_in(self._env, self._seed, episodes, max_steps)

    def _play_in(self, env: EnvSource, seed: int, episodes: int, max_steps: float) -> Played:
        with closing(open_envs(env, min(episodes, self._most_envs))) as envs:
            return play_episodes(
                functools.partial(roll_out, self._models, envs, explore=self._explore),
                envs,
                episodes,
                seed,
                max_steps=max_steps,
                timeout_s=self._timeout_s,
            )

    def match(self, league: League, games: int) -> Match:
        """Play `games` games against the environment's random opponent, and some against rivals."""
        against_random = self.play(games)
        rated = [(0.0, against_random.episodes)]
        env = self._env
        policy_of = {str(a): p if isinstance(p, str) else p[0] for a, p in env.agents.items()}
        for number, rival in enumerate(league.snapshots[-RIVALS:], 1):
            models = models_with(self._specs, rival.weights)
            env = dataclasses.replace(
                self._env, opponent=functools.partial(FrozenOpponent, models, policy_of)
            )
            played = self._play_in(env, self._seed + number * games, max(games // 4, 2), math.inf)
            rated.append((rival.rating, played.episodes))
        episodes = [episode for _, own in rated for episode in own]
        return Match(against_random, league.rating_from(rated), episodes)

    def film(self, step: int, max_steps: int) -> Video:
        camera = Camera(self._env)
        pictures = camera.film(self._models, self._seed, max_steps, explore=self._explore)
        frames, stride = thinned(pictures, _VIDEO_FRAMES, _VIDEO_SIDE)
        return as_video(step, frames, camera.frames_per_second / stride)

"""Runs the training loop: take a batch, update the policy, publish the weights to the samplers.

A tower is one replica of the learner, on one device.
"""

import contextlib
import dataclasses
import functools
import math
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_metrics_plugin.loggers.tensorboard.values import as_video
from rl_metrics_plugin.metrics.record import Video
from rl_metrics_plugin.metrics.reduce import STATS
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.best_checkpoint import Score, scoring_effort
from rl_metrics_plugin.trainer.config import Config
from rl_metrics_plugin.trainer.defaults import for_spaces
from rl_metrics_plugin.trainer.distributed.resources import claim
from rl_metrics_plugin.trainer.distributed.sampler_pool import start_samplers
from rl_metrics_plugin.trainer.distributed.tower_pool import start_towers
from rl_metrics_plugin.trainer.envs.batched import open_envs
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.feed import Aggregators, BatchFeed, Parts
from rl_metrics_plugin.trainer.learning.collectives import over_towers
from rl_metrics_plugin.trainer.learning.tower import Tower, TowerSpec
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.models.policy_mapping import find_policies
from rl_metrics_plugin.trainer.progress import Iteration, Progress
from rl_metrics_plugin.trainer.sampling.rollout import (
    Camera,
    Played,
    play_episodes,
    roll_out,
    thinned,
)
from rl_metrics_plugin.trainer.sampling.sampler import SamplerSpec
from rl_metrics_plugin.updates.forward_state import generators_restored

_WEIGHTS, _SAMPLING, _REPLAY, _EVALUATION = range(4)  # Independent random streams of one seed.
_LONGEST_DEFAULT_ITERATION_S = 180  # So that a slow simulator still gets results and checkpoints.
_VIDEO_STEPS = 5000
_VIDEO_FRAMES = 200
_VIDEO_SIDE = 320


class Stage(NamedTuple):
    """The current stage of a curriculum, and the step at which it was first seen."""

    name: str | None = None
    step: int = 0


class TrainingLoop:
    """Owns the samplers, aggregators and towers of one run, and drives training.

    There is no learner thread: samplers work ahead in their actors while this loop updates.
    """

    def __init__(
        self, config: Config, env: EnvSource, models: dict[str, ModelSpec] | None = None
    ) -> None:
        """`models` take the place of those that `config` describes, to go on from a checkpoint."""
        claim(config)
        self._seed = secrets.randbits(32) if config.seed is None else config.seed
        self.env, self.models, self._trained = find_policies(config, env)
        self.models = models or self.models
        changed = {**self.env.config, **(config.evaluation_config.env_config or {})}
        self.evaluation_env = dataclasses.replace(self.env, config=changed)
        self.config = config = for_spaces(config, self.models.values())
        self.progress = Progress()
        self.judged_metric: str | None = None  # Within a set of episodes, such as "success_rate".
        self.stage = Stage()
        sampler_spec = SamplerSpec(
            env=self.env,
            models=self.models,
            trained=self._trained,
            num_envs=config.num_envs_per_worker,
            fragment_length=config.rollout_fragment_length,
            clip_rewards=env.is_atari if config.clip_rewards is None else config.clip_rewards,
            return_discount=config.gamma if config.scale_rewards else None,
            device="cuda" if config.num_gpus_per_worker else "cpu",
            precision=config.precision,
            packs_frames=bool(config.num_workers or config.num_gpus),
        )
        tower_spec = TowerSpec.of(self.models, config, self._seed_for(_WEIGHTS))
        with contextlib.ExitStack() as started, _threads(config.num_cpus_for_main_process):
            # Start the actors first, so that they import PyTorch while a local tower is built.
            self._samplers = started.enter_context(
                contextlib.closing(start_samplers(sampler_spec, config))
            )
            self.towers = started.enter_context(
                contextlib.closing(start_towers(tower_spec, config))
            )
            aggregators = Aggregators(config)
            started.callback(aggregators.close)
            self._parts = Parts(self._samplers, aggregators, self.towers)
            self._restart()
            self._started = started.pop_all()

    def _restart(self) -> None:
        """Drop all batches and samples in flight, and start sampling, as on a start or restore."""
        self.towers.each(Tower.drop_batches)
        self.score: Score | None = None  # Of the current weights, once they have played for it.
        seed = self._seed_for(_REPLAY)
        self._feed = BatchFeed(self.config, self._trained, self._parts, self.progress, seed)
        self._unpublished_updates = 0
        self._samplers.restart(self.towers.promise(Tower.weights), self._seed_for(_SAMPLING))

    def iterate(self) -> dict[str, Any]:
        """Train until the iteration has its minimum steps and time, and return its result."""
        config = self.config
        iteration = Iteration()
        self.score = None
        with _threads(config.num_cpus_for_main_process):
            while not (iteration.updates and self._is_long_enough(iteration)):
                self._train_epoch(iteration)
        self.progress.sampler_restarts += self._samplers.take_replacements()
        return self.progress.result(iteration, list(self.models))

    def actors(self) -> dict[str, Any]:
        parts = self._parts
        return {**parts.samplers.actors(), **parts.aggregators.actors(), **parts.towers.actors()}

    def enter_stage(self, name: str | None) -> None:
        if name is not None and name != self.stage.name:
            self.stage = Stage(name, self.progress.steps)

    def _is_long_enough(self, iteration: Iteration) -> bool:
        config = self.config
        if iteration.seconds < (config.min_time_s_per_iteration or 0):
            return False
        has_default_length = config.min_sample_timesteps_per_iteration is None
        if has_default_length and iteration.seconds >= _LONGEST_DEFAULT_ITERATION_S:
            return True
        return iteration.sampled_steps >= config.steps_per_iteration

    def _train_epoch(self, iteration: Iteration) -> None:
        """Make one pass over a batch on all towers, and publish the weights if they are due."""
        config = self.config
        batch = self._feed.next(iteration)
        by_tower = self.towers.each(Tower.train_epoch, batch.number, self.progress.steps)
        updates = list(zip(*by_tower, strict=True))
        iteration.updates += [(batch.policy, tower_stats) for tower_stats in updates]
        self._unpublished_updates += len(updates)
        if self._unpublished_updates >= config.broadcast_interval:
            self._samplers.publish(self.towers.promise(Tower.weights))
            self._unpublished_updates = 0
        if config.after_train_step is not None:
            for tower_stats in updates:
                config.after_train_step({batch.policy: {STATS: over_towers(tower_stats)}})

    def _seed_for(self, stream: int) -> int:
        """Return the seed for one random stream.

        The seed depends on the step count, so that a restored run does not repeat its first
        episodes.
        """
        return int(np.random.default_rng([self._seed, stream, self.progress.steps]).integers(2**30))

    def copy_of_models(self) -> dict[str, Model]:
        """Return a CPU copy of each policy's current model, for rollouts."""
        models = {policy: Model(spec).eval() for policy, spec in self.models.items()}
        for policy, (_, flat) in self.towers.first(Tower.weights).items():
            models[policy].load_flat_weights(flat)
        return models

    def evaluate(self) -> Played:
        """Evaluate the policies. Unless that runs out of time, it is their score too."""
        played = self._play(self.config.evaluation_duration, math.inf)
        self.progress.add_evaluation(played.metrics())
        return played

    def measure_score(self) -> Played:
        """Score the current weights, without a trace in the metrics or the random generators."""
        lengths = [episode.length or 1 for episode in self.progress.recent]
        with generators_restored():
            return self._play(*scoring_effort(lengths))

    def _play(self, episodes: int, max_steps: float) -> Played:
        """Play a copy of the current weights in environments of its own."""
        config = self.config
        explore = self.config.evaluation_config.explore
        envs = open_envs(self.evaluation_env, min(episodes, config.num_envs_per_worker))
        with contextlib.closing(envs), _threads(config.num_cpus_for_main_process):
            played = play_episodes(
                functools.partial(roll_out, self.copy_of_models(), envs, explore=explore),
                envs,
                episodes,
                self._seed_for(_EVALUATION),
                max_steps=max_steps,
                timeout_s=config.evaluation_sample_timeout_s,
            )
        self.score = Score.of(
            played, explore=explore, metric=self.judged_metric, stage_step=self.stage.step
        )
        return played

    def film(self, max_steps: int = _VIDEO_STEPS) -> Video:
        """Film one episode as in an evaluation, without a trace in the random generators."""
        seed = self._seed_for(_EVALUATION)
        explore = self.config.evaluation_config.explore
        with generators_restored(), _threads(self.config.num_cpus_for_main_process):
            camera = Camera(self.evaluation_env)
            pictures = camera.film(self.copy_of_models(), seed, max_steps, explore=explore)
            frames, stride = thinned(pictures, _VIDEO_FRAMES, _VIDEO_SIDE)
        return as_video(self.progress.steps, frames, camera.frames_per_second / stride)

    def state(self) -> dict[str, Any]:
        """Return the state to checkpoint.

        All towers hold the same state, so a checkpoint does not depend on the number of towers.
        """
        policies = {
            policy: {"spec": checkpoint.describe_model(self.models[policy]), **learner_state}
            for policy, learner_state in self.towers.first(Tower.state).items()
        }
        return {
            "policies": policies,
            "progress": self.progress.state(),
            "agents": {str(agent): policy for agent, policy in self.env.agents.items()},
            "stage": list(self.stage),
            "score": self.score and dataclasses.asdict(self.score),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint's state, which fits this run's policies."""
        self.towers.each(Tower.load_state, state["policies"])
        self.progress = Progress.from_state(state["progress"])
        self.stage = Stage(*state.get("stage", ()))
        self._restart()

    def roll_back(self, learners: dict[str, Any], lr_factor: float) -> None:
        """Put back an earlier `Tower.state`. The counts go on, and so the seeds are new ones."""
        self.towers.each(Tower.roll_back, learners, lr_factor)
        self.progress.recent.clear()  # Those episodes say nothing of these weights.
        self._restart()

    def close(self) -> None:
        self._started.close()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    """Set PyTorch's thread count inside the block.

    With more threads than CPUs, the learner would only compete for the samplers' CPUs.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)

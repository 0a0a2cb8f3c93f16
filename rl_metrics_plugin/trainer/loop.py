"""Runs the training loop: take a batch, update the policy, publish the weights to the samplers.

A tower is one replica of the learner, on one device.
"""

import contextlib
import dataclasses
import math
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import OUTCOMES, EpisodeMetrics, no_episodes
from rl_metrics_plugin.metrics.record import Video
from rl_metrics_plugin.metrics.reduce import STATS
from rl_metrics_plugin.trainer import checkpoint
from rl_metrics_plugin.trainer.best_checkpoint import Score, scoring_effort
from rl_metrics_plugin.trainer.config import Config, ConfigError
from rl_metrics_plugin.trainer.curriculum import Curriculum, env_config_at
from rl_metrics_plugin.trainer.defaults import for_spaces
from rl_metrics_plugin.trainer.distributed.evaluation_actor import ParallelEvaluation
from rl_metrics_plugin.trainer.distributed.resources import claim
from rl_metrics_plugin.trainer.distributed.sampler_pool import start_samplers
from rl_metrics_plugin.trainer.distributed.tower_pool import start_towers
from rl_metrics_plugin.trainer.envs.scripted import RandomOpponent
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.evaluator import Evaluator, Match
from rl_metrics_plugin.trainer.feed import Aggregators, BatchFeed, Parts
from rl_metrics_plugin.trainer.game_traits import GameTraits, traits_of
from rl_metrics_plugin.trainer.league import (
    League,
    Snapshot,
    against_random,
    games_against_random,
)
from rl_metrics_plugin.trainer.learning.collectives import over_towers
from rl_metrics_plugin.trainer.learning.tower import Tower, TowerSpec
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.models.policy_mapping import find_policies
from rl_metrics_plugin.trainer.other_runs import initial_weights, opponent_for
from rl_metrics_plugin.trainer.policy import check_environment
from rl_metrics_plugin.trainer.progress import Iteration, Progress, with_all_policies
from rl_metrics_plugin.trainer.sampling.frozen import models_with
from rl_metrics_plugin.trainer.sampling.rollout import (
    Played,
)
from rl_metrics_plugin.trainer.sampling.sampler import SamplerSpec
from rl_metrics_plugin.updates.forward_state import generators_restored

_WEIGHTS, _SAMPLING, _REPLAY, _EVALUATION = range(4)  # Independent random streams of one seed.
_LONGEST_DEFAULT_ITERATION_S = 180  # So that a slow simulator still gets results and checkpoints.
_VIDEO_STEPS = 5000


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
        self.env, self.models, self._trained = find_policies(config, _with_opponent(config, env))
        first_weights = {}
        for policy, spec in self.models.items():
            own = config.of_policy(policy)
            if own.initial_weights is not None and not (models or config.from_checkpoint):
                self.models[policy], first_weights[policy] = initial_weights(policy, spec, own)
        self.models = models or self.models
        self.curriculum = Curriculum(config.curriculum) if config.curriculum else None
        self._check_stages(config)
        final_env = self._env_at(config, len(config.curriculum) - 1) if config.curriculum else None
        self.game = _competitive_game(config, final_env or self.env)
        self.league = League() if self.game else None
        self.config = config = for_spaces(config, self.models.values(), self.game)
        self.progress = Progress()
        self.judged_metric: str | None = None  # Within a set of episodes, such as "success_rate".
        self.stage = Stage()
        scaled = {policy: config.of_policy(policy) for policy in self._trained}
        self._sampler_spec = sampler_spec = SamplerSpec(
            env=self.env,
            models=self.models,
            trained=self._trained,
            num_envs=config.num_envs_per_worker,
            fragment_length=config.rollout_fragment_length,
            clip_rewards=env.clips_rewards_by_default
            if config.clip_rewards is None
            else config.clip_rewards,
            return_discounts={p: own.gamma for p, own in scaled.items() if own.scale_rewards},
            device="cuda" if config.num_gpus_per_worker else "cpu",
            precision=config.precision,
            packs_frames=bool(config.num_workers or config.num_gpus),
            random_opening_moves=config.random_opening_moves,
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
            self._parallel: ParallelEvaluation | None = None
            if config.evaluates_in_parallel and not self.league:
                self._parallel = started.enter_context(
                    contextlib.closing(ParallelEvaluation(config))
                )
            self._running_evaluation: Callable[[], Played] | None = None
            self._parts = Parts(self._samplers, aggregators, self.towers)
            if first_weights:
                self.towers.each(Tower.start_from, first_weights)
            self._restart()
            self._started = started.pop_all()

    def _check_stages(self, config: Config) -> None:
        """Build each later stage once, so that a wrong one fails now and not after hours."""
        for index in range(1, len(config.curriculum or ())):
            try:
                check_environment(self.models, self._env_at(config, index))
            except Exception as error:  # The environment is the user's code.
                message = f"Stage {index + 1} of the curriculum cannot be trained. {error}"
                raise ConfigError(message, ("curriculum", str(index))) from error

    def _env_at(self, config: Config, stage: int) -> EnvSource:
        changed = env_config_at(stage, config.curriculum or (), config.env_config or {})
        return dataclasses.replace(self.env, config=changed)

    @property
    def baseline_env(self) -> EnvSource:
        """Where step zero is played. In a competitive game, that is against a random player."""
        return against_random(self.env, self._trained) if self.league else self.env

    @property
    def evaluation_env(self) -> EnvSource:
        changed = {**self.env.config, **(self.config.evaluation_config.env_config or {})}
        return dataclasses.replace(self.baseline_env, config=changed)

    def _restart(self) -> None:
        """Drop all batches and samples in flight, and start sampling, as on a start or restore."""
        self.towers.each(Tower.drop_batches)
        self.score: Score | None = None  # Of the current weights, once they have played for it.
        seed = self._seed_for(_REPLAY)
        self._feed = BatchFeed(self.config, self._trained, self._parts, self.progress, seed)
        self._unpublished_updates = 0
        self._update_samplers()
        self._samplers.restart(self.towers.promise(Tower.weights), self._seed_for(_SAMPLING))

    def _update_samplers(self) -> None:
        """Tell the samplers of the current stage, and in self-play of the snapshots."""
        stage = self.curriculum.index if self.curriculum else 0
        if stage != self._sampler_spec.stage:
            self.env = self._env_at(self.config, stage)
        snapshots = self.league.snapshots if self.league and self.config.self_play else []
        if snapshots or self._sampler_spec.snapshots or stage != self._sampler_spec.stage:
            self._sampler_spec = dataclasses.replace(
                self._sampler_spec,
                env=self.env,
                stage=stage,
                snapshots={each.step: each.weights for each in snapshots},
            )
            self._samplers.update(self._sampler_spec)

    def begin_next_stage(self) -> None:
        """Go on in the curriculum if its stage is passed. No episode of that one counts there."""
        if self.curriculum and self.curriculum.advance():
            progress = self.progress
            progress.recent.clear()
            progress.evaluation = {**no_episodes(), "episodes": progress.evaluation["episodes"]}
            if self.league:  # Ratings from an easier game are no measure.
                self.league = League()
            self._restart()

    def iterate(self) -> dict[str, Any]:
        """Train until the iteration has its minimum steps and time, and return its result."""
        config = self.config
        iteration = Iteration()
        self.score = None
        with _threads(config.num_cpus_for_main_process):
            while not (iteration.updates and self._is_long_enough(iteration)):
                self._train_epoch(iteration)
        if config.num_gpus:
            iteration.learner_wait_s += max(self.towers.each(Tower.take_loader_wait))
        self.progress.sampler_restarts += self._samplers.take_replacements()
        return self.progress.result(iteration, list(self.models))

    def actors(self) -> dict[str, Any]:
        parts = self._parts
        actors = {**parts.samplers.actors(), **parts.aggregators.actors(), **parts.towers.actors()}
        return {**actors, "the evaluator": self._parallel.actor} if self._parallel else actors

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
        is_due = self._unpublished_updates >= config.broadcast_interval
        if is_due and self._feed.needs_weights_after(batch):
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

    def _flat_weights(self) -> dict[str, Array]:
        return {policy: flat for policy, (_, flat) in self.towers.first(Tower.weights).items()}

    def copy_of_models(self) -> dict[str, Model]:
        """Return a CPU copy of each policy's current model, for rollouts."""
        return models_with(self.models, self._flat_weights())

    def _evaluator(self, weights: Mapping[str, Array]) -> Evaluator:
        seed = self._seed_for(_EVALUATION)
        return Evaluator(self.config, self.evaluation_env, self.models, weights, seed)

    def begin_evaluation(self) -> None:
        """Let the evaluation that is due after this iteration begin now, if it runs in parallel."""
        if self._parallel:
            evaluator = self._evaluator(self._flat_weights())
            episodes = self.config.evaluation_duration
            self._running_evaluation = self._parallel.start(evaluator, episodes)

    def evaluate(self) -> Played:
        """Evaluate the policies. Unless that runs out of time, it is their score too.

        An evaluation that has run in parallel is of earlier weights, and so is no score.
        """
        if wait := self._running_evaluation:
            self._running_evaluation = None
            played = wait()
            self.progress.add_evaluation(played.metrics())
            return played
        weights = self._flat_weights()
        if self.league is None:
            played = self._play(weights, self.config.evaluation_duration, math.inf)
            self.progress.add_evaluation(played.metrics())
            return played
        match = self._match(weights, self.league)
        self.progress.add_evaluation({**match.against_random.metrics(), "rating": match.rating})
        self.league.add(Snapshot(self.progress.steps, match.rating, weights), match.episodes)
        self._update_samplers()
        return match.against_random

    def latest_evaluation(self) -> EpisodeMetrics:
        """Return the metrics of `rl/evaluation`, with all of its keys from the first result on."""
        unknown = dict.fromkeys([*OUTCOMES, "rating"] if self.league else [], math.nan)
        return with_all_policies(list(self.models), {**unknown, **self.progress.evaluation})

    def measure_score(self) -> Played:
        """Score the current weights, without a trace in the metrics or the random generators."""
        with generators_restored():
            if self.league:
                return self._match(self._flat_weights(), self.league).against_random
            return self._play(self._flat_weights(), *scoring_effort(self._recent_lengths()))

    def _recent_lengths(self) -> list[int]:
        return [episode.length or 1 for episode in self.progress.recent]

    def _play(self, weights: Mapping[str, Array], episodes: int, max_steps: float) -> Played:
        with _threads(self.config.num_cpus_for_main_process):
            played = self._evaluator(weights).play(episodes, max_steps)
        self.score = self._score_of(played, self.judged_metric)
        return played

    def _match(self, weights: Mapping[str, Array], league: League) -> Match:
        config = self.config
        games = games_against_random(self._recent_lengths())
        if "evaluation_duration" in config.model_fields_set:
            games = config.evaluation_duration
        with _threads(config.num_cpus_for_main_process):
            match = self._evaluator(weights).match(league, games)
        self.score = self._score_of(match.against_random, self.judged_metric or "win_rate")
        if self.score and self.judged_metric is None:
            is_near_peak = league.is_near_peak(match.rating)
            self.score = dataclasses.replace(
                self.score, rating=match.rating, is_near_peak=is_near_peak
            )
        return match

    def _score_of(self, played: Played, metric: str | None) -> Score | None:
        explore = self.config.evaluation_config.explore
        return Score.of(played, explore=explore, metric=metric, stage_step=self.stage.step)

    def film(self, max_steps: int = _VIDEO_STEPS) -> Video:
        """Film one episode as in an evaluation, without a trace in the random generators."""
        with generators_restored(), _threads(self.config.num_cpus_for_main_process):
            return self._evaluator(self._flat_weights()).film(self.progress.steps, max_steps)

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
            "curriculum": self.curriculum and self.curriculum.state(),
            "league": self.league and self.league.state(),
            "score": self.score and dataclasses.asdict(self.score),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint's state, which fits this run's policies."""
        if self.curriculum:
            self.curriculum.load_state(state.get("curriculum") or (0, False))
        self.towers.each(Tower.load_state, state["policies"])
        self.progress = Progress.from_state(state["progress"])
        self.stage = Stage(*state.get("stage", ()))
        if self.league:
            self.league = League.from_state(state["league"]) if state.get("league") else League()
        self._restart()

    def roll_back(self, learners: dict[str, Any], lr_factor: float) -> None:
        """Put back an earlier `Tower.state`. The counts go on, and so the seeds are new ones."""
        self.towers.each(Tower.roll_back, learners, lr_factor)
        self.progress.recent.clear()  # Those episodes say nothing of these weights.
        self._restart()

    def close(self) -> None:
        self._started.close()


def _with_opponent(config: Config, env: EnvSource) -> EnvSource:
    if config.opponent is None:
        return env
    # The agents that a frozen checkpoint has to play are known only from the mapping.
    seated = find_policies(config, dataclasses.replace(env, opponent=RandomOpponent))
    codes = [checkpoint.code_of(spec.config) for spec in seated.models.values()]
    return dataclasses.replace(env, opponent=opponent_for(config.opponent, codes, seated.env))


def _competitive_game(config: Config, env: EnvSource) -> GameTraits | None:
    """Return None unless the run's own policies compete, so that their return says nothing."""
    if len(env.agents) < 2 or (config.opponent is not None and not config.self_play):
        return None
    game = traits_of(env, looks_closely=config.self_play)
    if config.self_play and game.is_cooperative:
        raise ConfigError(
            "self_play needs a game that can be won, but all agents of env get the same return."
            " Leave it out. They then share one policy, and learn together.",
            ("self_play",),
        )
    return game if config.self_play or game.is_zero_sum else None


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

"""Steps environments and records fragments for training.

A fragment is T steps of B sequences, and a sequence is one agent in one environment. A step is
valid unless it only resets the environment or its agent is absent.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.trainer.envs.batched import open_envs
from rl_metrics_plugin.trainer.envs.games import Games
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.turns import Opponent
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec, precision_for
from rl_metrics_plugin.trainer.sampling.batches import Batch
from rl_metrics_plugin.trainer.sampling.frozen import FrozenOpponent, models_with
from rl_metrics_plugin.trainer.sampling.recorder import Recorder
from rl_metrics_plugin.trainer.sampling.rollout import start_episodes
from rl_metrics_plugin.trainer.sampling.turn_recorder import TurnRecorder

R = TypeVar("R")

Weights = Mapping[str, tuple[int, Array]]  # Maps a policy id to (update count, flat weights).

# In self-play, one episode in this many is against a snapshot.
_EPISODES_PER_SNAPSHOT = 4
# A sample of games ends after this many fragment lengths, even if few sequences are complete.
_LONGEST_SAMPLE = 8


@dataclass(frozen=True)
class SamplerSpec:
    """Holds everything needed to build a `Sampler`, in any process."""

    env: EnvSource
    models: Mapping[str, ModelSpec]
    trained: Sequence[str]  # The policies to record fragments for.
    num_envs: int
    fragment_length: int
    clip_rewards: bool
    return_discounts: Mapping[str, float]  # Of the policies whose learners scale the rewards.
    device: str = "cpu"
    precision: str = "float32"  # As the setting of that name.
    packs_frames: bool = False  # Whether to send stacks of frames as `FrameStacks`.
    random_opening_moves: int = 0  # In self-play.
    stage: int = 0  # Of a curriculum. With each, `env` changes.
    snapshots: Mapping[int, Mapping[str, Array]] = field(default_factory=dict)  # For self-play.


@dataclass(frozen=True)
class Sample:
    """Summarizes one call of `Sampler.sample`, so the trial's process need not read fragments."""

    episodes: list[Episode]
    steps: int  # Valid environment steps.
    sequence_steps: dict[str, Array]  # `steps`, split among sequences by their valid steps.
    busy_s: float
    idle_s: float  # Time since the previous sample ended.
    other_episodes: int = 0  # Games of self-play that have ended, and are not among `episodes`.


class Sampler:
    """Owns a batch of environments and a copy of each policy, and collects fragments from them."""

    def __init__(self, spec: SamplerSpec, worker: int) -> None:
        self._spec = spec
        self._worker = worker
        device = torch.device(spec.device)
        self._models = {
            policy: Model(model).for_acting(device, precision_for(spec.precision, model, device))
            for policy, model in spec.models.items()
        }
        self._versions = dict.fromkeys(spec.models, 0)
        self._envs = open_envs(spec.env, spec.num_envs, worker, spec.fragment_length)
        self._rivals: dict[int, FrozenOpponent] = {}  # The snapshots that have been played.

    def update(self, spec: SamplerSpec) -> None:
        """Take over new snapshots, or a new stage, which has to be followed by `reset`."""
        if spec.stage != self._spec.stage:
            self._envs.close()
            self._envs = open_envs(spec.env, spec.num_envs, self._worker, spec.fragment_length)
        self._spec = spec
        self._rivals = {key: each for key, each in self._rivals.items() if key in spec.snapshots}

    def reset(self, seed: int) -> None:
        """Start new episodes. Call this before the first `sample`."""
        envs = self._envs
        self._runners = start_episodes(self._models, envs, seed)
        self._rng = np.random.default_rng([seed, 4])
        self._rivals = {}
        self._last_busy: float | None = None
        if isinstance(envs, Games):
            self._turn_recorders = self._recorders_of(TurnRecorder)
        else:
            self._recorders = self._recorders_of(Recorder)

    def _recorders_of(self, kind: Callable[..., R]) -> dict[str, R]:
        spec = self._spec
        return {
            policy: kind(
                self._runners[policy],
                spec.fragment_length,
                self._worker,
                spec.return_discounts.get(policy),
                clips_rewards=spec.clip_rewards,
            )
            for policy in spec.trained
        }

    def sample(self, weights: Weights | None) -> tuple[Sample, dict[str, Batch]]:
        """Collect one fragment per trained policy, and return a summary and the fragments.

        If `weights` is None, the models keep the weights that they were last given.
        """
        start = time.perf_counter()
        envs = self._envs
        steps_before = envs.steps
        for policy, (version, flat) in (weights or {}).items():
            self._models[policy].load_flat_weights(flat)
            self._versions[policy] = version
        fragments, recorded = self._play(envs) if isinstance(envs, Games) else self._roll_out()
        if self._spec.packs_frames:
            fragments = {policy: each.with_frames_once() for policy, each in fragments.items()}
        episodes = [episode for _, episode in envs.take_finished()]
        steps = envs.steps - steps_before
        valid = {policy: fragment.valid.sum(0) for policy, fragment in fragments.items()}
        step_share = steps / max(1, recorded)
        idle_s = 0.0 if self._last_busy is None else start - self._last_busy
        self._last_busy = time.perf_counter()
        sequence_steps = {policy: counts * step_share for policy, counts in valid.items()}
        sample = Sample(episodes, steps, sequence_steps, self._last_busy - start, idle_s)
        if isinstance(envs, Games):
            sample = replace(sample, other_episodes=envs.other_episodes)
            envs.other_episodes = 0
        return sample, fragments

    def _roll_out(self) -> tuple[dict[str, Batch], int]:
        """Return each trained policy's fragment, and the valid steps that have been recorded."""
        runners = self._runners.items()
        recorders = self._recorders.items()
        for _, runner in runners:
            observations = list(map(torch.from_numpy, runner.slots.observations))
            runner.model.choose_shortcuts(observations, trains=False)
        for _, recorder in recorders:
            recorder.begin()
        for t in range(self._spec.fragment_length):
            outcomes = self._envs.step({policy: runner.act() for policy, runner in runners})
            for policy, recorder in recorders:
                recorder.record(t, *outcomes[policy])
        fragments = {policy: recorder.end(self._versions[policy]) for policy, recorder in recorders}
        return fragments, sum(recorder.valid_steps for _, recorder in recorders)

    def _play(self, games: Games) -> tuple[dict[str, Batch], int]:
        """Do what `_roll_out` does, until as many sequences are complete as there are games."""
        if self._spec.env.is_self_play:
            games.opponents = self._opponents_in_self_play(games.given_opponent)
            games.random_opening_moves = self._spec.random_opening_moves
        recorders = self._turn_recorders.values()
        for policy, recorder in self._turn_recorders.items():
            recorder.version = self._versions[policy]
        for _ in range(_LONGEST_SAMPLE * self._spec.fragment_length):
            actions = {policy: runner.act() for policy, runner in self._runners.items()}
            for recorder in recorders:
                recorder.record_actions()
            games.step(actions)
            for recorder in recorders:
                recorder.record_consequences()
            if sum(recorder.complete_sequences for recorder in recorders) >= games.count:
                break
        recorded = sum(recorder.valid_steps for recorder in recorders)
        taken = {policy: recorder.take() for policy, recorder in self._turn_recorders.items()}
        return {policy: fragment for policy, fragment in taken.items() if fragment}, recorded

    def _opponents_in_self_play(self, given: Opponent | None) -> list[Opponent | None]:
        """Bring in one snapshot for each sample, so that it acts on many rows at once."""
        opponents: list[Opponent | None] = [None] * (_EPISODES_PER_SNAPSHOT - 1)
        snapshots = self._spec.snapshots
        if snapshots:
            key = int(self._rng.choice(list(snapshots)))
            if key not in self._rivals:
                models = models_with(self._spec.models, snapshots[key])
                self._rivals[key] = FrozenOpponent(models, None, int(self._rng.integers(2**30)))
            opponents.append(self._rivals[key])
        return [*opponents, given] if given else opponents

    def close(self) -> None:
        self._envs.close()

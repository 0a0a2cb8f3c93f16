"""Records fragments for training."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode

from ..data.fragment import Fragment
from ..envs.base import open_envs
from ..envs.gym import EnvSource
from ..models.model import Model, ModelSpec
from .rollout import PolicyRunner, start_episodes

Weights = Mapping[str, tuple[int, Array]]  # By policy: the updates that they have had, and them.


@dataclass(frozen=True)
class SamplerSpec:
    env: EnvSource
    models: Mapping[str, ModelSpec]
    trained: Sequence[str]  # The policies whose fragments are wanted.
    num_envs: int
    fragment_length: int
    clip_rewards: bool
    return_discount: float | None  # Set if the learner scales rewards by the discounted return.


@dataclass(frozen=True)
class Sample:
    """All that the trial's process needs to know of some fragments."""

    episodes: list[Episode]
    steps: int  # Valid ones of the environments.
    column_steps: dict[str, Array]  # Those, shared out among the columns by their valid steps.
    busy_s: float
    idle_s: float  # Since the sample before.


class Sampler:
    def __init__(self, spec: SamplerSpec, worker: int) -> None:
        self._spec, self._worker = spec, worker
        self._models = {policy: Model(model).eval() for policy, model in spec.models.items()}
        self._versions = dict.fromkeys(spec.models, 0)
        self._world = open_envs(spec.env, spec.num_envs, worker)

    def reset(self, seed: int) -> None:
        """Start new episodes. Must come before the first `sample`."""
        self._players = start_episodes(self._models, self._world, seed)
        self._recorders = {
            policy: Recorder(self._players[policy], self._spec, self._worker)
            for policy in self._spec.trained
        }
        self._last_busy: float | None = None

    def sample(self, weights: Weights | None) -> tuple[Sample, dict[str, Fragment[Array]]]:
        """One fragment for each policy, with `weights`, or else with the last ones given."""
        start, steps_before = time.perf_counter(), self._world.steps
        for policy, (version, flat) in (weights or {}).items():
            self._models[policy].load_flat_weights(flat)
            self._versions[policy] = version
        fragments = self._roll_out()
        episodes = [episode for _, episode in self._world.take_finished()]
        steps = self._world.steps - steps_before
        valid = {policy: fragment.valid.sum(0) for policy, fragment in fragments.items()}
        share = steps / max(1, sum(int(each.sum()) for each in valid.values()))
        idle_s = 0.0 if self._last_busy is None else start - self._last_busy
        self._last_busy = time.perf_counter()
        column_steps = {policy: each * share for policy, each in valid.items()}
        return Sample(episodes, steps, column_steps, self._last_busy - start, idle_s), fragments

    def _roll_out(self) -> dict[str, Fragment[Array]]:
        players, recorders = self._players.items(), self._recorders.items()
        for _, recorder in recorders:
            recorder.begin()
        for t in range(self._spec.fragment_length):
            outcomes = self._world.step({policy: player.act() for policy, player in players})
            for policy, recorder in recorders:
                recorder.record(t, *outcomes[policy])
        return {policy: recorder.end(self._versions[policy]) for policy, recorder in recorders}

    def close(self) -> None:
        self._world.close()


class Recorder:
    """Writes what one player sees and does into fragments."""

    def __init__(self, player: PolicyRunner, spec: SamplerSpec, worker: int) -> None:
        self._player, self._seats, self._spec, self._worker = player, player.slots, spec, worker
        self._count = len(player.slots.environments)
        self._steps = np.zeros(self._count, np.int64)
        self._return = np.zeros(self._count, np.float32)

    def begin(self) -> None:
        shape = length, count = self._spec.fragment_length, self._count
        leaves = self._seats.observations
        self._observations = [np.empty((length + 1, *x.shape), x.dtype) for x in leaves]
        self._first = np.empty((length + 1, count), bool)
        self._outputs = np.empty((*shape, self._player.model.distribution.num_outputs), np.float32)
        self._rewards = np.empty(shape, np.float32)
        self._terminated, self._ended = np.empty(shape, bool), np.empty(shape, bool)
        self._actions: list[Array] = []
        self._state = self._player.state
        self._record_observations(0)

    def record(self, t: int, rewards: Array, terminated: Array) -> None:
        self._outputs[t], self._rewards[t] = self._player.outputs, rewards
        self._terminated[t], self._ended[t] = terminated, self._seats.ended
        self._actions.append(self._player.actions)
        self._record_observations(t + 1)

    def _record_observations(self, t: int) -> None:
        self._first[t] = self._seats.first
        for rows, leaf in zip(self._observations, self._seats.observations, strict=True):
            rows[t] = leaf

    def end(self, version: int) -> Fragment[Array]:
        invalid, count = self._first[1:], self._count
        # Whatever a reset pays, and whatever a policy makes of a final observation.
        self._rewards[invalid], self._outputs[invalid] = 0, 0
        rewards = np.sign(self._rewards) if self._spec.clip_rewards else self._rewards
        source = np.stack([np.full(count, self._worker), self._seats.environments, self._steps])
        self._steps += len(invalid) - invalid.sum(0)
        return Fragment(
            observations=self._observations,
            first=self._first,
            state=self._state[None],
            outputs=self._outputs,
            actions=np.stack(self._actions),
            rewards=rewards,
            discounted_returns=self._discounted_returns(rewards),
            terminated=self._terminated,
            ended=self._ended,
            version=np.full((1, count), version),
            fresh=np.ones((1, count), bool),
            source=source,
        )

    def _discounted_returns(self, rewards: Array) -> Array:
        if (gamma := self._spec.return_discount) is None:
            return rewards[:0]
        returns = np.empty_like(rewards)
        for t, reward in enumerate(rewards):
            returns[t] = self._return = np.where(self._first[t], 0, gamma * self._return) + reward
        return returns

"""Plays a policy in a vector environment: fragments for training, whole episodes for judging."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..stats.builder import DEFAULT_POLICY
from ..stats.episodes import Episode
from ..stats.values import Array
from .envs import Envs, EnvSource
from .fragment import Fragment
from .model import Model, ModelSpec


@dataclass(frozen=True)
class SamplerSpec:
    env: EnvSource
    model: ModelSpec
    num_envs: int
    fragment_length: int
    clip_rewards: bool
    return_discount: float | None  # Set if the learner scales rewards by the discounted return.


@dataclass(frozen=True)
class Weights:
    version: int  # The updates that they have had.
    flat: dict[str, Array]  # By policy.


@dataclass(frozen=True)
class Sample:
    fragments: dict[str, Fragment[Array]]  # By policy.
    episodes: list[Episode]
    steps: int  # Valid ones.
    busy_s: float
    idle_s: float  # Since the sample before.


class Sampler:
    def __init__(self, spec: SamplerSpec, worker: int) -> None:
        self._spec, self._worker = spec, worker
        self._model = Model(spec.model).eval()
        self._envs = Envs(spec.env, spec.num_envs, worker)
        self._version = 0
        self._steps = np.zeros(self._envs.count, np.int64)

    def reset(self, seed: int) -> None:
        """Start new episodes. Must come before the first `sample`."""
        self._envs.reset(seed)
        self._rng = np.random.default_rng([seed, 1])  # Not the stream of the first environment.
        self._state = self._model.initial_state(self._envs.count)
        self._return = np.zeros(self._envs.count, np.float32)
        self._last_busy: float | None = None

    def sample(self, weights: Weights | None) -> Sample:
        """One fragment, with `weights`, or else with the last ones given."""
        start = time.perf_counter()
        if weights is not None:
            self._model.load_flat_weights(weights.flat[DEFAULT_POLICY])
            self._version = weights.version
        fragment = self._roll_out()
        episodes = [episode for _, episode in self._envs.take_finished()]
        idle_s = 0.0 if self._last_busy is None else start - self._last_busy
        self._last_busy = time.perf_counter()
        steps = int(fragment.valid.sum())
        return Sample({DEFAULT_POLICY: fragment}, episodes, steps, self._last_busy - start, idle_s)

    def _roll_out(self) -> Fragment[Array]:
        envs, model, distribution = self._envs, self._model, self._model.distribution
        shape = length, count = self._spec.fragment_length, envs.count
        observations = [np.empty((length + 1, *x.shape), x.dtype) for x in envs.observations]
        first = np.empty((length + 1, count), bool)
        outputs = np.empty((*shape, distribution.num_outputs), np.float32)
        rewards = np.empty(shape, np.float32)
        terminated, ended = np.empty(shape, bool), np.empty(shape, bool)
        actions = []
        state = self._state

        def record_observations(t: int) -> None:
            first[t] = envs.first
            for rows, leaf in zip(observations, envs.observations, strict=True):
                rows[t] = leaf

        for t in range(length):
            record_observations(t)
            outputs[t], self._state = model.step(envs.observations, envs.first, self._state)
            actions.append(distribution.sample(outputs[t], self._rng))
            rewards[t], terminated[t] = envs.step(distribution.to_env(actions[t]))
            ended[t] = envs.ended
        record_observations(length)

        # Whatever a reset pays, and whatever a policy makes of a final observation.
        rewards[first[1:]], outputs[first[1:]] = 0, 0
        rewards = np.sign(rewards) if self._spec.clip_rewards else rewards
        source = np.stack([np.full(count, self._worker), np.arange(count), self._steps])
        self._steps += length - first[1:].sum(0)
        return Fragment(
            observations=observations,
            first=first,
            state=state[None],
            outputs=outputs,
            actions=np.stack(actions),
            rewards=rewards,
            discounted_returns=self._discounted_returns(rewards, first),
            terminated=terminated,
            ended=ended,
            version=np.full((1, count), self._version),
            fresh=np.ones((1, count), bool),
            source=source,
        )

    def _discounted_returns(self, rewards: Array, first: Array) -> Array:
        if (gamma := self._spec.return_discount) is None:
            return rewards[:0]
        returns = np.empty_like(rewards)
        for t, reward in enumerate(rewards):
            returns[t] = self._return = np.where(first[t], 0, gamma * self._return) + reward
        return returns

    def close(self) -> None:
        self._envs.close()


def play(
    model: Model, envs: Envs, seed: int, override: Callable[[], Array] | None = None
) -> Iterator[list[tuple[int, Episode]]]:
    """Step `envs` for ever, and yield what each step finishes. `override` gives other actions."""
    envs.reset(seed)
    rng, state = np.random.default_rng([seed, 1]), model.initial_state(envs.count)
    while True:
        if override is None:
            outputs, state = model.step(envs.observations, envs.first, state)
            envs.step(model.distribution.to_env(model.distribution.sample(outputs, rng)))
        else:
            envs.step(override())
        yield envs.take_finished()


def evaluate(model: Model, envs: Envs, episodes: int, seed: int, timeout_s: float) -> list[Episode]:
    """Each environment has a quota, since the first episodes to end would be the shortest."""
    quotas = [len(range(index, episodes, envs.count)) for index in range(envs.count)]
    deadline = time.monotonic() + timeout_s
    played = []
    for finished in play(model, envs, seed):
        for index, episode in finished:
            if quotas[index]:
                quotas[index] -= 1
                played.append(episode)
        if len(played) == episodes or time.monotonic() > deadline:
            break
    return played

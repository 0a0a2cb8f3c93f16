"""Steps environments and records fragments for training.

A fragment is T steps of B sequences, and a sequence is one agent in one environment. A step is
valid unless it only resets the environment or its agent is absent.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.trainer.envs.batched import open_envs
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec, precision_for
from rl_metrics_plugin.trainer.sampling.batches import Batch, concatenate
from rl_metrics_plugin.trainer.sampling.rollout import PolicyRunner, start_episodes

Weights = Mapping[str, tuple[int, Array]]  # Maps a policy id to (update count, flat weights).

Finals = Mapping[int, list[Array]]  # The final observations of one step, by sequence.


@dataclass(frozen=True)
class SamplerSpec:
    """Holds everything needed to build a `Sampler`, in any process."""

    env: EnvSource
    models: Mapping[str, ModelSpec]
    trained: Sequence[str]  # The policies to record fragments for.
    num_envs: int
    fragment_length: int
    clip_rewards: bool
    return_discount: float | None  # Set if the learner scales rewards by the discounted return.
    device: str = "cpu"
    precision: str = "float32"  # As the setting of that name.
    packs_frames: bool = False  # Whether to send stacks of frames as `FrameStacks`.


@dataclass(frozen=True)
class Sample:
    """Summarizes one call of `Sampler.sample`, so the trial's process need not read fragments."""

    episodes: list[Episode]
    steps: int  # Valid environment steps.
    sequence_steps: dict[str, Array]  # `steps`, split among sequences by their valid steps.
    busy_s: float
    idle_s: float  # Time since the previous sample ended.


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

    def reset(self, seed: int) -> None:
        """Start new episodes. Call this before the first `sample`."""
        self._runners = start_episodes(self._models, self._envs, seed)
        self._recorders = {
            policy: Recorder(self._runners[policy], self._spec, self._worker)
            for policy in self._spec.trained
        }
        self._last_busy: float | None = None

    def sample(self, weights: Weights | None) -> tuple[Sample, dict[str, Batch]]:
        """Collect one fragment per trained policy, and return a summary and the fragments.

        If `weights` is None, the models keep the weights that they were last given.
        """
        start = time.perf_counter()
        steps_before = self._envs.steps
        for policy, (version, flat) in (weights or {}).items():
            self._models[policy].load_flat_weights(flat)
            self._versions[policy] = version
        fragments = self._roll_out()
        if self._spec.packs_frames:
            fragments = {policy: each.with_frames_once() for policy, each in fragments.items()}
        episodes = [episode for _, episode in self._envs.take_finished()]
        steps = self._envs.steps - steps_before
        valid = {policy: fragment.valid.sum(0) for policy, fragment in fragments.items()}
        recorded = sum(recorder.valid_steps for recorder in self._recorders.values())
        step_share = steps / max(1, recorded)
        idle_s = 0.0 if self._last_busy is None else start - self._last_busy
        self._last_busy = time.perf_counter()
        sequence_steps = {policy: counts * step_share for policy, counts in valid.items()}
        return Sample(episodes, steps, sequence_steps, self._last_busy - start, idle_s), fragments

    def _roll_out(self) -> dict[str, Batch]:
        runners = self._runners.items()
        recorders = self._recorders.items()
        for _, recorder in recorders:
            recorder.begin()
        for t in range(self._spec.fragment_length):
            outcomes = self._envs.step({policy: runner.act() for policy, runner in runners})
            for policy, recorder in recorders:
                recorder.record(t, *outcomes[policy])
        return {policy: recorder.end(self._versions[policy]) for policy, recorder in recorders}

    def close(self) -> None:
        self._envs.close()


class Recorder:
    """Writes one policy's observations, actions and rewards into fragments."""

    def __init__(self, runner: PolicyRunner, spec: SamplerSpec, worker: int) -> None:
        self._runner = runner
        self._slots = runner.slots
        self._spec = spec
        self._worker = worker
        self._count = len(runner.slots.environments)
        self._steps = np.zeros(self._count, np.int64)
        self._return = np.zeros(self._count, np.float32)
        resets_at_once = runner.slots.final_observations is not None
        self._inserter = FinalRowInserter(spec.fragment_length) if resets_at_once else None
        self.valid_steps = 0  # In the latest rollout.

    def begin(self) -> None:
        """Allocate a new fragment, and record its first observations and LSTM state."""
        shape = length, count = self._spec.fragment_length, self._count
        leaves = self._slots.observations
        self._observations = [np.empty((length + 1, *x.shape), x.dtype) for x in leaves]
        self._first = np.empty((length + 1, count), bool)
        self._outputs = np.empty((*shape, self._runner.model.distribution.num_outputs), np.float32)
        self._rewards = np.empty(shape, np.float32)
        self._terminated = np.empty(shape, bool)
        self._ended = np.empty(shape, bool)
        self._actions: list[Array] = []
        self._states = [self._runner.state]
        self._finals: list[Finals] = []
        self._record_observations(0)

    def record(self, t: int, rewards: Array, terminated: Array) -> None:
        """Record step `t`, which was just taken, and the observations that follow it."""
        self._outputs[t] = self._runner.outputs
        self._rewards[t] = rewards
        self._terminated[t] = terminated
        self._ended[t] = self._slots.ended
        self._actions.append(self._runner.actions)
        self._record_observations(t + 1)
        if self._slots.final_observations is not None:
            self._states.append(self._runner.state)
            self._finals.append(self._slots.final_observations)

    def _record_observations(self, t: int) -> None:
        self._first[t] = self._slots.first
        for rows, leaf in zip(self._observations, self._slots.observations, strict=True):
            rows[t] = leaf

    def end(self, version: int) -> Batch:
        """Return the finished fragment. `version` is the behaviour policy's update count."""
        invalid = self._first[1:] & (self._inserter is None)
        count = self._count
        # Discard the reward of a reset step, and the policy's outputs for a final observation.
        self._rewards[invalid] = 0
        self._outputs[invalid] = 0
        rewards = np.sign(self._rewards) if self._spec.clip_rewards else self._rewards
        source = np.stack([np.full(count, self._worker), self._slots.environments, self._steps])
        self._steps += len(invalid) - invalid.sum(0)
        self.valid_steps = invalid.size - int(invalid.sum())
        fragment = Batch(
            obs=self._observations,
            first=self._first,
            state=self._states[0][None],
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
        if self._inserter is None:
            return fragment
        return self._inserter.fragments(fragment, np.stack(self._states), self._finals)

    def _discounted_returns(self, rewards: Array) -> Array:
        """Return the running discounted return at each step, or no rows if it is not needed."""
        gamma = self._spec.return_discount
        if gamma is None:
            return rewards[:0]
        returns = np.empty_like(rewards)
        for t, reward in enumerate(rewards):
            returns[t] = self._return = np.where(self._first[t], 0, gamma * self._return) + reward
        return returns


class FinalRowInserter:
    """Gives the rollouts of an environment that resets at once the form of all other rollouts.

    The learner expects a row for each episode's final observation, which it bootstraps from. Such
    an environment spends no step on that row, and cannot pause one sequence while the others go on.
    So the rows are inserted afterwards, and each sequence is cut into fragments at its own pace.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._pending: dict[int, Batch] = {}

    def fragments(self, recorded: Batch, states: Array, finals: Sequence[Finals]) -> Batch:
        """Take in T steps, and return the sequences that are now complete. There may be none.

        `states` [T + 1, B, size] are the LSTM's before each observation.
        """
        rows = _by_row(recorded, states)
        complete = [recorded.sequences(0, 0)]
        for sequence in range(recorded.num_sequences):
            own = _with_final_rows(
                rows.sequences(sequence, sequence + 1),
                states[:, sequence],
                [f.get(sequence) for f in finals],
            )
            if sequence in self._pending:
                own = self._pending[sequence].joined_in_time(own)
            while len(own["first"]) > self._length:
                complete.append(self._first_fragment(own))
                own = own.map(lambda array: array[self._length :])
            self._pending[sequence] = own
        return concatenate(complete)

    def _first_fragment(self, rows: Batch) -> Batch:
        steps = rows.map(lambda array: array[: self._length])
        return Batch(
            steps,
            obs=[leaf[: self._length + 1] for leaf in rows["obs"]],
            first=rows["first"][: self._length + 1],
            state=rows["state"][:1],
            version=rows["version"][:1],
            fresh=rows["fresh"][:1],
            source=rows["source"][0].T,
        )


def _by_row(recorded: Batch, states: Array) -> Batch:
    """Give every array of a fragment exactly one row for each step."""
    length = len(recorded["rewards"])
    source = recorded["source"].T[None].repeat(length, 0)
    source[..., 2] += np.arange(length)[:, None]
    return Batch(
        recorded,
        obs=[leaf[:-1] for leaf in recorded["obs"]],
        first=recorded["first"][:-1],
        state=states[:-1],
        version=recorded["version"].repeat(length, 0),
        fresh=recorded["fresh"].repeat(length, 0),
        source=source,
    )


def _with_final_rows(sequence: Batch, states: Array, finals: Sequence[list[Array] | None]) -> Batch:
    """Repeat each step that ends an episode, and turn the copy into the final observation's row."""
    steps = np.repeat(np.arange(len(finals)), [1 if final is None else 2 for final in finals])
    rows = sequence.map(lambda array: array[steps] if len(array) else array)
    for row in np.flatnonzero(steps[1:] == steps[:-1]) + 1:
        for leaf, final in zip(rows["obs"], finals[steps[row]] or (), strict=True):
            leaf[row] = final
        rows["state"][row] = states[steps[row] + 1]
        rows["source"][row, :, 2] += 1
        for array in (
            rows["first"],
            rows["outputs"],
            rows["rewards"],
            rows["terminated"],
            rows["ended"],
        ):
            array[row] = 0
    return rows

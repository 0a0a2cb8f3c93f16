"""Records the fragments of environments in which all sequences take their steps together."""

from collections.abc import Mapping, Sequence

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.sampling.batches import Batch, concatenate
from rl_metrics_plugin.trainer.sampling.rollout import PolicyRunner

Finals = Mapping[int, list[Array]]  # The final observations of one step, by sequence.


class Recorder:
    """Writes one policy's observations, actions and rewards into fragments."""

    def __init__(
        self,
        runner: PolicyRunner,
        length: int,
        worker: int,
        discount: float | None,
        *,
        clips_rewards: bool,
    ) -> None:
        """`discount` is that of the returns by which the learner scales rewards, if it does."""
        self._runner = runner
        self._length = length
        self._discount = discount
        self._clips_rewards = clips_rewards
        self._slots = runner.slots
        self._worker = worker
        self._count = len(runner.slots.environments)
        self._steps = np.zeros(self._count, np.int64)
        self._return = np.zeros(self._count, np.float32)
        resets_at_once = runner.slots.final_observations is not None
        self._inserter = FinalRowInserter(length) if resets_at_once else None
        self.valid_steps = 0  # In the latest rollout.

    def begin(self) -> None:
        """Allocate a new fragment, and record its first observations and LSTM state."""
        shape = length, count = self._length, self._count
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
        rewards = np.sign(self._rewards) if self._clips_rewards else self._rewards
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
        gamma = self._discount
        if gamma is None:
            return rewards[:0]
        returns = np.empty_like(rewards)
        for t, reward in enumerate(rewards):
            returns[t] = self._return = np.where(self._first[t], 0, gamma * self._return) + reward
        # A NaN reward would otherwise spoil every fragment until its episode ends.
        self._return = np.nan_to_num(self._return, posinf=0, neginf=0)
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

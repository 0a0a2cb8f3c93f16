"""Records the fragments of games, in which each sequence goes on at its own pace."""

from typing import cast

import numpy as np

from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.envs.games import TurnSlots
from rl_metrics_plugin.trainer.sampling.batches import Batch, concatenate
from rl_metrics_plugin.trainer.sampling.rollout import PolicyRunner

_OF_STEPS = ("outputs", "actions", "rewards", "discounted_returns", "terminated", "ended", "valid")


class TurnRecorder:
    """Gives each action of one policy a row, with all rewards up to that agent's next turn.

    A sequence is cut off as a fragment once the observation after its last row has come. Only a
    truncated episode has a row for its final observation, which is no valid step.
    """

    def __init__(
        self,
        runner: PolicyRunner,
        length: int,
        worker: int,
        discount: float | None,
        *,
        clips_rewards: bool,
    ) -> None:
        self._runner = runner
        self._slots = slots = cast(TurnSlots, runner.slots)
        self._length = length
        self._worker = worker
        self._discount = discount
        self._clips_rewards = clips_rewards
        count = len(slots.environments)
        self._next_row = np.zeros(count, np.int64)
        self._earlier_steps = np.zeros(count, np.int64)  # The valid ones before each one's row 0.
        self._returns = np.zeros(count, np.float32)
        self._rows = Batch()  # [length + 1, sequences, ...], once the form of an action is known.
        self._complete: list[Batch] = []
        self.version = 0
        self.valid_steps = 0  # Since `take` was last called.

    @property
    def complete_sequences(self) -> int:
        return sum(fragment.num_sequences for fragment in self._complete)

    def record_actions(self) -> None:
        """Record what the runner has just chosen, before the environments are stepped."""
        runner = self._runner
        slots = self._slots
        sequences = slots.active
        if sequences is None or not len(sequences):
            return
        self._rows = self._rows or self._allocate()
        at = self._add_rows(sequences, slots.observations, slots.first, runner.state_before)
        self._rows["outputs"][at] = runner.outputs
        self._rows["actions"][at] = runner.actions
        self._rows["valid"][at] = True
        self.valid_steps += len(sequences)

    def record_consequences(self) -> None:
        """Complete the rows of earlier actions, after the environments have been stepped."""
        consequences = self._slots.consequences
        if not consequences:
            return
        sequences = np.array([each.sequence for each in consequences])
        rewards = np.array([each.reward for each in consequences], np.float32)
        ended = np.array([each.has_ended for each in consequences])
        truncated = np.array([each.final_observation is not None for each in consequences])
        rewards = np.sign(rewards) if self._clips_rewards else rewards
        returns = (self._discount or 0) * self._returns[sequences] + rewards
        self._returns[sequences] = np.where(ended | ~np.isfinite(returns), 0, returns)

        at = self._next_row[sequences] - 1, sequences
        self._rows["rewards"][at] = rewards
        self._rows["discounted_returns"][at] = returns
        self._rows["ended"][at] = ended
        self._rows["terminated"][at] = ended & ~truncated
        for each in consequences:
            if each.final_observation is not None:
                self._add_final_row(each.sequence, each.final_observation)

    def _add_final_row(self, sequence: int, leaves: list[Array]) -> None:
        sequences = np.array([sequence])
        rows = [leaf[None] for leaf in leaves]
        at = self._add_rows(sequences, rows, np.zeros(1, bool), self._runner.state[sequences])
        for name in _OF_STEPS:
            self._rows[name][at] = 0

    def _allocate(self) -> Batch:
        def like(rows: Array) -> Array:
            return np.zeros((self._length + 1, len(self._next_row), *rows.shape[1:]), rows.dtype)

        runner = self._runner
        flags = self._slots.first
        return Batch(
            obs=list(map(like, self._slots.observations)),
            state=like(runner.state),
            outputs=like(runner.outputs),
            actions=like(runner.actions),
            version=like(self._next_row),
            **{name: like(self._returns) for name in ("rewards", "discounted_returns")},
            **{name: like(flags) for name in ("first", "terminated", "ended", "valid")},
        )

    def _add_rows(
        self, sequences: Array, leaves: list[Array], first: Array, state: Array
    ) -> tuple[Array, Array]:
        """Begin a row in each of these sequences, and return the index of those rows."""
        at = self._next_row[sequences], sequences
        for column, leaf in zip(self._rows["obs"], leaves, strict=True):
            column[at] = leaf
        self._rows["first"][at] = first
        self._rows["state"][at] = state
        self._rows["version"][at] = self.version
        full = sequences[at[0] == self._length]
        if len(full):
            self._cut(full)
        rows = self._next_row[sequences]
        self._next_row[sequences] += 1
        return rows, sequences

    def _cut(self, sequences: Array) -> None:
        """Make a fragment of full sequences. Their last row is the first of the next one too."""
        rows = self._rows.map(lambda column: column[:, sequences])
        environments = self._slots.environments[sequences]
        workers = np.full_like(sequences, self._worker)
        fragment = Batch(
            rows,
            **{name: rows[name][:-1] for name in _OF_STEPS},
            state=rows["state"][:1],
            version=rows["version"][:1],
            fresh=np.ones((1, len(sequences)), bool),
            source=np.stack([workers, environments, self._earlier_steps[sequences]]),
        )
        if self._discount is None:
            fragment["discounted_returns"] = fragment["rewards"][:0]
        self._complete.append(fragment)
        self._earlier_steps[sequences] += fragment.valid.sum(0)
        for column in (*self._rows["obs"], *(self._rows[n] for n in ("first", "state", "version"))):
            column[0, sequences] = column[-1, sequences]
        self._next_row[sequences] = 0

    def take(self) -> Batch | None:
        """Return the fragments that have been completed since the last call, if there are any."""
        complete = self._complete
        self._complete = []
        self.valid_steps = 0
        return concatenate(complete) if complete else None

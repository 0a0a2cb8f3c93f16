"""Shows the rules each batch that Stable-Baselines3 draws from its buffer."""

import functools
from typing import Any

import numpy as np
import tree

from rl_metrics_plugin.diagnostics.hooks import ColumnsOnDemand, WholeBatch

from ..patches import Call
from ..pytorch.batch import Batch
from ..pytorch.optimizers import Loop

_COLUMNS = {
    "observations": "obs",
    "next_observations": "new_obs",
    "returns": "value_targets",
    "old_values": "values",
    "old_log_prob": "action_logp",
}


def _columns(samples: Any) -> dict[str, Any]:
    named = zip(samples._fields, samples, strict=True)
    return {_COLUMNS.get(name, name): column for name, column in named if column is not None}


def show_replayed(loop: Loop, call: Call) -> Any:
    """Wrap a replay buffer's `sample`."""
    columns = _columns(samples := call.run())
    loop.batch = Batch({**columns, "rewards": columns["rewards"][:, 0]})
    return samples


class Rollout:
    """One filled rollout buffer, which an on-policy algorithm cuts into minibatches.

    The buffer lists its rows environment by environment once it is read, and so does this class.
    """

    def __init__(
        self,
        buffer: Any,
        first_step: int,
        final_observations: dict[Any, Any],
        raw_rewards: list[Any],
    ) -> None:
        self._steps, self._first_step = buffer.buffer_size, first_step  # Of one environment.
        self._final_observations = final_observations  # By environment and step in the rollout.
        # `VecNormalize` spreads one environment's NaN to all, so only raw rewards show its source.
        rewards = np.asarray(raw_rewards, np.float32) if raw_rewards else buffer.rewards
        self._buffer, self._rewards = buffer, rewards.T.ravel()
        self._has_discrete_actions = type(buffer.action_space).__name__ == "Discrete"
        fields = {"observations": buffer.observations, "returns": buffer.returns}
        fields |= {"old_values": buffer.values, "old_log_prob": buffer.log_probs}
        whole = {_COLUMNS[name]: column for name, column in fields.items()}
        whole |= {name: getattr(buffer, name) for name in ("actions", "advantages")}
        whole["rewards"] = rewards
        self._whole = WholeBatch(lambda: whole)

    def show_minibatch(self, loop: Loop, call: Call) -> Any:
        """Wrap the buffer's `_get_samples`."""
        rows, samples = call.argument(0, "batch_inds"), call.run()
        if samples.advantages.shape != rows.shape:  # A recurrent policy's batch is padded.
            loop.batch = Batch(_columns(samples))
        else:
            columns = ColumnsOnDemand(functools.partial(self._minibatch_columns, samples, rows))
            loop.batch = Batch(columns, self._whole, functools.partial(self._origin, rows))
        return samples

    def _minibatch_columns(self, samples: Any, rows: Any) -> dict[str, Any]:
        columns = {**_columns(samples), "rewards": self._rewards[rows]}
        if self._has_discrete_actions:
            columns["actions"] = self._buffer.actions[rows, 0].astype(np.int64)
        return columns

    def _origin(self, rows: Any) -> dict[str, Any]:
        whole = {"obs": self._buffer.observations, "rewards": self._rewards}
        if self._final_observations:  # Their values are added to the rewards of truncated episodes.
            whole["new_obs"] = final = tree.map_structure(np.zeros_like, whole["obs"])
            for (environment, step), observation in self._final_observations.items():
                for column, part in zip(*map(tree.flatten, (final, observation)), strict=True):
                    column[environment * self._steps + step] = np.reshape(part, column.shape[1:])
        return {
            "labels": self._labels(rows),
            "train_batch": whole,
            "train_batch_labels": self._labels(np.arange(len(self._rewards))),
        }

    def _labels(self, rows: Any) -> dict[str, Any]:
        return {"environment": rows // self._steps, "step": self._first_step + rows % self._steps}

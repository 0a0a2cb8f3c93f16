"""Shows the rules each batch that a model trains on, and says where its rows came from."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import tree

from rl_metrics_plugin.integrations.patches import Call
from rl_metrics_plugin.integrations.pytorch.loop import Loop, ShownBatch
from rl_metrics_plugin.updates.update import DictOnDemand, WholeBatch

_STEPS_BEFORE = 8  # Of each row that is drawn from a replay buffer, a dump has this many.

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


def _for_replay(samples: Any) -> dict[str, Any]:
    """Keep a batch as it was drawn, and the generator that its forward pass draws from."""
    return {"samples": samples, "generator": torch.get_rng_state()}


class ReplayedBatches:
    """Wraps a replay buffer. One that bypasses `_get_samples` does not say which rows it draws."""

    def __init__(self, loop: Loop, model: Any) -> None:
        self.wrappers = {"sample": self._sample, "_get_samples": self._note_rows}
        self._loop = loop
        self._model = model
        self._buffer = model.replay_buffer
        self._origin: Callable[[], Mapping[str, Any]] = dict

    def _note_rows(self, call: Call) -> Any:
        rows = call.argument(0, "batch_inds")
        self._origin = functools.partial(_origin_in_buffer, self._buffer, rows)
        return call.run()

    def _sample(self, call: Call) -> Any:
        samples = call.run()
        columns = _columns(samples)
        columns["rewards"] = columns["rewards"][:, 0]
        inputs = _for_replay(samples)
        # SAC's losses all use the temperature from before its own step.
        temperature = getattr(self._model, "log_ent_coef", None)
        if temperature is not None:
            inputs["variables"] = {"log_ent_coef": temperature.detach().clone()}
        self._loop.batch = ShownBatch(columns, None, self._origin, inputs)
        return samples


def _origin_in_buffer(buffer: Any, rows: Any) -> dict[str, Any]:
    """Give the steps up to each drawn row, as [row, step, environment] and before normalizing."""
    places = rows[:, None] + np.arange(-_STEPS_BEFORE, 1)
    places = places % buffer.buffer_size if buffer.full else places.clip(0)
    stored = {"obs": buffer.observations, "actions": buffer.actions, "dones": buffer.dones}
    stored["rewards"] = buffer.rewards
    steps = tree.map_structure(lambda column: column[places], stored)
    return {"state": {"steps_before": steps, "buffer_rows": places}, **_first_bad_steps(buffer)}


def _first_bad_steps(buffer: Any) -> dict[str, Any]:
    """Give the raw steps up to the first that is not finite, as [step, environment].

    Through a normalizer's statistics, that step spoils a batch in which it is not drawn.
    """
    stored = {"obs": buffer.observations, "rewards": buffer.rewards}
    if getattr(buffer, "next_observations", None) is not None:
        stored["new_obs"] = buffer.next_observations
    bad_rows = np.flatnonzero(~finite_rows(tree.flatten(stored), buffer.size()))
    if not len(bad_rows):
        return {}
    rows = np.arange(max(bad_rows[0] - _STEPS_BEFORE, 0), bad_rows[0] + 1)
    row_labels, environments = np.meshgrid(rows, np.arange(buffer.n_envs), indexing="ij")
    return {
        "train_batch": tree.map_structure(lambda column: column[rows], stored),
        "train_batch_labels": {"environment": environments, "buffer row": row_labels},
    }


def finite_rows(columns: Sequence[Any], rows: int) -> Any:
    """Return which of a replay buffer's first rows are finite in all of these columns."""
    is_finite = np.ones(rows, bool)
    for column in columns:
        if column.dtype.kind == "f":
            is_finite &= np.isfinite(column[:rows]).all(axis=tuple(range(1, column.ndim)))
    return is_finite


# What one step of all environments has returned, beside what the buffer keeps: the infos, the
# number of each environment's episode, and the raw rewards if the buffer has normalized ones. It is
# a plain tuple, since one is made on every step.
StepRecord = tuple[Sequence[Mapping[str, Any]], Any, Any]


class Rollout:
    """One filled rollout buffer, which an on-policy algorithm cuts into minibatches.

    The buffer lists its rows environment by environment once it is read, and so does this class.
    """

    def __init__(self, buffer: Any, first_step: int, records: Sequence[StepRecord]) -> None:
        self._steps = buffer.buffer_size  # Of one environment.
        self._first_step = first_step
        self._infos, self._episodes, raw_rewards = zip(*records, strict=True)
        # `VecNormalize` spreads one environment's NaN to all, so only raw rewards show its source.
        rewards = buffer.rewards
        if raw_rewards[0] is not None:
            rewards = np.asarray(raw_rewards, np.float32)
        self._buffer = buffer
        self._rewards = rewards.T.ravel()
        self._has_discrete_actions = type(buffer.action_space).__name__ == "Discrete"
        fields = {"observations": buffer.observations, "returns": buffer.returns}
        fields |= {"old_values": buffer.values, "old_log_prob": buffer.log_probs}
        whole = {_COLUMNS[name]: column for name, column in fields.items()}
        whole |= {name: getattr(buffer, name) for name in ("actions", "advantages")}
        whole["rewards"] = rewards
        self._whole = WholeBatch(lambda: whole)

    def show_minibatch(self, loop: Loop, call: Call) -> Any:
        """Wrap the buffer's `_get_samples`."""
        rows = call.argument(0, "batch_inds")
        samples = call.run()
        inputs = _for_replay(samples)
        if samples.advantages.shape != rows.shape:  # A recurrent policy's batch is padded.
            loop.batch = ShownBatch(_columns(samples), origin=self._origin, replay_inputs=inputs)
        else:
            columns = DictOnDemand(functools.partial(self._minibatch_columns, samples, rows))
            origin = functools.partial(self._origin, rows)
            loop.batch = ShownBatch(columns, self._whole, origin, inputs)
        return samples

    def _minibatch_columns(self, samples: Any, rows: Any) -> dict[str, Any]:
        columns = {**_columns(samples), "rewards": self._rewards[rows]}
        if self._has_discrete_actions:
            columns["actions"] = self._buffer.actions[rows, 0].astype(np.int64)
        return columns

    def _origin(self, rows: Any = None) -> dict[str, Any]:
        buffer = self._buffer
        whole = {"obs": buffer.observations, "actions": buffer.actions, "rewards": self._rewards}
        finals = {
            environment * self._steps + step: info["terminal_observation"]
            for step, infos in enumerate(self._infos)
            for environment, info in enumerate(infos)
            if info.get("TimeLimit.truncated") and "terminal_observation" in info
        }
        if finals:  # Their values are added to the rewards of truncated episodes.
            whole["new_obs"] = tree.map_structure(np.zeros_like, whole["obs"])
            columns = tree.flatten(whole["new_obs"])
            for row, observation in finals.items():
                for column, part in zip(columns, tree.flatten(observation), strict=True):
                    column[row] = np.reshape(part, column.shape[1:])
        return {
            "labels": {} if rows is None else self._labels(rows),
            "train_batch": whole,
            "train_batch_labels": self._labels(np.arange(len(self._rewards))),
            "details_of": self._details_of,
        }

    def _details_of(self, row: tuple[int, ...]) -> dict[str, Any]:
        environment, step = divmod(row[0], self._steps)
        episode = int(self._episodes[step][environment])
        return {"episode": episode, "info": self._infos[step][environment]}

    def _labels(self, rows: Any) -> dict[str, Any]:
        return {"environment": rows // self._steps, "step": self._first_step + rows % self._steps}

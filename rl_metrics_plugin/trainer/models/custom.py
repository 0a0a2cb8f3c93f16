"""Runs the modules that users write: a whole model, or the encoder of the built-in one.

Both get N observations as tensors, nested as their space is.
"""

import copy
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_metrics_plugin.trainer.envs.spaces import Observations
from rl_metrics_plugin.trainer.models.architecture import Grid
from rl_metrics_plugin.trainer.models.encoders import in_bfloat16

Losses = Mapping[str, Tensor]  # By name, each [T, B].

NO_LOSSES: Losses = MappingProxyType({})


class Pass(NamedTuple):
    """What a network, built-in or custom, makes of T steps of B agents."""

    outputs: Tensor  # [T, B, num_outputs]
    values: Tensor  # [T, B], if they were asked for.
    state: Tensor  # [B, state_size]. Only that after a single step is used.
    losses: Losses = NO_LOSSES


def build(setting: str, given: Any, *arguments: Any, **keywords: Any) -> nn.Module:
    """Build the module of a setting, which is a class, or an instance to copy."""
    module = copy.deepcopy(given) if isinstance(given, nn.Module) else given(*arguments, **keywords)
    if not isinstance(module, nn.Module):
        raise TypeError(f"model.{setting} must build an nn.Module, not {module!r}.")
    return module


def _as_rows(leaves: Sequence[Tensor], grids: Sequence[Grid | None]) -> list[Tensor]:
    pairs = zip(grids, leaves, strict=False)
    return [(grid.as_given(leaf) if grid else leaf).flatten(0, 1) for grid, leaf in pairs]


def _blank_rows(observations: Observations, rows: int, device: torch.device) -> list[Tensor]:
    leaves = (torch.from_numpy(leaf).to(device) for leaf in observations.blank())
    return [leaf.expand(rows, *leaf.shape) for leaf in leaves]


class CustomEncoder(nn.Module):
    """Gives a user's encoder the policy's leaves [T, B, ...], and returns features [T, B, size]."""

    def __init__(
        self,
        module: nn.Module,
        observations: Observations,
        grids: Sequence[Grid | None],
        example: Sequence[Tensor],
    ) -> None:
        """`example` has leaves as the encoder will get them, to find its number of features."""
        super().__init__()
        self.module = module
        self._observations = observations.of_policy()
        self._grids = grids[: observations.num_policy_leaves]
        was_training = module.training
        with torch.no_grad():
            self.size = self.eval()(example).shape[-1]
        self.train(was_training)

    def forward(self, leaves: Sequence[Tensor]) -> Tensor:
        rows = _as_rows(leaves, self._grids)
        features = self.module(self._observations.unflatten(rows))
        shape = tuple(getattr(features, "shape", ()))
        if len(shape) != 2 or shape[0] != rows[0].shape[0]:
            raise ValueError(
                f"model.custom_encoder must return one tensor of shape ({len(rows[0])}, features)"
                f" for {len(rows[0])} observations, not {shape or type(features).__name__}."
            )
        unflattened: Tensor = features.unflatten(0, leaves[0].shape[:2])
        return unflattened


class CustomNetwork:
    """Runs a user's whole model as the built-in one is run.

    It is no module itself, so that the user's layers keep their names.
    """

    def __init__(
        self,
        module: nn.Module,
        observations: Observations,
        grids: Sequence[Grid | None],
        num_outputs: int,
    ) -> None:
        self._module = module
        self._observations = observations
        self._grids = grids
        self._num_outputs = num_outputs
        self.state_size = int(getattr(module, "state_size", 0))

    def __call__(
        self,
        leaves: Sequence[Tensor],
        first: Tensor,
        state: Tensor,
        *,
        with_values: bool,
        is_reduced: bool,
    ) -> Pass:
        with in_bfloat16(first.device, is_reduced):
            if not self.state_size:
                return self._run(leaves, state)
            steps = []
            for t in range(first.shape[0]):
                state = state.masked_fill(first[t, :, None], 0)
                steps.append(self._run([leaf[t : t + 1] for leaf in leaves], state))
                state = steps[-1].state
        return Pass(
            torch.cat([step.outputs for step in steps]),
            torch.cat([step.values for step in steps]),
            state,
            {name: torch.cat([step.losses[name] for step in steps]) for name in steps[0].losses},
        )

    def _run(self, leaves: Sequence[Tensor], state: Tensor) -> Pass:
        """Call the module once, on all rows of `leaves`."""
        shape = leaves[0].shape[:2]
        rows = _as_rows(leaves, self._grids)
        count = rows[0].shape[0]
        states = [state] if self.state_size else []
        observations = self._observations
        if observations.critic_space is None:
            returned = self._module(observations.unflatten(rows), *states)
        else:
            if len(rows) < len(observations.leaves):  # It only acts, and its values are not used.
                blanks = _blank_rows(observations, count, state.device)[len(rows) :]
                rows += [blank if blank.dtype == torch.int64 else blank.float() for blank in blanks]
            parts = observations.unflatten(rows)
            returned = self._module(parts["actor"], *states, critic_observations=parts["critic"])

        tensors = list(returned) if isinstance(returned, tuple | list) else [returned]
        losses = tensors.pop() if tensors and isinstance(tensors[-1], Mapping) else {}
        self._check(tensors, count)
        outputs, values, *states = tensors
        return Pass(
            outputs.float().reshape(*shape, -1),
            values.float().reshape(shape),
            states[0].float() if states else state,
            {name: _by_step(name, loss, shape) for name, loss in losses.items()},
        )

    def _check(self, tensors: Sequence[Any], rows: int) -> None:
        shapes = [tuple(getattr(part, "shape", ())) for part in tensors]
        outputs = (rows, self._num_outputs)
        states = [(rows, self.state_size)] if self.state_size else []
        if shapes not in ([outputs, (rows,), *states], [outputs, (rows, 1), *states]):
            names = "(outputs, values, state)" if states else "(outputs, values)"
            wanted = " and ".join(map(str, [outputs, (rows,), *states]))
            raise ValueError(
                f"model.custom_model must return {names} of shapes {wanted} for {rows}"
                f" observations, not {shapes}."
            )


def _by_step(name: Any, loss: Any, shape: torch.Size) -> Tensor:
    """Give an extra loss an entry for each step, so that invalid steps can be left out of it."""
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError(f"The name of an extra loss is one part of a metric's key, not {name!r}.")
    rows = shape[0] * shape[1]
    if not isinstance(loss, Tensor) or loss.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(
            f"The extra loss {name!r} must be a tensor with one number, or one for each of the"
            f" {rows} observations, not {tuple(getattr(loss, 'shape', ())) or repr(loss)}."
        )
    return loss.float().reshape(shape) if loss.ndim else loss.float().expand(shape)

"""Defines one policy's model: observation scaling, then the built-in or a custom network.

An observation is a list of leaves: one array for each part of a Dict or Tuple space.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.common.nested import Array

from ..config import ModelConfig
from ..envs.spaces import Observations, Space, is_image
from .distributions import distribution_for
from .inputs import Grid, grid_of, is_standardized
from .networks import DensePolicy, Inputs, Network
from .normalizers import RunningMoments


@dataclass(frozen=True)
class ModelSpec:
    """Holds everything needed to build a model, in a sampler or from a checkpoint."""

    observation_space: Space
    action_space: Space
    config: ModelConfig
    scale_observations: bool | str  # True is for `"MeanStdFilter"`. It may also be "auto".
    is_earlier: bool = False  # The policy is from release 0.1.0: it has fewer grids, and no masks.
    has_mask_in_info: bool = False

    def grids(self) -> list[Grid | None]:
        """Return the layout of each leaf that the built-in network reads with convolutions."""
        observations = Observations(self.observation_space)
        return [
            None
            if path[:1] == (MASK,) and not self.is_earlier
            else grid_of(leaf, is_earlier=self.is_earlier)
            for path, leaf in zip(observations.paths, observations.leaves, strict=True)
        ]


class Prediction(NamedTuple):
    """Holds a model's action-distribution parameters and value estimates."""

    outputs: Tensor  # [T, B, num_outputs], for the action distribution.
    values: Tensor  # [T, B]


class Model(nn.Module):
    """Maps one policy's observations to action-distribution parameters (outputs) and values."""

    def __init__(self, spec: ModelSpec, seed: int = 0, log_std: float = 0.0) -> None:
        super().__init__()
        self.spec = spec
        self.observations = Observations(spec.observation_space)
        self.distribution = distribution_for(spec.action_space)
        grids = spec.grids()
        self.grids = grids if spec.config.custom_model is None else [None] * len(grids)
        self.inputs = Inputs(self.observations.leaves, self.grids, spec.is_earlier)
        self._scaler_of = self._new_scalers()
        self.scalers = nn.ModuleDict(
            {str(index): moments for index, moments in self._scaler_of.items()}
        )
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)
            self.network = self._build_network(log_std)
        self.state_size = self.network.state_size if isinstance(self.network, Network) else 0
        self._dense_policy = DensePolicy.of(self.network)
        self._kept_tensors: list[Tensor] | None = None  # Cached at first use, on that device.

    def _new_scalers(self) -> dict[int, RunningMoments]:
        """Return running moments for each leaf that is standardized. A grid has them by channel."""
        scalers, setting = {}, self.spec.scale_observations
        for index, (leaf, grid) in enumerate(
            zip(self.observations.leaves, self.grids, strict=True)
        ):
            if setting == "auto":  # A custom model may rely on the raw values.
                is_raw = self.spec.config.custom_model or self.observations.paths[index][:1] == (
                    MASK,
                )
                is_scaled = not is_raw and is_standardized(leaf, grid)
            else:
                is_scaled = bool(setting) and isinstance(leaf, spaces.Box) and not is_image(leaf)
            if is_scaled:
                scalers[index] = RunningMoments((grid.channels,) if grid else leaf.shape or ())
        return scalers

    def _build_network(self, log_std: float) -> nn.Module:
        config, num_outputs = self.spec.config, self.distribution.num_outputs
        if config.custom_model is None:
            return Network(self.inputs, config, self.distribution, log_std)
        if isinstance(config.custom_model, nn.Module):
            return copy.deepcopy(config.custom_model)
        arguments = config.custom_model_config or {}
        network = config.custom_model(self.spec.observation_space, num_outputs, **arguments)
        if not isinstance(network, nn.Module):
            raise TypeError(f"model.custom_model must build an nn.Module, not {network!r}.")
        return network

    def forward(self, leaves: Sequence[Tensor], first: Tensor, state: Tensor) -> Prediction:
        """Return the outputs and values for T steps of B agents.

        `leaves` are [T, B, ...] and `first` is [T, B]. `state` [B, size] is the LSTM state before
        the first step.
        """
        outputs, values, _ = self.run(leaves, first, state, with_values=True)
        return Prediction(outputs, values)

    @torch.no_grad()
    def outputs(self, leaves: Sequence[Tensor], first: Tensor, state: Tensor) -> Tensor:
        """Return the outputs as `forward` does, but without values or gradients."""
        return self.run(leaves, first, state, with_values=False)[0]

    @torch.inference_mode()
    def step(self, leaves: Sequence[Array], first: Array, state: Array) -> tuple[Array, Array]:
        """Return the outputs and the next LSTM state for one step of B agents, on the CPU."""
        if self._dense_policy is not None:
            observations = self._scaled(0, torch.from_numpy(leaves[0]))
            return self._dense_policy(observations).numpy(), state
        outputs, _, new_state = self.run(
            [torch.from_numpy(leaf[None]) for leaf in leaves],
            torch.from_numpy(first[None]),
            torch.from_numpy(state),
            with_values=False,
        )
        # Without an LSTM, `new_state` wraps `state`. Passing it on would keep every step's alive.
        return outputs.detach().numpy()[0], new_state.numpy() if self.state_size else state

    def initial_state(self, num_envs: int) -> Array:
        return np.zeros((num_envs, self.state_size), np.float32)

    def run(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor, *, with_values: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scale the observations, run the network, and return (outputs, values, next state)."""
        leaves = [self._scaled(index, leaf) for index, leaf in enumerate(leaves)]
        if self.spec.config.custom_model is None:
            return self.network(leaves, first, state, with_values=with_values)  # type: ignore[no-any-return]
        returned = self.network(self.observations.unflatten([x.flatten(0, 1) for x in leaves]))
        outputs, values = self._checked(returned, rows=first.shape[0] * first.shape[1])
        return outputs.reshape(*first.shape, -1), values.reshape(first.shape), state

    def _scaled(self, index: int, leaf: Tensor) -> Tensor:
        """Bring one leaf into the form and the scale in which the network reads it."""
        if grid := self.grids[index]:  # Until here it was uint8, a quarter of the size to copy.
            leaf = grid.channels_last(leaf).to(torch.float32, copy=True)
        elif leaf.dtype == torch.uint8 and not is_image(self.observations.leaves[index]):
            leaf = leaf.float()
        if scaler := self._scaler_of.get(index):
            return scaler.forward(leaf)
        return leaf.div_(grid.divisor) if grid and grid.divisor != 1 else leaf

    def _checked(self, returned: object, rows: int) -> Sequence[Tensor]:
        """Return a custom model's (outputs, values), or raise if their shapes are wrong."""
        parts: Sequence[Any] = returned if isinstance(returned, tuple | list) else [returned]
        shapes = [tuple(getattr(part, "shape", ())) for part in parts]
        outputs = (rows, self.distribution.num_outputs)
        if shapes not in ([outputs, (rows,)], [outputs, (rows, 1)]):
            raise ValueError(
                "model.custom_model must return (outputs, values) of shapes"
                f" {outputs} and {(rows,)} for {rows} observations, not {shapes}."
            )
        return parts

    def update_scalers(
        self, leaves: Sequence[Tensor], mask: Tensor, gather: Callable[[Tensor], Tensor]
    ) -> None:
        """Add the observations that `mask` selects to the scalers' running moments."""
        for index, scaler in self._scaler_of.items():
            samples, grid = leaves[index][mask], self.grids[index]
            scaler.update(grid.channels_last(samples).flatten(0, 2) if grid else samples, gather)

    def _tensors(self) -> list[Tensor]:
        """Return the tensors of `state_dict`, which is slow and therefore cached.

        The cache is bypassed for a custom model, which may replace its tensors at any time.
        """
        if self._kept_tensors is None or self.spec.config.custom_model is not None:
            self._kept_tensors = list(self.state_dict(keep_vars=True).values())
        return self._kept_tensors

    @torch.no_grad()
    def flat_weights(self) -> Array:
        """Return parameters and buffers as one array, which Ray sends without pickling parts."""
        return torch.cat([tensor.ravel().float() for tensor in self._tensors()]).cpu().numpy()

    @torch.no_grad()
    def load_flat_weights(self, flat: Array) -> None:
        """Load parameters and buffers from an array that `flat_weights` returned."""
        tensors = self._tensors()
        parts = torch.tensor(flat).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    @torch.no_grad()
    def copy_weights(self, source: "Model") -> None:
        for tensor, source_tensor in zip(self._tensors(), source._tensors(), strict=True):
            tensor.copy_(source_tensor)

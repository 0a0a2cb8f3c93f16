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
from .networks import DensePolicy, Inputs, Network, in_bfloat16
from .normalizers import RunningMoments
from .repeated_patches import is_worth_searching

_FRAME_STRIDE = 8
_CHUNK_ENTRIES = 2**20  # Of the observations in one part of a pass without gradients on the CPU.


@dataclass(frozen=True)
class ModelSpec:
    """Holds everything needed to build a model, in a sampler or from a checkpoint."""

    observation_space: Space
    action_space: Space
    config: ModelConfig
    scale_observations: bool | str  # True is for `"MeanStdFilter"`. Or "auto", or "pixels".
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
        self.spec, self.precision = spec, "float32"  # That of the hidden layers.
        # Whether equal patches of frames are convolved once. Such a pass cannot be exported.
        self.skips_repeated_patches = False
        self.device, self._is_on_cpu = torch.device("cpu"), True  # Where `step` runs.
        self.observations = Observations(spec.observation_space)
        self.distribution = distribution_for(spec.action_space)
        grids = spec.grids()
        # Without "auto" or "PixelFilter", a custom model gets its grids as they are.
        scales_grids = spec.config.custom_model is None or isinstance(spec.scale_observations, str)
        self.grids = grids if scales_grids else [None] * len(grids)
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
            if setting == "pixels" and grid and grid.is_frame:
                scalers[index] = RunningMoments((*grid.sides, grid.channels))
                scalers[index].variance.fill_(grid.divisor**2)  # Until its first update.
                continue
            if isinstance(setting, str):
                is_mask = self.observations.paths[index][:1] == (MASK,)
                is_scaled = not is_mask and is_standardized(leaf, grid)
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
        return Prediction(*self._in_parts(leaves, first, state, with_values=True))

    @torch.no_grad()
    def outputs(self, leaves: Sequence[Tensor], first: Tensor, state: Tensor) -> Tensor:
        """Return the outputs as `forward` does, but without values or gradients."""
        return self._in_parts(leaves, first, state, with_values=False)[0]

    def _in_parts(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor, *, with_values: bool
    ) -> tuple[Tensor, Tensor]:
        """Run a large pass without gradients a few steps at a time, so that it stays in cache."""
        rows = max(_CHUNK_ENTRIES * len(first) // max(sum(x.numel() for x in leaves), 1), 1)
        if rows >= len(first) or torch.is_grad_enabled() or self.state_size or not first.is_cpu:
            return self.run(leaves, first, state, with_values=with_values)[:2]
        parts = [
            self.run(part, flags, state, with_values=with_values)
            for *part, flags in zip(*(x.split(rows) for x in (*leaves, first)), strict=True)
        ]
        outputs, values, _ = zip(*parts, strict=True)
        return torch.cat(outputs), torch.cat(values) if with_values else values[0]

    def for_acting(self, device: torch.device, precision: str) -> "Model":
        """Prepare this model for `step` alone. Its weights need no master copy in float32."""
        self.device, self._is_on_cpu, self.precision = device, device.type == "cpu", precision
        self.skips_repeated_patches = True
        if precision == "bfloat16" and isinstance(self.network, Network):
            self._dense_policy = None
            for torso in filter(None, (self.network.torso, self.network.value_torso)):
                nn.ModuleList([torso.encoders, torso.dense]).bfloat16()
        self.to(device).eval()
        self._dense_policy = self._dense_policy and DensePolicy.of(self.network)
        return self

    @torch.inference_mode()
    def step(self, leaves: Sequence[Array], first: Array, state: Array) -> tuple[Array, Array]:
        """Return the outputs and the next LSTM state for one step of B agents."""
        if self._dense_policy is not None:
            observations = self._scaled(0, self._on_device(leaves[0]))
            return self._on_host(self._dense_policy(observations)), state
        outputs, _, new_state = self.run(
            [self._on_device(leaf[None]) for leaf in leaves],
            self._on_device(first[None]),
            self._on_device(state),
            with_values=False,
        )
        if not self.state_size:  # `new_state` wraps `state`, and would keep every step's alive.
            return self._on_host(outputs[0]), state
        both = self._on_host(torch.cat([outputs[0], new_state], -1))  # In one transfer.
        return both[:, : -self.state_size], both[:, -self.state_size :]

    def _on_device(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._is_on_cpu else tensor.to(self.device, non_blocking=True)

    def _on_host(self, tensor: Tensor) -> Array:
        return (tensor if self._is_on_cpu else tensor.cpu()).numpy(force=True)

    def initial_state(self, num_envs: int) -> Array:
        return np.zeros((num_envs, self.state_size), np.float32)

    def run(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor, *, with_values: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scale the observations, run the network, and return (outputs, values, next state)."""
        leaves = [self._scaled(index, leaf) for index, leaf in enumerate(leaves)]
        is_reduced = self.precision == "bfloat16"
        if self.spec.config.custom_model is None:
            options = {"with_values": with_values, "is_reduced": is_reduced}
            return self.network(leaves, first, state, **options)  # type: ignore[no-any-return]
        grids = zip(self.grids, leaves, strict=True)
        leaves = [grid.as_given(leaf) if grid else leaf for grid, leaf in grids]
        with in_bfloat16(first.device, is_reduced):
            returned = self.network(self.observations.unflatten([x.flatten(0, 1) for x in leaves]))
        outputs, values = self._checked(returned, rows=first.shape[0] * first.shape[1])
        outputs, values = (x.float() if is_reduced else x for x in (outputs, values))
        return outputs.reshape(*first.shape, -1), values.reshape(first.shape), state

    def _scaled(self, index: int, leaf: Tensor) -> Tensor:
        """Bring one leaf into the form and the scale in which the network reads it."""
        grid, scaler = self.grids[index], self._scaler_of.get(index)
        if grid and not scaler:  # Until here it was uint8, a quarter of the size to copy.
            if self.spec.config.custom_model is not None:
                return grid.as_floats(leaf)
            if self.precision == "bfloat16":
                return grid.as_floats(leaf, torch.bfloat16)
            is_raw = self.skips_repeated_patches and grid.is_frame and is_worth_searching(leaf)
            return leaf if is_raw else grid.as_floats(leaf)
        if grid:
            leaf = grid.channels_last(leaf).float()
        elif leaf.dtype == torch.uint8 and not is_image(self.observations.leaves[index]):
            leaf = leaf.float()
        return scaler.forward(leaf) if scaler else leaf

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
            grid, leaf, kept = self.grids[index], leaves[index], mask
            if grid and scaler.mean.ndim > 1:  # By pixel. Frames in a row are nearly the same.
                leaf, kept = leaf[::_FRAME_STRIDE], mask[::_FRAME_STRIDE]
            scaler.update(grid.channels_last(leaf) if grid else leaf, gather, kept)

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
        parts = torch.tensor(flat).to(self.device).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    @torch.no_grad()
    def copy_weights(self, source: "Model") -> None:
        for tensor, source_tensor in zip(self._tensors(), source._tensors(), strict=True):
            tensor.copy_(source_tensor)

"""Defines the built-in network: an encoder per leaf, dense layers, and an optional LSTM.

A leaf is one array of an observation, such as one entry of a Dict space.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ..config import ModelConfig
from ..envs.spaces import Space
from ..settings import ConfigError
from . import lstm, repeated_patches
from .distributions import Distribution
from .inputs import Grid

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "linear": nn.Identity,
}
_BOUNDED = "the default"
_ATARI_FILTERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015; needs 36 pixels a side.


class Inputs(NamedTuple):
    """The leaves that a network reads, each with its layout if it is a grid."""

    leaves: Sequence[Space]
    grids: Sequence[Grid | None]
    is_earlier: bool  # The default sizes are those of release 0.1.0.


def activation_name(inputs: Inputs, config: ModelConfig) -> str:
    """Return the configured activation, or else the default for these inputs."""
    default = "relu" if any(inputs.grids) else "tanh" if inputs.is_earlier else _BOUNDED
    return config.fcnet_activation or default


def _activation(name: str, size: int, head: str, *, is_last: bool) -> list[nn.Module]:
    """Return what follows a dense layer of `size` units, in the torso that `head` reads.

    The default for vectors is ELU, with a bound on the last layer. Without one, a critic can
    bootstrap from its own extrapolation until it diverges, and a policy can jump on rare inputs.
    """
    if name != _BOUNDED:
        return [_ACTIVATIONS[name]()]
    if not is_last:
        return [nn.ELU()]
    return [nn.LayerNorm(size), nn.ELU()] if head == "value" else [nn.Tanh()]


class Network(nn.Module):
    """Maps observations [T, B, ...] to the distribution's outputs [T, B, ...] and values [T, B]."""

    def __init__(
        self, inputs: Inputs, config: ModelConfig, distribution: Distribution, log_std: float
    ) -> None:
        super().__init__()
        shared = config.vf_share_layers
        shared = any(inputs.grids) if shared is None else shared
        self.torso = Torso(inputs, config, "policy")
        self.value_torso = None if shared else Torso(inputs, config, "value")
        self.state_size = self.torso.state_size * (1 if shared else 2)
        # A Gaussian's standard deviation does not depend on the observation.
        log_stds = distribution.num_log_stds
        self.log_std = nn.Parameter(torch.full((log_stds,), float(log_std))) if log_stds else None
        head_size = distribution.num_outputs - log_stds
        self.policy_head = _initialized(nn.Linear(self.torso.size, head_size), gain=0.01)
        self.value_head = _initialized(nn.Linear(self.torso.size, 1), gain=1.0)

    def forward(
        self,
        leaves: Sequence[Tensor],
        first: Tensor,
        state: Tensor,
        *,
        with_values: bool,
        is_reduced: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the outputs, the values (None unless `with_values`) and the state from `Torso`."""
        size = self.torso.state_size
        features, new_state = self.torso(
            leaves, first, state[:, :size] if size else state, is_reduced
        )
        outputs = _with_log_std(self.policy_head(features), self.log_std)
        # The value torso's LSTM must see every step, even when no values are wanted.
        if self.value_torso is not None and (with_values or size):
            features, value_state = self.value_torso(leaves, first, state[:, size:], is_reduced)
            new_state = torch.cat([new_state, value_state], -1)
        return outputs, self.value_head(features).squeeze(-1) if with_values else None, new_state


class DensePolicy:
    """Computes the outputs of a `Network` that is only dense layers on one vector, but faster.

    It shares the network's weights and skips the module calls, which take longer than the
    arithmetic on the few rows of one step.
    """

    def __init__(self, network: Network) -> None:
        layers: list[Any] = list(network.torso.dense)
        self._hidden = [
            (linear.weight, linear.bias, activation.forward)
            for linear, activation in zip(layers[::2], layers[1::2], strict=True)
        ]
        self._head: Any = network.policy_head.weight, network.policy_head.bias
        self._log_std = network.log_std

    @classmethod
    def of(cls, network: nn.Module) -> "DensePolicy | None":
        """Return the fast path for `network`, or None if the network does not qualify."""
        if not isinstance(network, Network) or network.state_size:
            return None
        return cls(network) if list(map(type, network.torso.encoders)) == [Flat] else None

    def __call__(self, observations: Tensor) -> Tensor:
        """Map observations [B, ...] to outputs [B, num_outputs]."""
        x = observations if observations.ndim == 2 else observations.reshape(len(observations), -1)
        for weight, bias, activate in self._hidden:
            x = activate(nn.functional.linear(x, weight, bias))
        return _with_log_std(nn.functional.linear(x, *self._head), self._log_std)


def _with_log_std(outputs: Tensor, log_std: Tensor | None) -> Tensor:
    """Append a Gaussian's log standard deviations to `outputs`, if there are any."""
    if log_std is None:
        return outputs
    return torch.cat([outputs, log_std + outputs.new_zeros(*outputs.shape[:-1], 1)], -1)


class Torso(nn.Module):
    """Turns observations into the features that the policy head or the value head reads."""

    def __init__(self, inputs: Inputs, config: ModelConfig, head: str) -> None:
        super().__init__()
        grids = [grid for grid in inputs.grids if grid]
        if config.conv_filters is not None and not grids:
            message = "model.conv_filters needs an image or a grid among the observations."
            raise ConfigError(message, ("model", "conv_filters"))
        activation, hiddens = activation_name(inputs, config), config.fcnet_hiddens
        if hiddens is None:
            is_wide = inputs.is_earlier or any(grid.is_frame for grid in grids)
            hiddens = (64, 64) if not grids else (512,) if is_wide else (128,)

        encoders = [
            Convolutions(grid, config.conv_filters, is_earlier=inputs.is_earlier)
            if grid
            else _encoder(leaf)
            for leaf, grid in zip(inputs.leaves, inputs.grids, strict=True)
        ]
        self.encoders = nn.ModuleList(encoders)
        self.size = sum(encoder.size for encoder in encoders)
        self.dense = nn.Sequential()
        for depth, size in enumerate(hiddens, 1):
            after = _activation(activation, size, head, is_last=depth == len(hiddens))
            self.dense.extend(nn.Sequential(_initialized(nn.Linear(self.size, size)), *after))
            self.size = size
        self.lstm = nn.LSTMCell(self.size, config.lstm_cell_size) if config.use_lstm else None
        self.size = config.lstm_cell_size if config.use_lstm else self.size
        self.state_size = 2 * self.size if config.use_lstm else 0

    def forward(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor, is_reduced: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the features [T, B, size] in float32, and the LSTM's state after a single step.

        `first` [T, B] marks the observations that begin an episode, where the state is cleared.
        Nobody goes on from several steps, so then `state` is returned as it came. With
        `is_reduced`, the layers before the LSTM compute in bfloat16.
        """
        with in_bfloat16(first.device, is_reduced):
            encoded = [encode(leaf) for encode, leaf in zip(self.encoders, leaves, strict=True)]
            features = self.dense(encoded[0] if len(encoded) == 1 else torch.cat(encoded, -1))
        features = features.float() if is_reduced else features
        if self.lstm is None:
            return features, state
        if features.shape[0] > 1:
            return lstm.over_episodes(self.lstm, features, first, state), state
        # Multiplying by 0 would carry a NaN into every later episode.
        hidden, cell = self.lstm(features[0], state.masked_fill(first[0, :, None], 0).chunk(2, -1))
        return hidden[None], torch.cat([hidden, cell], -1)


def in_bfloat16(device: torch.device, is_enabled: bool) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if is_enabled else nullcontext()


class Flat(nn.Module):
    """Flattens a leaf into a vector."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.size = math.prod(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 3 else x.reshape(*x.shape[:2], self.size)


class OneHot(nn.Module):
    """Encodes a Discrete or MultiDiscrete leaf as concatenated one-hot vectors."""

    offsets: Tensor

    def __init__(self, sizes: Sequence[int], starts: Sequence[int]) -> None:
        super().__init__()
        self.size = sum(sizes)
        offsets = torch.tensor(np.cumsum(sizes) - sizes - starts)
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        indices = x.reshape(*x.shape[:2], -1) + self.offsets
        return torch.zeros(*x.shape[:2], self.size, device=x.device).scatter_(-1, indices, 1.0)


class Convolutions(nn.Module):
    """Encodes a grid, which comes as floats with its channels last, or as raw uint8 frames."""

    def __init__(
        self, grid: Grid, filters: Sequence[Sequence[Any]] | None, *, is_earlier: bool
    ) -> None:
        super().__init__()
        channels, sides, padding = grid.channels, list(grid.sides), 0
        if filters is None and not grid.is_frame:
            is_deep = min(sides) >= (7 if is_earlier else 13)
            filters = ((16, min(3, *sides), 1), (32, 3, 2))[: 1 + is_deep]
            padding = int(not is_earlier)  # A stride would drop the last row of some boards.
        self.layers, self._grid = nn.Sequential(), grid
        for out, kernel, stride, *is_same in _ATARI_FILTERS if filters is None else filters:
            if is_same:  # Pad so that only the stride shrinks the sides.
                rows, columns = (max((-side % stride) + kernel - stride, 0) for side in sides)
                left, top = columns // 2, rows // 2
                self.layers.append(nn.ZeroPad2d((left, columns - left, top, rows - top)))
                sides = [sides[0] + rows, sides[1] + columns]
            if min(sides) < kernel:
                message = f"model.conv_filters leave nothing of an image of shape {grid.shape}."
                raise ConfigError(message, ("model", "conv_filters"))
            pad = padding if stride > 1 else 0
            layer = _initialized(nn.Conv2d(channels, out, kernel, stride, pad))
            self.layers.extend(nn.Sequential(layer, nn.ReLU(inplace=True)))
            channels, sides = out, [(side + 2 * pad - kernel) // stride + 1 for side in sides]
        self.size = channels * math.prod(sides)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            features = repeated_patches.convolve(self.layers, x.flatten(0, 1), self._grid)
        else:
            features = self.layers(x.flatten(0, 1).permute(0, 3, 1, 2))
        return features.reshape(*x.shape[:2], self.size)


def _encoder(leaf: Space) -> Flat | OneHot:
    if isinstance(leaf, spaces.Discrete):
        return OneHot([int(leaf.n)], [int(leaf.start)])
    if isinstance(leaf, spaces.MultiDiscrete):
        return OneHot(leaf.nvec.ravel().tolist(), leaf.start.ravel().tolist())
    return Flat(leaf.shape or ())


def _initialized(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Give `layer` orthogonal weights and a zero bias, and return it."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer

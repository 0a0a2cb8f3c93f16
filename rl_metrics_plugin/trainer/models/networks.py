"""Defines the built-in network: an encoder per leaf, dense layers, and an optional LSTM.

A leaf is one array of an observation, such as one entry of a Dict space.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ..config import ModelConfig
from ..envs.spaces import Space, is_image
from ..settings import ConfigError

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
_ATARI_FILTERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015; needs 36 pixels a side.


def activation_name(leaves: Sequence[Space], config: ModelConfig) -> str:
    """Return the configured activation, or by default ReLU with images and tanh without."""
    return config.fcnet_activation or ("relu" if any(map(is_image, leaves)) else "tanh")


class Network(nn.Module):
    """Maps observations [T, B, ...] to the distribution's outputs [T, B, ...] and values [T, B]."""

    def __init__(
        self, leaves: Sequence[Space], num_outputs: int, config: ModelConfig, *, gaussian: bool
    ) -> None:
        super().__init__()
        shared = config.vf_share_layers
        shared = any(map(is_image, leaves)) if shared is None else shared
        self.torso = Torso(leaves, config)
        self.value_torso = None if shared else Torso(leaves, config)
        self.state_size = self.torso.state_size * (1 if shared else 2)
        # A Gaussian's standard deviation does not depend on the observation.
        self.log_std = nn.Parameter(torch.zeros(num_outputs // 2)) if gaussian else None
        head_size = num_outputs // 2 if gaussian else num_outputs
        self.policy_head = _initialized(nn.Linear(self.torso.size, head_size), gain=0.01)
        self.value_head = _initialized(nn.Linear(self.torso.size, 1), gain=1.0)

    def forward(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor, *, with_values: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the outputs, the values (None unless `with_values`) and the next LSTM state."""
        size = self.torso.state_size
        features, new_state = self.torso(leaves, first, state[:, :size] if size else state)
        outputs = _with_log_std(self.policy_head(features), self.log_std)
        # The value torso's LSTM must see every step, even when no values are wanted.
        if self.value_torso is not None and (with_values or size):
            features, value_state = self.value_torso(leaves, first, state[:, size:])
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
    return outputs if log_std is None else torch.cat([outputs, log_std.expand_as(outputs)], -1)


class Torso(nn.Module):
    """Turns observations into the features that the policy head or the value head reads."""

    def __init__(self, leaves: Sequence[Space], config: ModelConfig) -> None:
        super().__init__()
        has_images = any(map(is_image, leaves))
        if config.conv_filters is not None and not has_images:
            message = "model.conv_filters needs an image: a uint8 Box with three dimensions."
            raise ConfigError(message, ("model", "conv_filters"))
        activation = _ACTIVATIONS[activation_name(leaves, config)]
        hiddens = config.fcnet_hiddens
        hiddens = ((512,) if has_images else (64, 64)) if hiddens is None else hiddens

        encoders = [_encoder(leaf, config) for leaf in leaves]
        self.encoders = nn.ModuleList(encoders)
        self.size = sum(encoder.size for encoder in encoders)
        self.dense = nn.Sequential()
        for size in hiddens:
            self.dense.extend(nn.Sequential(_initialized(nn.Linear(self.size, size)), activation()))
            self.size = size
        self.lstm = nn.LSTMCell(self.size, config.lstm_cell_size) if config.use_lstm else None
        self.size = config.lstm_cell_size if config.use_lstm else self.size
        self.state_size = 2 * self.size if config.use_lstm else 0

    def forward(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the features [T, B, size] and the next LSTM state.

        `first` [T, B] marks the observations that begin an episode, where the state is cleared.
        """
        encoded = [encode(leaf) for encode, leaf in zip(self.encoders, leaves, strict=True)]
        features = self.dense(encoded[0] if len(encoded) == 1 else torch.cat(encoded, -1))
        if self.lstm is None:
            return features, state
        hidden, cell = state.chunk(2, -1)
        outputs = []
        for x, keep in zip(features, (~first[..., None]).float(), strict=True):
            hidden, cell = self.lstm(x, (hidden * keep, cell * keep))
            outputs.append(hidden)
        return torch.stack(outputs), torch.cat([hidden, cell], -1)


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
    """Encodes an image. The shorter of the image's first and last axis is taken as the channels."""

    def __init__(self, shape: tuple[int, ...], filters: Sequence[Sequence[int]] | None) -> None:
        super().__init__()
        self._channels_last = shape[2] <= shape[0]
        channels, *sides = (shape[2], *shape[:2]) if self._channels_last else shape
        if filters is None:
            kernel = min(3, *sides)
            small = ((16, kernel, 1), (32, 3, 2)) if min(sides) >= 7 else ((16, kernel, 1),)
            filters = _ATARI_FILTERS if min(sides) >= 36 else small
        self.layers = nn.Sequential()
        for out, kernel, stride in filters:
            if min(sides) < kernel:
                message = f"model.conv_filters leave nothing of an image of shape {shape}."
                raise ConfigError(message, ("model", "conv_filters"))
            layer = _initialized(nn.Conv2d(channels, out, kernel, stride))
            self.layers.extend(nn.Sequential(layer, nn.ReLU(inplace=True)))
            channels, sides = out, [(side - kernel) // stride + 1 for side in sides]
        self.size = channels * math.prod(sides)

    def forward(self, x: Tensor) -> Tensor:
        images = x.flatten(0, 1)  # Still uint8, so the copy to a GPU was a quarter the size.
        # With the channels last in memory, convolutions on a CPU take 40% less time.
        images = images if self._channels_last else torch.stack(images.unbind(1), -1)
        features: Tensor = self.layers(images.permute(0, 3, 1, 2).float().div_(255))
        return features.reshape(*x.shape[:2], self.size)


def _encoder(leaf: Space, config: ModelConfig) -> Flat | OneHot | Convolutions:
    if isinstance(leaf, spaces.Discrete):
        return OneHot([int(leaf.n)], [int(leaf.start)])
    if isinstance(leaf, spaces.MultiDiscrete):
        return OneHot(leaf.nvec.ravel().tolist(), leaf.start.ravel().tolist())
    shape = leaf.shape or ()
    return Convolutions(shape, config.conv_filters) if is_image(leaf) else Flat(shape)


def _initialized(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Give `layer` orthogonal weights and a zero bias, and return it."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer

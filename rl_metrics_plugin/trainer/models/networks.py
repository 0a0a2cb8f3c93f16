"""Defines the built-in network: an encoder per leaf, dense layers, and an optional LSTM.

A leaf is one array of an observation, such as one entry of a Dict space.
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.trainer.config import ConfigError
from rl_metrics_plugin.trainer.envs.spaces import Observations, Space
from rl_metrics_plugin.trainer.models import repeated_patches
from rl_metrics_plugin.trainer.models.architecture import (
    BOUNDED_ELU,
    Architecture,
    Convolution,
    Grid,
)
from rl_metrics_plugin.trainer.models.distributions import Distribution

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "linear": nn.Identity,
}

_CLOSED = -1e4  # A gate's sigmoid is exactly 0 there, and so is its slope.


def _activation(name: str, size: int, head: str, *, is_last: bool) -> list[nn.Module]:
    """Return what follows a dense layer of `size` units, in the torso that `head` reads.

    The default for vectors is ELU, with a bound on the last layer. Without one, a critic can
    bootstrap from its own extrapolation until it diverges, and a policy can jump on rare inputs.
    """
    if name != BOUNDED_ELU:
        return [_ACTIVATIONS[name]()]
    if not is_last:
        return [nn.ELU()]
    return [nn.LayerNorm(size), nn.ELU()] if head == "value" else [nn.Tanh()]


class RecurrentNetwork(Protocol):
    """What a model runs, built-in or custom. One with no memory has a `state_size` of 0."""

    state_size: int

    def __call__(
        self,
        leaves: Sequence[Tensor],
        first: Tensor,
        state: Tensor,
        *,
        with_values: bool,
        is_reduced: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs [T, B, ...], the values [T, B] and the next state.

        `leaves` are [T, B, ...], and `first` [T, B] marks those that begin an episode. `state`
        [B, state_size] precedes step 0. With `is_reduced`, hidden layers compute in bfloat16.
        """


class CustomNetwork:
    """Gives a user's module, which maps a batch of observations to outputs and values, that form.

    It is no module itself, so that the user's layers keep their names.
    """

    state_size = 0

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

    def __call__(
        self,
        leaves: Sequence[Tensor],
        first: Tensor,
        state: Tensor,
        *,
        with_values: bool,
        is_reduced: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        pairs = zip(self._grids, leaves, strict=True)
        rows = [(grid.as_given(leaf) if grid else leaf).flatten(0, 1) for grid, leaf in pairs]
        with in_bfloat16(first.device, is_reduced):
            returned = self._module(self._observations.unflatten(rows))
        outputs, values = self._checked(returned, rows=first.shape[0] * first.shape[1])
        if is_reduced:
            outputs = outputs.float()
            values = values.float()
        return outputs.reshape(*first.shape, -1), values.reshape(first.shape), state

    def _checked(self, returned: object, rows: int) -> Sequence[Tensor]:
        """Return a custom model's (outputs, values), or raise if their shapes are wrong."""
        parts: Sequence[Any] = returned if isinstance(returned, tuple | list) else [returned]
        shapes = [tuple(getattr(part, "shape", ())) for part in parts]
        outputs = (rows, self._num_outputs)
        if shapes not in ([outputs, (rows,)], [outputs, (rows, 1)]):
            raise ValueError(
                "model.custom_model must return (outputs, values) of shapes"
                f" {outputs} and {(rows,)} for {rows} observations, not {shapes}."
            )
        return parts


class Network(nn.Module):
    """Maps observations [T, B, ...] to the distribution's outputs [T, B, ...] and values [T, B]."""

    def __init__(
        self,
        leaves: Sequence[Space],
        architecture: Architecture,
        distribution: Distribution,
        log_std: float,
    ) -> None:
        super().__init__()
        shared = architecture.shares_torso
        self.torso = Torso(leaves, architecture, "policy")
        self.value_torso = None if shared else Torso(leaves, architecture, "value")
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

    def __init__(self, leaves: Sequence[Space], architecture: Architecture, head: str) -> None:
        super().__init__()
        activation = architecture.activation
        hiddens = architecture.hiddens
        parts = zip(leaves, architecture.grids, architecture.convolutions, strict=True)
        encoders = [
            Convolutions(grid, layers) if grid else _encoder(leaf) for leaf, grid, layers in parts
        ]
        self.encoders = nn.ModuleList(encoders)
        self.size = sum(encoder.size for encoder in encoders)
        self.dense = nn.Sequential()
        for depth, size in enumerate(hiddens, 1):
            after = _activation(activation, size, head, is_last=depth == len(hiddens))
            self.dense.extend(nn.Sequential(_initialized(nn.Linear(self.size, size)), *after))
            self.size = size
        lstm_size = architecture.lstm_size
        self.lstm = nn.LSTMCell(self.size, lstm_size) if lstm_size else None
        self.size = lstm_size or self.size
        self.state_size = 2 * lstm_size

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
            return over_episodes(self.lstm, features, first, state), state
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

    def __init__(self, grid: Grid, layers: Sequence[Convolution]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        self._grid = grid
        channels = grid.channels
        sides = list(grid.sides)
        for out, kernel, stride, padding in layers:
            if padding == "same":  # Pad so that only the stride shrinks the sides.
                rows, columns = (max((-side % stride) + kernel - stride, 0) for side in sides)
                left = columns // 2
                top = rows // 2
                self.layers.append(nn.ZeroPad2d((left, columns - left, top, rows - top)))
                sides = [sides[0] + rows, sides[1] + columns]
            if min(sides) < kernel:
                message = f"model.conv_filters leave nothing of an image of shape {grid.shape}."
                raise ConfigError(message, ("model", "conv_filters"))
            pad = padding if isinstance(padding, int) else 0
            layer = _initialized(nn.Conv2d(channels, out, kernel, stride, pad))
            self.layers.extend(nn.Sequential(layer, nn.ReLU(inplace=True)))
            channels = out
            sides = [(side + 2 * pad - kernel) // stride + 1 for side in sides]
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


def over_episodes(cell: nn.LSTMCell, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
    """Return the outputs [T, B, size] that a loop over `cell` would give.

    `first` [T, B] marks the steps that begin an episode. `state` [B, 2 * size] precedes step 0.
    """
    (steps, columns, width) = inputs.shape
    size = cell.hidden_size
    # Multiplying by 0 would carry a NaN from an earlier fragment into the new episode.
    hidden, memory = (
        part[None].contiguous() for part in state.masked_fill(first[0, :, None], 0).chunk(2, -1)
    )
    inserted = torch.cat([torch.zeros_like(first[:1]), first[1:]]).cumsum(0)
    # On a GPU, reading the count would cost more than the rows that are too many.
    rows = steps + (int(inserted[-1].max()) if inputs.is_cpu and columns else steps - 1)
    times, places = (torch.arange(n, device=inputs.device) for n in (steps, columns))
    places = ((times[:, None] + inserted) * columns + places).flatten()

    clearing = nn.functional.pad(inputs.new_zeros(rows * columns, width), (0, 1), value=1.0)
    spread = clearing.index_copy(0, places, nn.functional.pad(inputs.flatten(0, 1), (0, 1)))
    # PyTorch orders the gates as input, forget, cell, output.
    closing = nn.functional.pad(inputs.new_full((2 * size, 1), _CLOSED), (0, 0, 0, 2 * size))
    weights = [torch.cat([cell.weight_ih, closing], 1), cell.weight_hh, cell.bias_ih, cell.bias_hh]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights")  # cuDNN copies these small ones.
        outputs, _, _ = torch.lstm(
            spread.unflatten(0, (rows, columns)),
            (hidden, memory),
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=False,
        )
    picked: Tensor = outputs.flatten(0, 1).index_select(0, places)
    return picked.reshape(steps, columns, size)

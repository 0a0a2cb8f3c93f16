"""Defines the built-in network: an encoder per leaf, dense layers, and an optional LSTM.

A leaf is one array of an observation, such as one entry of a Dict space.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_metrics_plugin.trainer.envs.sequences import PaddedSequence
from rl_metrics_plugin.trainer.envs.spaces import Observations
from rl_metrics_plugin.trainer.models.architecture import BOUNDED_ELU, Architecture
from rl_metrics_plugin.trainer.models.custom import CustomEncoder
from rl_metrics_plugin.trainer.models.distributions import Distribution
from rl_metrics_plugin.trainer.models.encoders import (
    Convolutions,
    Flat,
    OneHot,
    SetEncoder,
    in_bfloat16,
    initialized,
    vector_encoder,
)

NewEncoder = Callable[[], CustomEncoder] | None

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
    elu = nn.ELU(inplace=True)  # Its backward pass then needs no second exponential.
    if not is_last:
        return [elu]
    return [nn.LayerNorm(size), elu] if head == "value" else [nn.Tanh()]


class Network(nn.Module):
    """Maps observations [T, B, ...] to the distribution's outputs [T, B, ...] and values [T, B]."""

    def __init__(
        self,
        observations: Observations,
        architecture: Architecture,
        distribution: Distribution,
        log_std: float,
        new_encoder: NewEncoder = None,
    ) -> None:
        super().__init__()
        shared = architecture.shares_torso
        self.torso = Torso(observations, architecture, "policy", new_encoder)
        self.value_torso = (
            None if shared else Torso(observations, architecture, "value", new_encoder)
        )
        self._num_leaves = len(observations.leaves)
        self.state_size = self.torso.state_size * (1 if shared else 2)
        # A Gaussian's standard deviation does not depend on the observation.
        log_stds = distribution.num_log_stds
        self.log_std = nn.Parameter(torch.full((log_stds,), float(log_std))) if log_stds else None
        head_size = distribution.num_outputs - log_stds
        self.policy_head = initialized(nn.Linear(self.torso.size, head_size), gain=0.01)
        self.value_head = initialized(nn.Linear(self.torso.size, 1), gain=1.0)

    def forward(
        self,
        leaves: Sequence[Tensor],
        first: Tensor,
        state: Tensor,
        *,
        with_values: bool,
        is_reduced: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the outputs, the values (None unless `with_values`) and the state from `Torso`.

        Without `with_values`, the leaves that only the critic sees may be missing.
        """
        size = self.torso.state_size
        features, new_state = self.torso(
            leaves, first, state[:, :size] if size else state, is_reduced
        )
        outputs = with_log_std(self.policy_head(features), self.log_std).unflatten(0, first.shape)
        # The value torso's LSTM must see every step, even when no values are wanted.
        if self.value_torso is not None and (with_values or size):
            value_state = state[:, size:]
            if len(leaves) == self._num_leaves:
                features, value_state = self.value_torso(leaves, first, value_state, is_reduced)
            new_state = torch.cat([new_state, value_state], -1) if size else state
        values = self.value_head(features).reshape(first.shape) if with_values else None
        return outputs, values, new_state


def with_log_std(outputs: Tensor, log_std: Tensor | None) -> Tensor:
    """Append a Gaussian's log standard deviations to `outputs`, if there are any."""
    if log_std is None:
        return outputs
    return torch.cat([outputs, log_std + outputs.new_zeros(*outputs.shape[:-1], 1)], -1)


class Torso(nn.Module):
    """Turns observations into the features that the policy head or the value head reads."""

    def __init__(
        self,
        observations: Observations,
        architecture: Architecture,
        head: str,
        new_encoder: NewEncoder,
    ) -> None:
        super().__init__()
        activation = architecture.activation
        hiddens = architecture.hiddens
        # A custom encoder reads all leaves of the policy, and the built-in ones any others.
        self.custom_encoder = new_encoder() if new_encoder else None
        self._built_in = slice(
            observations.num_policy_leaves if new_encoder else 0,
            observations.num_policy_leaves if head == "policy" else len(observations.leaves),
        )
        parts = list(
            zip(observations.leaves, architecture.grids, architecture.convolutions, strict=True)
        )
        encoders = _encoders_for(parts[self._built_in])
        self.encoders = nn.ModuleList(encoders)
        self.size = sum(encoder.size for encoder in filter(None, [self.custom_encoder, *encoders]))
        self.dense = nn.Sequential()
        for depth, size in enumerate(hiddens, 1):
            after = _activation(activation, size, head, is_last=depth == len(hiddens))
            self.dense.extend(nn.Sequential(initialized(nn.Linear(self.size, size)), *after))
            self.size = size
        lstm_size = architecture.lstm_size
        self.lstm = nn.LSTMCell(self.size, lstm_size) if lstm_size else None
        self.size = lstm_size or self.size
        self.state_size = 2 * lstm_size

    def forward(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor, is_reduced: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the features [T * B, size] in float32, and the LSTM's state after a single step.

        `first` [T, B] marks the observations that begin an episode, where the state is cleared.
        Nobody goes on from several steps, so then `state` is returned as it came. With
        `is_reduced`, the layers before the LSTM compute in bfloat16.
        """
        with in_bfloat16(first.device, is_reduced):
            encoded = self._encode(leaves)
            joined = encoded[0] if len(encoded) == 1 else torch.cat(encoded, -1)
            features = self.dense(joined.flatten(0, 1))  # Or each layer would reshape twice.
        features = features.float() if is_reduced else features
        if self.lstm is None:
            return features, state
        if first.shape[0] > 1:
            by_step = features.unflatten(0, first.shape)
            return over_episodes(self.lstm, by_step, first, state).flatten(0, 1), state
        # Multiplying by 0 would carry a NaN into every later episode.
        hidden, cell = self.lstm(features, state.masked_fill(first[0, :, None], 0).chunk(2, -1))
        return hidden, torch.cat([hidden, cell], -1)

    def _encode(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        encoded = [self.custom_encoder(leaves)] if self.custom_encoder else []
        vectors = []
        sets = []
        for encoder, leaf in zip(self.encoders, leaves[self._built_in], strict=True):
            if isinstance(encoder, SetEncoder):
                sets.append((encoder, leaf))
                continue
            encoded.append(encoder(leaf))
            if isinstance(encoder, Flat | OneHot):
                vectors.append(encoded[-1])
        return encoded + [encoder(leaf, vectors) for encoder, leaf in sets]


def _encoders_for(parts: Sequence[tuple[Any, Any, Any]]) -> list[Any]:
    """Return an encoder for each leaf, given with its layout as a grid and its convolutions."""
    vectors = [leaf for leaf, grid, _ in parts if not (grid or isinstance(leaf, PaddedSequence))]
    context_size = sum(vector_encoder(leaf).size for leaf in vectors)
    encoders: list[nn.Module] = []
    for leaf, grid, convolutions in parts:
        if grid:
            encoders.append(Convolutions(grid, convolutions))
        elif isinstance(leaf, PaddedSequence):
            encoders.append(SetEncoder(leaf, context_size))
        else:
            encoders.append(vector_encoder(leaf))
    return encoders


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

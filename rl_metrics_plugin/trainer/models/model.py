"""One policy's model: observation scaling, then the built-in network or the user's own."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.common.nested import Array

from ..config import ModelConfig
from ..envs.spaces import Observations, Space, is_image
from .distributions import Gaussian, distribution_for
from .networks import DensePolicy, Network
from .normalizers import RunningMoments


@dataclass(frozen=True)
class ModelSpec:
    """All that it takes to build a model, in a sampler or from a checkpoint."""

    observation_space: Space
    action_space: Space
    config: ModelConfig
    scale_observations: bool


class Prediction(NamedTuple):
    outputs: Tensor  # [T, B, num_outputs], for the action distribution.
    values: Tensor  # [T, B]


class Model(nn.Module):
    def __init__(self, spec: ModelSpec, seed: int = 0) -> None:
        super().__init__()
        self.spec = spec
        self.observations = Observations(spec.observation_space)
        self.distribution = distribution_for(spec.action_space)
        self.scalers = nn.ModuleDict(
            {
                str(index): RunningMoments(leaf.shape)
                for index, leaf in enumerate(self.observations.leaves)
                if spec.scale_observations and isinstance(leaf, spaces.Box) and not is_image(leaf)
            }
        )
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)
            self.network = self._build_network()
        self.state_size = self.network.state_size if isinstance(self.network, Network) else 0
        self._dense_policy = DensePolicy.of(self.network)
        self._kept_tensors: list[Tensor] | None = None  # Kept from the first use, on its device.

    def _build_network(self) -> nn.Module:
        config, num_outputs = self.spec.config, self.distribution.num_outputs
        if config.custom_model is None:
            gaussian = isinstance(self.distribution, Gaussian)
            return Network(self.observations.leaves, num_outputs, config, gaussian=gaussian)
        if isinstance(config.custom_model, nn.Module):
            return copy.deepcopy(config.custom_model)
        arguments = config.custom_model_config or {}
        network = config.custom_model(self.spec.observation_space, num_outputs, **arguments)
        if not isinstance(network, nn.Module):
            raise TypeError(f"model.custom_model must build an nn.Module, not {network!r}.")
        return network

    def forward(self, leaves: Sequence[Tensor], first: Tensor, state: Tensor) -> Prediction:
        """`leaves` are [T, B, ...] and `first` is [T, B]. `state` [B, size] precedes them."""
        outputs, values, _ = self._run(leaves, first, state, with_values=True)
        return Prediction(outputs, values)

    @torch.no_grad()
    def outputs(self, leaves: Sequence[Tensor], first: Tensor, state: Tensor) -> Tensor:
        """As `forward`, but without values or gradients."""
        return self._run(leaves, first, state, with_values=False)[0]

    @torch.inference_mode()
    def step(self, leaves: Sequence[Array], first: Array, state: Array) -> tuple[Array, Array]:
        """One step of B environments, on the CPU: the outputs, and the state after it."""
        if self._dense_policy is not None:
            observations = torch.from_numpy(leaves[0])
            if self.spec.scale_observations and self.scalers:
                observations = self.scalers["0"](observations)
            return self._dense_policy(observations).numpy(), state
        outputs, _, new_state = self._run(
            [torch.from_numpy(leaf[None]) for leaf in leaves],
            torch.from_numpy(first[None]),
            torch.from_numpy(state),
            with_values=False,
        )
        return outputs.detach().numpy()[0], new_state.numpy()

    def initial_state(self, num_envs: int) -> Array:
        return np.zeros((num_envs, self.state_size), np.float32)

    def _run(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor, *, with_values: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        leaves = list(leaves)
        for index, scaler in self.scalers.items():
            leaves[int(index)] = scaler(leaves[int(index)])
        if self.spec.config.custom_model is None:
            return self.network(leaves, first, state, with_values=with_values)  # type: ignore[no-any-return]
        returned = self.network(self.observations.unflatten([x.flatten(0, 1) for x in leaves]))
        outputs, values = self._checked(returned, rows=first.numel())
        return outputs.reshape(*first.shape, -1), values.reshape(first.shape), state

    def _checked(self, returned: object, rows: int) -> Sequence[Tensor]:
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
        for index, scaler in self.scalers.items():
            assert isinstance(scaler, RunningMoments)
            scaler.update(leaves[int(index)][mask], gather)

    def _tensors(self) -> list[Tensor]:
        """Those of `state_dict`, which is slow. A custom model may replace its own at any time."""
        if self._kept_tensors is None or self.spec.config.custom_model is not None:
            self._kept_tensors = list(self.state_dict(keep_vars=True).values())
        return self._kept_tensors

    @torch.no_grad()
    def flat_weights(self) -> Array:
        """Parameters and buffers in one array, which Ray passes on without pickling its parts."""
        return torch.cat([each.ravel().float() for each in self._tensors()]).cpu().numpy()

    @torch.no_grad()
    def load_flat_weights(self, flat: Array) -> None:
        tensors = self._tensors()
        parts = torch.tensor(flat).split([each.numel() for each in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    @torch.no_grad()
    def copy_weights(self, source: "Model") -> None:
        for own, other in zip(self._tensors(), source._tensors(), strict=True):
            own.copy_(other)

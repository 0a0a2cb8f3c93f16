"""Defines one policy's model: observation scaling, then the built-in or a custom network.

An observation is a list of leaves: one array for each part of a Dict or Tuple space.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.config import ModelConfig
from rl_metrics_plugin.trainer.envs.spaces import Observations, Space, is_image
from rl_metrics_plugin.trainer.models.architecture import (
    Architecture,
    architecture_for,
    grids_of,
    is_standardized,
)
from rl_metrics_plugin.trainer.models.distributions import distribution_for
from rl_metrics_plugin.trainer.models.networks import (
    CustomNetwork,
    DensePolicy,
    Network,
    RecurrentNetwork,
)
from rl_metrics_plugin.trainer.models.repeated_patches import is_worth_searching

# The values of `observation_filter`, as `ModelSpec` and checkpoints hold them.
SCALING: dict[str, bool | str] = {
    "NoFilter": False,
    "MeanStdFilter": True,
    "auto": "auto",
    "PixelFilter": "pixels",
}
# The settings of a model whose defaults depend on the spaces, and their fields of `Architecture`.
_DECIDES = {
    "conv_filters": "convolutions",
    "fcnet_hiddens": "hiddens",
    "fcnet_activation": "activation",
    "vf_share_layers": "shares_torso",
}
_FRAME_STRIDE = 8
_CHUNK_ENTRIES = 2**20  # Of the observations in one part of a pass without gradients on the CPU.

_FIRST_GPU_WITH_BFLOAT16 = 8, 0  # The compute capability of Ampere.


@dataclass(frozen=True)
class ModelSpec:
    """Holds everything needed to build a model, in a sampler or from a checkpoint."""

    observation_space: Space
    action_space: Space
    config: ModelConfig  # As it was given. `architecture` has what that comes to.
    architecture: Architecture
    scale_observations: bool | str  # True is for `"MeanStdFilter"`. Or "auto", or "pixels".
    obeys_masks: bool = True
    has_mask_in_info: bool = False

    @classmethod
    def of(
        cls,
        observation_space: Space,
        action_space: Space,
        config: ModelConfig,
        scale_observations: bool | str,
    ) -> "ModelSpec":
        """Return the spec of a new model, with today's defaults."""
        architecture = architecture_for(grids_of(observation_space), config)
        return cls(observation_space, action_space, config, architecture, scale_observations)

    @property
    def is_continuous(self) -> bool:
        return distribution_for(self.action_space).num_log_stds > 0

    def going_on_from(self, stored: "ModelSpec") -> "ModelSpec":
        """Return this spec with what `stored` has decided wherever both configs leave it open."""
        ours, theirs = (Observations(spec.observation_space).leaves for spec in (self, stored))
        if [leaf.shape for leaf in ours] != [leaf.shape for leaf in theirs]:
            return self
        decided = {
            field_name: getattr(stored.architecture, field_name)
            for setting, field_name in _DECIDES.items()
            if getattr(self.config, setting) is None and getattr(stored.config, setting) is None
        }
        architecture = architecture_for(stored.architecture.grids, self.config)
        return replace(
            self,
            architecture=replace(architecture, **decided),
            obeys_masks=stored.obeys_masks,
            has_mask_in_info=self.has_mask_in_info and stored.obeys_masks,
        )


class Prediction(NamedTuple):
    """Holds a model's action-distribution parameters and value estimates."""

    outputs: Tensor  # [T, B, num_outputs], for the action distribution.
    values: Tensor  # [T, B]


class RunningMoments(nn.Module):
    """Tracks a running mean and variance, and standardizes its input with them.

    The state is in buffers, so it travels with the weights to samplers and checkpoints.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    @property
    def deviation(self) -> Tensor:
        return (self.variance.float() + 1e-8).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean.float()).div_(self.deviation).clamp_(-10, 10)

    @torch.no_grad()
    def update(
        self, samples: Tensor, gather: Callable[[Tensor], Tensor], mask: Tensor | None = None
    ) -> None:
        """Merge `samples` [..., *shape] into the moments, along with the other towers' samples.

        A tower is one replica of the learner. `gather` stacks one tensor from every tower. `mask`
        selects samples along the first axes. Indexing with it would make the host wait for a GPU.
        """
        moments = self.mean.new_zeros(3, *self.mean.shape)
        if samples.numel():
            mask = samples.new_ones((), dtype=torch.bool) if mask is None else mask
            mask = mask.reshape(*mask.shape, *[1] * (samples.ndim - mask.ndim))
            leading = samples.shape[: samples.ndim - self.mean.ndim]
            mask = mask.expand(*leading, *[1] * self.mean.ndim).reshape(-1, *[1] * self.mean.ndim)
            kept = samples.reshape(-1, *self.mean.shape).double().where(mask, 0.0)
            moments[0] = (total := mask.sum())
            moments[1] = kept.sum(0) / total.clamp(min=1)
            moments[2] = (kept - moments[1]).where(mask, 0.0).square().sum(0) / total.clamp(min=1)
        for counts, mean, variance in gather(moments):  # Chan et al.'s formula for two groups.
            count = counts.ravel()[0]
            self.count += count
            share = count / self.count.clamp(min=1)
            shift = mean - self.mean
            self.mean += share * shift
            self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())


class Model(nn.Module):
    """Maps one policy's observations to action-distribution parameters (outputs) and values."""

    def __init__(self, spec: ModelSpec, seed: int = 0, log_std: float = 0.0) -> None:
        super().__init__()
        # That of the hidden layers.
        self.spec = spec
        self.precision = "float32"
        # Whether equal patches of frames are convolved once. Such a pass cannot be exported.
        self.skips_repeated_patches = False
        # Where `step` runs.
        self.device = torch.device("cpu")
        self._is_on_cpu = True
        self.observations = Observations(spec.observation_space)
        self.distribution = distribution_for(spec.action_space)
        grids = list(spec.architecture.grids)
        # Without "auto" or "PixelFilter", a custom model gets its grids as they are.
        scales_grids = spec.config.custom_model is None or isinstance(spec.scale_observations, str)
        self.grids = grids if scales_grids else [None] * len(grids)
        self._scaler_of = self._new_scalers()
        self.scalers = nn.ModuleDict(
            {str(index): moments for index, moments in self._scaler_of.items()}
        )
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)
            self.network = self._build_network(log_std)
        self._custom = None
        if spec.config.custom_model is not None:
            num_outputs = self.distribution.num_outputs
            self._custom = CustomNetwork(self.network, self.observations, self.grids, num_outputs)
        self.state_size = self._runner.state_size
        self._dense_policy = DensePolicy.of(self.network)
        self._kept_tensors: list[Tensor] | None = None  # Cached at first use, on that device.

    @property
    def _runner(self) -> RecurrentNetwork:
        return self._custom or cast(RecurrentNetwork, self.network)

    def _new_scalers(self) -> dict[int, RunningMoments]:
        """Return running moments for each leaf that is standardized. A grid has them by channel."""
        scalers = {}
        setting = self.spec.scale_observations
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
        config = self.spec.config
        num_outputs = self.distribution.num_outputs
        if config.custom_model is None:
            return Network(
                self.observations.leaves, self.spec.architecture, self.distribution, log_std
            )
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
        self.device = device
        self._is_on_cpu = device.type == "cpu"
        self.precision = precision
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
        return self._runner(leaves, first, state, with_values=with_values, is_reduced=is_reduced)

    def _scaled(self, index: int, leaf: Tensor) -> Tensor:
        """Bring one leaf into the form and the scale in which the network reads it."""
        grid = self.grids[index]
        scaler = self._scaler_of.get(index)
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

    def update_scalers(
        self, leaves: Sequence[Tensor], mask: Tensor, gather: Callable[[Tensor], Tensor]
    ) -> None:
        """Add the observations that `mask` selects to the scalers' running moments."""
        for index, scaler in self._scaler_of.items():
            grid = self.grids[index]
            leaf = leaves[index]
            kept = mask
            if grid and scaler.mean.ndim > 1:  # By pixel. Frames in a row are nearly the same.
                leaf = leaf[::_FRAME_STRIDE]
                kept = mask[::_FRAME_STRIDE]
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
        tensors = self._tensors()
        has_integers = self._custom and not all(map(Tensor.is_floating_point, tensors))
        dtype = torch.float64 if has_integers else torch.float32  # It rounds from 2**24 on.
        return torch.cat([tensor.ravel().to(dtype) for tensor in tensors]).cpu().numpy()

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


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Otherwise it is slower than float32."""
    if device.type == "cuda":
        is_nvidia = torch.version.hip is None  # AMD numbers its cards otherwise.
        return is_nvidia and torch.cuda.get_device_capability(device) >= _FIRST_GPU_WITH_BFLOAT16
    # PyTorch has no public test. Each CPU with AMX has these instructions too.
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and bool(is_supported())


def precision_for(setting: str, spec: ModelSpec, device: torch.device) -> str:
    """Resolve the `precision` setting. Only convolutions on frames gain more than casts cost."""
    if setting != "auto":
        return setting
    has_frames = any(grid and grid.is_frame for grid in spec.architecture.grids)
    is_ours = spec.config.custom_model is None
    return "bfloat16" if has_frames and is_ours and has_fast_bfloat16(device) else "float32"


def describe_policy(spec: ModelSpec) -> list[str]:
    """Return one line each for the observations, the actions and the network."""
    model = Model(spec)
    observations = []
    for index, (path, leaf) in enumerate(
        zip(model.observations.paths, model.observations.leaves, strict=True)
    ):
        name = f"{'/'.join(map(str, path))}: " if path else ""
        observations.append(
            f"{name}{describe_space(leaf)}{' standardized' if str(index) in model.scalers else ''}"
        )
    has_mask = spec.has_mask_in_info or any(
        path[:1] == (MASK,) for path in model.observations.paths
    )
    weights = sum(tensor.numel() for tensor in model.parameters())
    return [
        f"observations: {'; '.join(observations)}",
        f"actions: {describe_space(spec.action_space)}{' with a mask' if has_mask else ''}",
        f"network: {_network(model)}; {weights:,} weights",
    ]


def describe_space(space: Space, other: Space | None = None) -> str:
    """Name a space. A Box's bounds can fill a screen, so they show only to tell it from `other`."""
    if isinstance(space, spaces.Box) and getattr(other, "shape", None) != space.shape:
        return f"Box{space.shape} of {space.dtype}"
    return f"{space!s:.200}"


def _network(model: Model) -> str:
    network = model.network
    if not isinstance(network, Network):
        return type(network).__name__
    if network.value_torso is None:
        return f"{_layers(network.torso)}, shared by policy and value"
    return f"policy: {_layers(network.torso)}; value: {_layers(network.value_torso)}"


def _layers(torso: nn.Module) -> str:
    layers = []
    for name, layer in torso.named_modules():
        if isinstance(layer, nn.Conv2d):
            height, width = layer.kernel_size
            layers.append(f"convolution {layer.out_channels}x{height}x{width}")
        elif isinstance(layer, nn.Linear):
            layers.append(f"dense {layer.out_features}")
        elif isinstance(layer, nn.LSTMCell):
            layers.append(f"LSTM {layer.hidden_size}")
        elif name.startswith("dense.") and not isinstance(layer, nn.Identity):
            layers[-1] += f" {type(layer).__name__.lower()}"
    return ", ".join(layers) or "no hidden layer"

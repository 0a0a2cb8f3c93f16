"""Defines one policy's model: observation scaling, then the built-in or a custom network.

An observation is a list of leaves: one array for each part of a Dict or Tuple space.
"""

import functools
import math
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
from rl_metrics_plugin.trainer.envs.sequences import PaddedSequence
from rl_metrics_plugin.trainer.envs.spaces import Observations, Space, is_image
from rl_metrics_plugin.trainer.models import custom
from rl_metrics_plugin.trainer.models.architecture import (
    Architecture,
    architecture_for,
    grids_of,
    is_standardized,
)
from rl_metrics_plugin.trainer.models.custom import (
    NO_LOSSES,
    CustomEncoder,
    CustomNetwork,
    Losses,
    Pass,
)
from rl_metrics_plugin.trainer.models.dense import DenseNetwork
from rl_metrics_plugin.trainer.models.distributions import distribution_for
from rl_metrics_plugin.trainer.models.encoders import Convolutions, without_padding
from rl_metrics_plugin.trainer.models.networks import Network
from rl_metrics_plugin.trainer.models.repeated_patches import is_worth_searching, repeats_enough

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
_CHOICES_FOR_BUSY_FRAMES = 16  # A sample that finds few repeats is wasted, so it holds for longer.
_CHUNK_ENTRIES = 2**20  # Of the observations in one part of a pass without gradients on the CPU.

_FIRST_GPU_WITH_BFLOAT16 = 8, 0  # The compute capability of Ampere.


@dataclass(frozen=True)
class ModelSpec:
    """Holds everything needed to build a model, in a sampler or from a checkpoint."""

    observation_space: Space  # What the policy sees.
    action_space: Space
    config: ModelConfig  # As it was given. `architecture` has what that comes to.
    architecture: Architecture
    scale_observations: bool | str  # True is for `"MeanStdFilter"`. Or "auto", or "pixels".
    obeys_masks: bool = True
    has_mask_in_info: bool = False
    critic_space: Space | None = None  # What only the critic sees.

    @classmethod
    def of(
        cls,
        observation_space: Space,
        action_space: Space,
        config: ModelConfig,
        scale_observations: bool | str,
        critic_space: Space | None = None,
        *,
        is_game: bool = False,
    ) -> "ModelSpec":
        """Return the spec of a new model, with today's defaults."""
        grids = grids_of(Observations(observation_space, critic_space))
        architecture = architecture_for(
            grids, config, has_critic_parts=critic_space is not None, is_game=is_game
        )
        return cls(
            observation_space,
            action_space,
            config,
            architecture,
            scale_observations,
            critic_space=critic_space,
        )

    @property
    def observations(self) -> Observations:
        return Observations(self.observation_space, self.critic_space)

    @property
    def is_recurrent(self) -> bool:
        is_custom = self.config.custom_model is not None
        return bool(Model(self).state_size if is_custom else self.architecture.lstm_size)

    @property
    def is_continuous(self) -> bool:
        return distribution_for(self.action_space).num_log_stds > 0

    def going_on_from(self, stored: "ModelSpec") -> "ModelSpec":
        """Return this spec with what `stored` has decided wherever both configs leave it open."""
        ours, theirs = (spec.observations.leaves for spec in (self, stored))
        if [leaf.shape for leaf in ours] != [leaf.shape for leaf in theirs]:
            return self
        decided = {
            field_name: getattr(stored.architecture, field_name)
            for setting, field_name in _DECIDES.items()
            if getattr(self.config, setting) is None and getattr(stored.config, setting) is None
        }
        architecture = architecture_for(
            stored.architecture.grids, self.config, has_critic_parts=self.critic_space is not None
        )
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
    losses: Losses = NO_LOSSES  # Those of a custom model.

    def without_last_row(self) -> "Prediction":
        """The last observation of a fragment is only bootstrapped from."""
        losses = {name: loss[:-1] for name, loss in self.losses.items()}
        return Prediction(self.outputs[:-1], self.values[:-1], losses)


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
        self.spec = spec
        self.precision = "float32"  # That of the hidden layers.
        # Whether equal patches of frames are convolved once, and the padding of sequences is left
        # out. Such a pass cannot be exported.
        self.takes_shortcuts = False
        # The leaves in which too few patches repeat, with how many more choices that holds for.
        self._busy_frames: dict[int, int] = {}
        # Where `step` runs.
        self.device = torch.device("cpu")
        self._is_on_cpu = True
        self.observations = spec.observations
        self.policy_observations = self.observations.of_policy()
        self.distribution = distribution_for(spec.action_space)
        grids = list(spec.architecture.grids)
        self._num_custom_leaves = 0  # The first leaves, which a user's module reads.
        if spec.config.custom_model is not None:
            self._num_custom_leaves = len(grids)
        elif spec.config.custom_encoder is not None:
            self._num_custom_leaves = self.observations.num_policy_leaves
        # Without "auto" or "PixelFilter", such a module gets its grids as they are.
        if not isinstance(spec.scale_observations, str):
            grids[: self._num_custom_leaves] = [None] * self._num_custom_leaves
        self.grids = grids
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
        self._dense_size = math.prod(self.observations.leaves[0].shape or ())
        self._kept_tensors: list[Tensor] | None = None  # Cached at first use, on that device.

    @property
    def _runner(self) -> Network | CustomNetwork:
        return self._custom or cast(Network, self.network)

    @functools.cached_property
    def dense(self) -> DenseNetwork | None:
        """The network's fast path, if it has one. Ask for it once the model is on its device."""
        return DenseNetwork.of(self.network) if self.precision == "float32" else None

    def dense_inputs(self, leaves: Sequence[Tensor]) -> Tensor:
        """Return observations [T, B, ...] as `dense` reads them, but still as [T, B, features]."""
        return self._scaled(0, leaves[0]).reshape(*leaves[0].shape[:2], self._dense_size)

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
            if is_scaled and isinstance(leaf, PaddedSequence):
                scalers[index] = RunningMoments((leaf.features,))
            elif is_scaled:
                scalers[index] = RunningMoments((grid.channels,) if grid else leaf.shape or ())
        return scalers

    def _build_network(self, log_std: float) -> nn.Module:
        config = self.spec.config
        num_outputs = self.distribution.num_outputs
        if config.custom_model is None:
            new_encoder = None if config.custom_encoder is None else self._build_encoder
            architecture = self.spec.architecture
            return Network(self.observations, architecture, self.distribution, log_std, new_encoder)
        keywords = dict(config.custom_model_config or {})
        if self.spec.critic_space is not None:
            keywords["critic_observation_space"] = self.spec.critic_space
        space = self.spec.observation_space
        return custom.build("custom_model", config.custom_model, space, num_outputs, **keywords)

    def _build_encoder(self) -> CustomEncoder:
        config = self.spec.config
        keywords = config.custom_encoder_config or {}
        space = self.spec.observation_space
        module = custom.build("custom_encoder", config.custom_encoder, space, **keywords)
        blanks = (
            torch.from_numpy(np.stack([leaf] * 2)[None]) for leaf in self.observations.blank()
        )
        example = [self._scaled(index, leaf) for index, leaf in enumerate(blanks)]
        return CustomEncoder(module, self.observations, self.grids, example)

    def forward(self, leaves: Sequence[Tensor], first: Tensor, state: Tensor) -> Prediction:
        """Return the outputs and values for T steps of B agents.

        `leaves` are [T, B, ...] and `first` is [T, B]. `state` [B, size] is the LSTM state before
        the first step.
        """
        return self._in_parts(leaves, first, state, with_values=True)

    @torch.no_grad()
    def outputs(self, leaves: Sequence[Tensor], first: Tensor, state: Tensor) -> Tensor:
        """Return the outputs as `forward` does, but without values or gradients."""
        return self._in_parts(leaves, first, state, with_values=False).outputs

    def _in_parts(
        self, leaves: Sequence[Tensor], first: Tensor, state: Tensor, *, with_values: bool
    ) -> Prediction:
        """Run a large pass without gradients a few steps at a time, so that it stays in cache."""
        rows = max(_CHUNK_ENTRIES * len(first) // max(sum(x.numel() for x in leaves), 1), 1)
        if rows >= len(first) or torch.is_grad_enabled() or self.state_size or not first.is_cpu:
            whole = self.run(leaves, first, state, with_values=with_values)
            return Prediction(whole.outputs, whole.values, whole.losses)
        parts = [
            self.run(part, flags, state, with_values=with_values)
            for *part, flags in zip(*(x.split(rows) for x in (*leaves, first)), strict=True)
        ]
        outputs, values, *_ = zip(*parts, strict=True)
        return Prediction(torch.cat(outputs), torch.cat(values) if with_values else values[0])

    def for_acting(self, device: torch.device, precision: str) -> "Model":
        """Prepare this model for `step` alone. Its weights need no master copy in float32."""
        self.device = device
        self._is_on_cpu = device.type == "cpu"
        self.precision = precision
        self.takes_shortcuts = True
        if precision == "bfloat16" and isinstance(self.network, Network):
            for torso in filter(None, (self.network.torso, self.network.value_torso)):
                nn.ModuleList([torso.encoders, torso.dense]).bfloat16()
        self.to(device).eval()
        return self

    @torch.inference_mode()
    def step(self, leaves: Sequence[Array], first: Array, state: Array) -> tuple[Array, Array]:
        """Return the outputs and the next LSTM state for one step of B agents."""
        if dense := self.dense:
            inputs = self._scaled(0, self._on_device(leaves[0]))
            if inputs.ndim != 2:
                inputs = inputs.reshape(len(inputs), self._dense_size)
            return self._on_host(dense.outputs(inputs)), state
        # Only a state can depend on the critic's leaves, and only a sampler has to keep that.
        if not self.state_size or len(leaves) < len(self.observations.leaves):
            leaves = leaves[: self.observations.num_policy_leaves]
        outputs, _, new_state, _ = self.run(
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
    ) -> Pass:
        """Scale the observations, and run the network on them."""
        leaves = [self._scaled(index, leaf) for index, leaf in enumerate(leaves)]
        is_reduced = self.precision == "bfloat16"
        return Pass(
            *self._runner(leaves, first, state, with_values=with_values, is_reduced=is_reduced)
        )

    def _scaled(self, index: int, leaf: Tensor) -> Tensor:
        """Bring one leaf into the form and the scale in which the network reads it."""
        grid = self.grids[index]
        scaler = self._scaler_of.get(index)
        is_custom = index < self._num_custom_leaves
        if isinstance(self.observations.leaves[index], PaddedSequence):
            if self.takes_shortcuts and leaf.is_cpu and not is_custom:
                leaf = without_padding(leaf)
            flags = leaf[..., -1:]
            return (
                torch.cat([scaler.forward(leaf[..., :-1]) * flags, flags], -1) if scaler else leaf
            )
        if grid and not scaler:  # Until here it was uint8, a quarter of the size to copy.
            if is_custom:
                return grid.as_floats(leaf)
            if self.precision == "bfloat16":
                return grid.as_floats(leaf, torch.bfloat16)
            is_searched = self.takes_shortcuts and grid.is_frame and index not in self._busy_frames
            is_raw = is_searched and is_worth_searching(leaf)
            return leaf if is_raw else grid.as_floats(leaf)
        if grid:
            leaf = grid.channels_last(leaf).float()
        elif leaf.dtype == torch.uint8 and not is_image(self.observations.leaves[index]):
            leaf = leaf.float()
        return scaler.forward(leaf) if scaler else leaf

    def choose_shortcuts(self, leaves: Sequence[Tensor], *, trains: bool) -> None:
        """Decide from these observations [N, ...] whether later passes look for equal patches."""
        if self.precision != "float32" or self._num_custom_leaves:
            return
        encoders = cast(Network, self.network).torso.encoders
        parts = zip(leaves, self.grids, encoders, strict=False)
        for index, (leaf, grid, encoder) in enumerate(parts):
            if not (grid and grid.is_frame and is_worth_searching(leaf)):
                continue
            if index in self._scaler_of:
                continue
            if self._busy_frames.get(index):
                self._busy_frames[index] -= 1
            elif repeats_enough(cast(Convolutions, encoder).layers, leaf, grid, trains=trains):
                self._busy_frames.pop(index, None)
            else:
                self._busy_frames[index] = _CHOICES_FOR_BUSY_FRAMES - 1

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
            elif isinstance(self.observations.leaves[index], PaddedSequence):
                kept = mask[..., None] & (leaf[..., -1] > 0)
                leaf = leaf[..., :-1]
            scaler.update(grid.channels_last(leaf) if grid else leaf, gather, kept)

    def _tensors(self) -> list[Tensor]:
        """Return the tensors of `state_dict`, which is slow and therefore cached.

        The cache is bypassed for a user's module, which may replace its tensors at any time.
        """
        if self._kept_tensors is None or self._num_custom_leaves:
            self._kept_tensors = list(self.state_dict(keep_vars=True).values())
        return self._kept_tensors

    @torch.no_grad()
    def flat_weights(self) -> Array:
        """Return parameters and buffers as one array, which Ray sends without pickling parts."""
        tensors = self._tensors()
        has_integers = self._num_custom_leaves and not all(map(Tensor.is_floating_point, tensors))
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

    @torch.no_grad()
    def move_towards(self, source: "Model", share: float) -> None:
        for tensor, source_tensor in zip(self._tensors(), source._tensors(), strict=True):
            if tensor.is_floating_point():
                tensor.lerp_(source_tensor, share)
            else:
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
    is_ours = not spec.config.has_own_code
    return "bfloat16" if has_frames and is_ours and has_fast_bfloat16(device) else "float32"

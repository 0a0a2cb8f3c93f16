"""Describes a policy's spaces and network in words, for the start of a run and for errors."""

from gymnasium import spaces
from torch import nn

from rl_metrics_plugin.common.action_masks import MASK
from rl_metrics_plugin.trainer.envs.sequences import PaddedSequence
from rl_metrics_plugin.trainer.envs.spaces import Space
from rl_metrics_plugin.trainer.models.encoders import SetEncoder
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.models.networks import Network, Torso


def describe_policy(spec: ModelSpec) -> list[str]:
    """Return one line each for the observations, the actions and the network."""
    model = Model(spec)
    observations = []
    for index, (path, leaf) in enumerate(
        zip(model.observations.paths, model.observations.leaves, strict=True)
    ):
        name = f"{'/'.join(map(str, path))}: " if path else ""
        scaling = " standardized" if str(index) in model.scalers else ""
        readers = ", for the critic only" if index >= model.observations.num_policy_leaves else ""
        observations.append(f"{name}{describe_space(leaf)}{scaling}{readers}")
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
    if isinstance(space, PaddedSequence):
        return f"Sequence of up to {space.limit} entities with {space.features} numbers each"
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


def _layers(torso: Torso) -> str:
    layers = [type(torso.custom_encoder.module).__name__] if torso.custom_encoder else []
    for name, layer in torso.named_modules():
        if name.startswith("custom_encoder"):
            continue
        if isinstance(layer, SetEncoder):
            layers.append("set encoder")
        elif isinstance(layer, nn.Conv2d):
            height, width = layer.kernel_size
            layers.append(f"convolution {layer.out_channels}x{height}x{width}")
        elif isinstance(layer, nn.Linear) and name.startswith("dense."):
            layers.append(f"dense {layer.out_features}")
        elif isinstance(layer, nn.LSTMCell):
            layers.append(f"LSTM {layer.hidden_size}")
        elif name.startswith("dense.") and not isinstance(layer, nn.Identity):
            layers[-1] += f" {type(layer).__name__.lower()}"
    return ", ".join(layers) or "no hidden layer"

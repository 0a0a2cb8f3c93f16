"""Runs the built-in network without its module calls, if it is only dense layers on one vector.

On a few hundred rows, those calls take as long as the arithmetic. The operations are the same, and
so are the results, bit for bit.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rl_metrics_plugin.trainer.models.encoders import Flat
from rl_metrics_plugin.trainer.models.networks import Network, with_log_std

Layer = Callable[[Tensor], Tensor]


class DenseNetwork:
    """Shares a `Network`'s weights. Its inputs are scaled observations [N, features]."""

    def __init__(self, network: Network) -> None:
        self._modules = list(network.modules())
        self._torso = list(map(_as_function, network.torso.dense))
        self._value_torso = None
        if network.value_torso is not None:
            self._value_torso = list(map(_as_function, network.value_torso.dense))
        self._policy_head = _as_function(network.policy_head)
        self._value_head = _as_function(network.value_head)
        self._log_std = network.log_std

    @classmethod
    def of(cls, network: nn.Module) -> "DenseNetwork | None":
        """Return the fast path for `network`, or None if the network does not qualify."""
        if not isinstance(network, Network) or network.state_size:
            return None
        torsos = filter(None, [network.torso, network.value_torso])
        is_dense = all(
            torso.custom_encoder is None and list(map(type, torso.encoders)) == [Flat]
            for torso in torsos
        )
        return cls(network) if is_dense else None

    @property
    def has_hooks(self) -> bool:
        """Whether anyone listens to a layer, and so needs the module calls."""
        return any(each._forward_hooks or each._forward_pre_hooks for each in self._modules)

    def outputs(self, inputs: Tensor) -> Tensor:
        return with_log_std(self._policy_head(_through(self._torso, inputs)), self._log_std)

    def values(self, inputs: Tensor) -> Tensor:
        torso = self._torso if self._value_torso is None else self._value_torso
        return self._value_head(_through(torso, inputs))

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs [N, num_outputs] and the values [N, 1]."""
        features = _through(self._torso, inputs)
        outputs = with_log_std(self._policy_head(features), self._log_std)
        if self._value_torso is not None:
            features = _through(self._value_torso, inputs)
        return outputs, self._value_head(features)


def _through(layers: list[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _as_function(layer: Any) -> Layer:
    if isinstance(layer, nn.Linear):
        return functools.partial(nn.functional.linear, weight=layer.weight, bias=layer.bias)
    if isinstance(layer, nn.LayerNorm):
        return functools.partial(
            torch.layer_norm,
            normalized_shape=layer.normalized_shape,
            weight=layer.weight,
            bias=layer.bias,
            eps=layer.eps,
        )
    if isinstance(layer, nn.Tanh):
        return torch.tanh_
    activate: Layer = layer.forward
    return activate

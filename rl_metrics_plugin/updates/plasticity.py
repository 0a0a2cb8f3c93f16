"""Measures whether a network is losing its ability to learn. It uses only the public API."""

import functools
import re
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.validation import check_arguments, whole
from rl_metrics_plugin.metrics.schema import Metric
from rl_metrics_plugin.updates.diagnostic import Diagnostic, Values
from rl_metrics_plugin.updates.update import Update

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
_NOT_THE_POLICY = re.compile(r"value|critic|target|(^|[._])(vf|qf)")
_DEAD_DEVIATION = 1e-3
_RANK_SHARE = 0.99
_MOST_CALLS = 4096  # This bounds the memory if a run is no longer watched in mid-snapshot.
_FEWEST_ROWS = 512  # A snapshot takes as many updates as give this many rows, and one per feature.


@public
class Plasticity(Diagnostic):
    """Reports dead units, and the rank and the norm of the features that the policy's head reads.

    Args:
        interval: A snapshot is taken in one iteration of this many, starting with the first, as
            `GradientSnapshots` does for layers.

    Example:
        >>> callbacks = [*default_callbacks(), Plasticity()]
    """

    metrics = (
        Metric("plasticity/dead_units/<layer>", "The share of units whose output hardly varies"),
        Metric("plasticity/feature_rank", "How many singular values hold 99% of the features"),
        Metric("plasticity/feature_norm", "The mean norm of the policy's last features"),
    )
    per_tower = False

    def __init__(self, interval: int = 10) -> None:
        check_arguments("Plasticity", locals(), interval=whole(1))
        self.interval = interval
        self._iterations_to_snapshot = 0
        self._recording: _Recording | None = None

    def after_backward(self, update: Update) -> Values:
        if self._recording and self._recording.is_complete:
            values = self._recording.finish()
            self._recording = None
            return {"plasticity": values}
        if self._recording is None and self._iterations_to_snapshot <= 0:
            self._iterations_to_snapshot = self.interval
            self._recording = _Recording(update.model)
        if self._recording:
            self._recording.resume()
        return None

    def after_iteration(self) -> None:
        self._iterations_to_snapshot -= 1
        # Between iterations a model may be saved, so no hook stays on it unless it has to.
        if self._recording and self._recording.has_new_passes:
            self._recording.pause()


class _Recording:
    """Collects activations from a model's training passes, through forward hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.has_new_passes = False
        self._handles: list[RemovableHandle] = []
        self._sums: dict[tuple[str, int], Tensor] = {}  # Per unit: the count, sum and squared sum.
        self._has_channels = False  # Whether the latest layer was a convolution.
        self._inputs: dict[
            str, list[Tensor]
        ] = {}  # Of each dense layer, in the order of its calls.

    def resume(self) -> None:
        if not self._handles:
            self.has_new_passes = False
            self._handles = [
                layer.register_forward_hook(functools.partial(self._observe, name))
                for name, layer in self._model.named_modules()
                if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, *_ACTIVATIONS))
            ]

    def pause(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _observe(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if not (inputs and output.requires_grad):  # Sampling, or a target network.
            return
        self.has_new_passes = True
        if isinstance(layer, _ACTIVATIONS):
            units = output.detach().movedim(1 if self._has_channels else -1, -1)
            units = units.reshape(-1, units.shape[-1]).double()
            sums = torch.stack([torch.ones_like(units).sum(0), units.sum(0), units.square().sum(0)])
            key = name, units.shape[1]  # One module may follow several layers.
            self._sums[key] = self._sums.get(key, 0) + sums
            return
        self._has_channels = not isinstance(layer, nn.Linear)
        if isinstance(layer, nn.Linear) and not _NOT_THE_POLICY.search(name):
            rows = inputs[0].detach().reshape(-1, layer.in_features).clone()
            self._inputs[name] = [*self._inputs.pop(name, ()), rows][-_MOST_CALLS:]

    @property
    def _features(self) -> list[Tensor]:
        """The inputs of the policy's head, which is the last of its dense layers to be called."""
        return next(reversed(self._inputs.values()), [])

    @property
    def is_complete(self) -> bool:
        features = self._features
        if not features:
            return bool(self._sums)
        return sum(map(len, features)) >= max(_FEWEST_ROWS, features[0].shape[1] + 1)

    def finish(self) -> dict[str, object]:
        self.pause()
        dead: dict[str, list[Tensor]] = {}
        for (name, _), (count, total, squares) in self._sums.items():
            variance = squares / count - (total / count).square()
            is_dead = (variance < _DEAD_DEVIATION**2).double()
            dead.setdefault(name, []).append(is_dead.where(variance.isfinite(), torch.nan))
        values: dict[str, object] = {
            "dead_units": {name: torch.cat(units).mean() for name, units in dead.items()}
        }
        if self._features:
            features = torch.cat(self._features).float()
            values |= {"feature_rank": _rank(features), "feature_norm": features.norm(dim=1).mean()}
        return values


def _rank(features: Tensor) -> float:
    """Return the fewest singular values whose squares reach 99% of the total."""
    if not features.isfinite().all():
        return torch.nan
    held = torch.linalg.svdvals(features).double().square().cumsum(0)
    return float((held < _RANK_SHARE * held[-1]).sum() + (held[-1] > 0))

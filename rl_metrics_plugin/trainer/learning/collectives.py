"""Combines values across the towers of one trial, over `torch.distributed`.

A tower is one replica of the learner, on one device.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_metrics_plugin.metrics.reduce import combine
from rl_metrics_plugin.metrics.schema import learner_reduction

# The trial's process notices a tower that fails or hangs, so a collective needs no timeout of its
# own. A tower can therefore wait here while another is stopped in a debugger.
_NO_TIMEOUT = timedelta(days=7)
_JOIN_TIMEOUT = timedelta(minutes=5)
_NCCL_ADVICE = (
    "Set NCCL_DEBUG=INFO to see why. Check NCCL_SOCKET_IFNAME, and the size of /dev/shm in a"
    " container. On cards without peer access, try NCCL_P2P_DISABLE=1."
)
_Store: Any = dist.TCPStore  # type: ignore[attr-defined]

_ROUNDING = 1e-6  # Targets whose deviation is below this share of their mean are constant.


class PeerLostError(RuntimeError):
    """Raised when an all-reduce fails. The cause lies with another tower."""


@dataclass(frozen=True)
class Collectives:
    """Gives one tower the operations that span all towers.

    Every tower must make the same calls in the same order. With one tower, the calls cost nothing.
    """

    device: torch.device
    rank: int = 0
    size: int = 1

    def average(self, tensors: Sequence[Tensor], weight: int) -> None:
        """Replace each tensor, in place, by its weighted mean over towers, in one all-reduce."""
        if self.size > 1:
            flat = torch.cat([*(part.ravel() for part in tensors), tensors[0].new_ones(1)])
            self._all_reduce(flat.mul_(weight))
            means = (flat[:-1] / flat[-1].clamp(min=1)).split([part.numel() for part in tensors])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view_as(tensor))

    def average_gradients(self, parameters: Iterable[nn.Parameter], valid_steps: int) -> None:
        """Turn each gradient into that of the mean loss over the valid steps of all towers."""
        if self.size == 1:
            return
        gradients = []
        for weights in parameters:
            if weights.grad is None:  # All towers must send as many numbers.
                weights.grad = torch.zeros_like(weights)
            gradients.append(weights.grad)
        self.average(gradients, valid_steps)

    def gather(self, tensor: Tensor) -> Tensor:
        """Return every tower's `tensor`, stacked by rank into shape [size, ...]."""
        if self.size == 1:
            return tensor[None]
        stacked = tensor.new_zeros(self.size, *tensor.shape)
        stacked[self.rank] = tensor
        return self._all_reduce(stacked)

    def highest(self, n: int) -> int:
        """Return the maximum of `n` over all towers."""
        return n if self.size == 1 else int(self.gather(torch.tensor(n).to(self.device)).max())

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        try:
            dist.all_reduce(tensor)
        except RuntimeError as error:
            raise PeerLostError(f"Tower {self.rank} has lost another tower: {error}") from error
        return tensor


class RecordedGather:
    """Gathers over the towers, and keeps what came back, since a replay has no other towers."""

    def __init__(self, group: Collectives, replayed: Iterable[Tensor] = ()) -> None:
        self.results: list[Tensor] = []
        self._group = group
        self._replayed = deque(replayed)

    def __call__(self, tensor: Tensor) -> Tensor:
        result = self._replayed.popleft() if self._replayed else self._group.gather(tensor)
        self.results.append(result)
        return result


def open_store(host: str, size: int) -> Any:
    """Open the store through which the towers find each other.

    The operating system picks the port, so trials cannot collide.
    """
    return _Store(host, 0, size, True, _JOIN_TIMEOUT, wait_for_workers=False)


def join(towers: Collectives, store: Any) -> None:
    """Join this tower to the process group.

    `store` is the store itself on tower 0, and the store's (host, port) on the other towers.
    """
    if isinstance(store, tuple):
        store = _Store(*store, towers.size, False, _JOIN_TIMEOUT)
    is_cuda = towers.device.type == "cuda"
    backend, device_id = ("nccl", towers.device) if is_cuda else ("gloo", None)
    place: dict[str, Any] = {"rank": towers.rank, "world_size": towers.size}
    try:
        dist.init_process_group(
            backend, store=store, timeout=_NO_TIMEOUT, device_id=device_id, **place
        )
        # A fault of the backend shows here, and not in an update, as if a tower had been lost.
        dist.all_reduce(probe := torch.ones(1, device=towers.device))
        probe.item()
    except RuntimeError as error:
        advice = _NCCL_ADVICE if is_cuda else "Check GLOO_SOCKET_IFNAME."
        message = f"Tower {towers.rank} cannot set up {backend.upper()}: {error}\n{advice}"
        raise RuntimeError(message) from error


@dataclass(frozen=True)
class UpdateStats:
    """One tower's metrics of one update. Those on a GPU stay there until someone reads them."""

    valid_steps: int  # With none, there are only the settings.
    numbers: Callable[[], dict[str, float]]

    def read(self) -> dict[str, float]:
        numbers = self.numbers()
        return _with_explained_variance(numbers) if self.valid_steps else numbers

    def reported(self) -> dict[str, float]:
        return _without_moments(self.read())

    def on_host(self) -> "UpdateStats":
        return UpdateStats(self.valid_steps, functools.partial(dict, self.numbers()))


def over_towers(towers: Sequence[UpdateStats]) -> dict[str, float]:
    """Return one update's metrics, with each tower weighted by its valid steps."""
    active = [tower for tower in towers if tower.valid_steps]
    if len(active) <= 1:
        return (active or towers)[0].reported()
    stats = [tower.read() for tower in active]
    steps = [tower.valid_steps for tower in active]
    names = [name for name in stats[0] if name != "explained_variance"]
    columns = {name: [tower[name] for tower in stats] for name in names}
    pooled = {name: combine(learner_reduction(name), v, steps) for name, v in columns.items()}
    for of in ("value_error", "value_target"):  # The variance within towers, and that between them.
        shifts = [mean - pooled[f"{of}_mean"] for mean in columns[f"{of}_mean"]]
        pooled[f"{of}_var"] += combine("mean", [shift * shift for shift in shifts], steps)
    return _without_moments(_with_explained_variance(pooled))


def _without_moments(stats: dict[str, float]) -> dict[str, float]:
    """Leave out the means and variances that only serve to pool the explained variance."""
    moments = ("value_error_", "value_target_")
    return {name: value for name, value in stats.items() if not name.startswith(moments)}


def _with_explained_variance(stats: dict[str, float]) -> dict[str, float]:
    """Set the explained variance, or leave it out if the targets have no variance to explain."""
    variance = stats["value_target_var"]
    rounding = _ROUNDING * stats["value_target_mean"]
    if variance <= rounding * rounding:
        return {name: value for name, value in stats.items() if name != "explained_variance"}
    return {**stats, "explained_variance": 1 - stats["value_error_var"] / variance}

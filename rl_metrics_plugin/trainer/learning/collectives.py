"""What the towers of one trial compute together, over `torch.distributed`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The trial's process notices a tower that fails or hangs. So one may wait here for a debugger.
_NO_TIMEOUT = timedelta(days=7)
_JOIN_TIMEOUT = timedelta(minutes=5)
_Store: Any = dist.TCPStore  # type: ignore[attr-defined]


class PeerLostError(RuntimeError):
    """An all-reduce has failed. The cause lies with another tower."""


@dataclass(frozen=True)
class Collectives:
    """Each tower must make the same calls in the same order. Alone, they cost nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def average(self, tensors: Sequence[Tensor], weight: int) -> None:
        """Replace each by its weighted mean over the towers, in one all-reduce."""
        if self.size > 1:
            flat = torch.cat([*(each.ravel() for each in tensors), tensors[0].new_ones(1)])
            self._all_reduce(flat.mul_(weight))
            means = (flat[:-1] / flat[-1].clamp(min=1)).split([each.numel() for each in tensors])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view_as(tensor))

    def gather(self, tensor: Tensor) -> Tensor:
        """[size, ...]: each tower's."""
        if self.size == 1:
            return tensor[None]
        every = tensor.new_zeros(self.size, *tensor.shape)
        every[self.rank] = tensor
        return self._all_reduce(every)

    def highest(self, own: int) -> int:
        return own if self.size == 1 else int(self.gather(torch.tensor(own).to(self.device)).max())

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        try:
            dist.all_reduce(tensor)
        except RuntimeError as error:
            raise PeerLostError(f"Tower {self.rank} has lost another tower: {error}") from error
        return tensor


def open_store(host: str, size: int) -> Any:
    """Where the towers meet. The system picks its port, so trials cannot collide."""
    return _Store(host, 0, size, True, _JOIN_TIMEOUT, wait_for_workers=False)


def join(group: Collectives, store: Any) -> None:
    """`store` is tower 0's own, and its host and port for the others."""
    if isinstance(store, tuple):
        store = _Store(*store, group.size, False, _JOIN_TIMEOUT)
    backend = "nccl" if group.device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=group.rank, world_size=group.size, timeout=_NO_TIMEOUT
    )

"""The groups of learners within which watchers agree on a skip or a stop."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist


class ProcessGroup(Protocol):
    """The learners that share their gradients, and so have to agree on every step."""

    @property
    def size(self) -> int: ...

    def highest(self, n: int) -> int:
        """Return the maximum of `n` over all learners. Each of them has to make this call."""


class OneProcess:
    size = 1

    def highest(self, n: int) -> int:
        return n


@dataclass(frozen=True)
class TorchGroup:
    """A group of `torch.distributed` that reduces tensors on the CPU. None is the default group."""

    group: Any

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    def highest(self, n: int) -> int:
        highest = torch.tensor([n])
        dist.all_reduce(highest, dist.ReduceOp.MAX, self.group)
        return int(highest)

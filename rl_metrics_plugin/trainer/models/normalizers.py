"""Tracks running moments, for scaling observations and rewards."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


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
        return ((x - self.mean.float()) / self.deviation).clamp(-10, 10)

    @torch.no_grad()
    def update(self, samples: Tensor, gather: Callable[[Tensor], Tensor]) -> None:
        """Merge `samples` [N, *shape] into the moments, along with the other towers' samples.

        A tower is one replica of the learner. `gather` stacks one tensor from every tower.
        """
        moments = self.mean.new_zeros(3, *self.mean.shape)
        if len(samples):
            moments[0] = len(samples)
            moments[2], moments[1] = torch.var_mean(samples.double(), dim=0, correction=0)
        for counts, mean, variance in gather(moments):  # Chan et al.'s formula for two groups.
            count = counts.ravel()[0]
            self.count += count
            share, shift = count / self.count.clamp(min=1), mean - self.mean
            self.mean += share * shift
            self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())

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
            share, shift = count / self.count.clamp(min=1), mean - self.mean
            self.mean += share * shift
            self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())

"""Running moments, for scaling observations and rewards."""

import torch
from torch import Tensor, nn


class RunningMoments(nn.Module):
    """Its state is in buffers, so it travels with the weights, to samplers and checkpoints."""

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
    def update(self, samples: Tensor) -> None:
        """Merge in `samples`, [N, *shape], by the formula of Chan et al. for two groups."""
        if not len(samples):
            return
        variance, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        self.count += len(samples)
        share, shift = len(samples) / self.count, mean - self.mean
        self.mean += share * shift
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())

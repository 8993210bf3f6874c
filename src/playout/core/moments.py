"""Running statistics."""

import torch
from torch import Tensor, nn


class RunningMoments(nn.Module):
    """The mean and variance of every row seen so far. Until one is seen they are 0 and 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def update(self, rows: Tensor) -> None:
        self.count += len(rows)
        share = len(rows) / self.count
        variance, mean = torch.var_mean(rows, 0, correction=0)
        shift = mean - self.mean
        self.variance = (1 - share) * self.variance + share * variance + share * (1 - share) * shift.square()
        self.mean = self.mean + share * shift

"""Batch normalisation for batches of any size, whole or shared among processes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class BatchNorm(nn.BatchNorm1d):
    """A batch of one row has no spread of its own, so it takes the running statistics."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float
    total: Callable[[Tensor], Tensor] | None = None
    """While processes share each batch: a differentiable sum over them. Torch's `SyncBatchNorm`
    does not run on the CPU."""

    def forward(self, x: Tensor) -> Tensor:
        total = self.total if self.training else None
        count = len(x) if total is None else int(total(torch.tensor(len(x), device=x.device)))
        if count < 2:
            statistics = self.running_mean, self.running_var
            return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)
        if total is None:
            return super().forward(x)
        mean = total(x.sum(0)) / count
        centred = x - mean
        squares = total(centred.square().sum(0))
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(squares.detach() / (count - 1), self.momentum)
        return torch.addcmul(self.bias, centred, self.weight * (squares / count + self.eps).rsqrt())

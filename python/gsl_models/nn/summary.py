"""The readout: one vector for each graph (Eq. 19)."""

from typing import Any

import torch
from torch import Tensor

from .state import Layout

_SUM, _MAX = 0, 2  # the modes of `torch.embedding_bag`


class _Readout(torch.autograd.Function):
    """`scatter_reduce` is several times slower, and autograd's own backward pass would write the
    `[nodes, features]` gradient three times where this one writes it once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout) -> Tensor:
        nodes, starts = torch.arange(len(x), device=x.device), layout.ptr[:-1]
        total = torch.embedding_bag(x, nodes, starts, False, _SUM)[0]
        largest, _, _, winners = torch.embedding_bag(x, nodes, starts, False, _MAX)
        ctx.save_for_backward(layout.graph_ids, layout.sizes[:, None], winners.clamp_min(0))
        return torch.cat((total / layout.sizes.clamp_min(1)[:, None], largest), 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ids, sizes, winners = ctx.saved_tensors
        mean, largest = grad.chunk(2, 1)
        spread = (mean / sizes.clamp_min(1)).index_select(0, ids)
        return spread.scatter_add_(0, winners, largest * (sizes > 0)), None


def readout(x: Tensor, layout: Layout) -> Tensor:
    """The mean and the maximum of each graph's rows, side by side; zeros for an empty graph."""
    if not len(x):
        return x.new_zeros(layout.num_graphs, 2 * x.shape[1])
    return _Readout.apply(x, layout)


def max_pool(x: Tensor, layout: Layout) -> Tensor:
    """The second half of `readout`; the first costs next to nothing beside it."""
    return readout(x, layout)[:, x.shape[1] :]

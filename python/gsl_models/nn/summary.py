"""The readout: one vector for each graph (Eq. 19)."""

import torch
from torch import Tensor

from .state import Layout

_MAX = 2  # a mode of `torch.embedding_bag`, which is several times faster than `scatter_reduce`


def max_pool(x: Tensor, layout: Layout) -> Tensor:
    """`[graphs, width]`: the maximum of each graph's rows of `x`; zeros for an empty graph.

    Examples:
        >>> import torch
        >>> from gsl_models.nn import State, max_pool
        >>> x = torch.tensor([[1.0], [3.0]])
        >>> max_pool(x, State.of(x).layout).tolist()
        [[3.0]]
    """
    if not len(x):
        return x.new_zeros(layout.num_graphs, x.shape[1])
    nodes = torch.arange(len(x), device=x.device)
    winners = torch.embedding_bag(x.detach(), nodes, layout.ptr[:-1], False, _MAX)[3]
    return x.gather(0, winners.clamp_min(0)) * (layout.sizes[:, None] > 0)


def readout(x: Tensor, layout: Layout) -> Tensor:
    """The mean and the maximum of each graph's rows, side by side; zeros for an empty graph.

    Args:
        x: `[nodes, width]`.
        layout: Which nodes make up which graph.

    Returns:
        `[graphs, 2 * width]`.

    Examples:
        >>> import torch
        >>> from gsl_models.nn import State, readout
        >>> x = torch.tensor([[1.0], [3.0], [5.0]])
        >>> readout(x, State.of(x, batch=torch.tensor([0, 0, 1])).layout).tolist()
        [[2.0, 3.0], [5.0, 5.0]]
    """
    total = x.new_zeros(layout.num_graphs, x.shape[1]).index_add_(0, layout.graph_ids, x)
    return torch.cat((total / layout.sizes.clamp_min(1)[:, None], max_pool(x, layout)), 1)

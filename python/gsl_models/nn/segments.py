"""From the nodes of a batch to its graphs."""

import torch
from torch import Tensor

from .state import Layout


def positions(layout: Layout) -> Tensor:
    """The number of each node within its graph."""
    ids = layout.graph_ids
    return torch.arange(len(ids), device=ids.device) - layout.ptr[ids]


def graph_sums(values: Tensor, layout: Layout) -> Tensor:
    """`[graphs, ...]`: the sum of `values` over each graph's nodes."""
    if layout.num_graphs == 1:
        return values.sum(0, keepdim=True)
    return values.new_zeros(layout.num_graphs, *values.shape[1:]).index_add(
        0, layout.graph_ids, values
    )

"""PyG's nearest-neighbour searches, layer and transform, with no need of pyg-lib."""

from collections.abc import Callable
from math import nan
from typing import Any

import torch
from torch import Tensor
from torch_geometric import transforms
from torch_geometric.data import Data
from torch_geometric.nn import EdgeConv, aggr
from torch_geometric.typing import OptTensor, PairOptTensor, PairTensor

from ..ops.knn import knn, knn_graph, nearest_edges
from ..primitives.checks import check_count
from .edge_messages import edge_messages, has_hooks
from .pyg_hooks import enable

__all__ = ["DynamicEdgeConv", "KNNGraph", "enable", "knn", "knn_graph"]

# `amax` is the faster forward, but its backward pass takes four times as long as that of `max`.
_REDUCTIONS: dict[type, Callable[[Tensor, int], Tensor]] = {
    aggr.MaxAggregation: lambda x, dim: x.max(dim).values if x.requires_grad else x.amax(dim),
    aggr.MinAggregation: lambda x, dim: x.min(dim).values if x.requires_grad else x.amin(dim),
    aggr.SumAggregation: torch.sum,
    aggr.MeanAggregation: torch.mean,
}


class DynamicEdgeConv(EdgeConv):
    """`torch_geometric.nn.DynamicEdgeConv`: `EdgeConv` on each point's `k` nearest, itself too.

    A point with a NaN or infinite feature gives NaN in its own row, and reaches no other.

    Args:
        nn: Maps `[x_i, x_j - x_i]` on each edge, `[edges, 2·d]`, to `[edges, out]`.
        k: Neighbours of each point.
        aggr: How a point's messages are combined, as in `EdgeConv`.
        num_workers: Unused: `torch.set_num_threads` decides.
        backend: "auto", or a name from `available_backends()`.
        **kwargs: Passed to `MessagePassing`.

    Examples:
        >>> import torch
        >>> from gsl_kernels.integrations.pyg import DynamicEdgeConv
        >>> conv = DynamicEdgeConv(torch.nn.Linear(2 * 3, 32), k=6)
        >>> conv(torch.rand(100, 3)).shape
        torch.Size([100, 32])
    """

    def __init__(
        self,
        nn: Callable[[Tensor], Tensor],
        k: int,
        aggr: str = "max",
        num_workers: int = 1,
        *,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(nn, aggr, flow="source_to_target", **kwargs)
        self.k, self.num_workers, self.backend = check_count("k", k, 1), num_workers, backend

    def forward(self, x: Tensor | PairTensor, batch: OptTensor | PairOptTensor = None) -> Tensor:
        """Finds the neighbours in `x`, and convolves over them.

        Args:
            x: `[n, d]`, or a pair: the sources and then the n targets of a bipartite graph.
            batch: `[n]`, the sorted graph id of each point, or a pair of them.

        Returns:
            `[n, out]`.
        """
        x = (x, x) if isinstance(x, Tensor) else x
        batch_x, batch_y = batch if isinstance(batch, (tuple, list)) else (batch, batch)
        if x[0].dim() != 2:
            raise ValueError(f"x must have shape [points, features], got {list(x[0].shape)}")
        edges = nearest_edges(x[0], x[1], self.k, batch_x, batch_y, backend=self.backend)
        eager = not torch.compiler.is_compiling()  # a trace does not know the number of edges
        full = eager and edges.shape[1] == x[1].shape[0] * self.k
        plain = eager and type(self) is DynamicEdgeConv and not (self.explain or has_hooks(self))
        if plain and x[0].is_floating_point():
            messages = edge_messages(self.nn, x[0], x[1], edges, self.backend)
            out = self.aggregate(messages, edges[1], None, x[1].shape[0], full)
        else:
            # propagate_type: (x: PairTensor, full: bool)
            out = self.propagate(edges, x=x, full=full)
        if full or not out.is_floating_point():
            return out
        # With no edges, a point that is not finite would pass for a row of zeros.
        return out.masked_fill(~x[1].isfinite().all(1).view(-1, *[1] * (out.dim() - 1)), nan)

    def aggregate(
        self, inputs: Tensor, index: Tensor, ptr: OptTensor, dim_size: int, full: bool
    ) -> Tensor:
        """Combines each point's messages. If all have k (`full`), this needs no scatter."""
        reduce = _REDUCTIONS.get(type(self.aggr_module))
        if full and reduce is not None and inputs.dim() == 2:
            return reduce(inputs.unflatten(0, (dim_size, self.k)), 1)
        return super().aggregate(inputs, index, ptr, dim_size)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nn={self.nn}, k={self.k})"


def _undirected(edges: Tensor, num_nodes: int) -> Tensor:
    """PyG's `to_undirected`, with each edge as one integer, so that nothing is permuted."""
    bits = num_nodes.bit_length()
    entries = (edges << bits).bitwise_or_(edges.flip(0)).flatten().unique()
    return torch.stack((entries >> bits, entries & ((1 << bits) - 1)))


class KNNGraph(transforms.KNNGraph):
    """`torch_geometric.transforms.KNNGraph`: replaces the edges by those of `knn_graph(pos)`.

    It takes `knn_graph`'s arguments, and `force_undirected`, which adds each edge's reverse. It
    clears `edge_attr` and `edge_weight`, since both belong to the old edges.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from gsl_kernels.integrations.pyg import KNNGraph
        >>> KNNGraph(k=6)(Data(pos=torch.rand(100, 3)))
        Data(pos=[100, 3], edge_index=[2, 600])
    """

    def forward(self, data: Data) -> Data:
        """Returns `data` with a new `edge_index`, from `data.pos`, `[n, d]`, and `data.batch`."""
        if data.pos is None:
            raise ValueError("KNNGraph needs the points in data.pos")
        edges = knn_graph(data.pos, self.k, data.batch, self.loop, self.flow, self.cosine)
        if self.force_undirected:
            edges = _undirected(edges, len(data.pos))
        data.edge_index, data.edge_attr, data.edge_weight = edges, None, None
        return data

"""PyG's nearest-neighbour layer and transform, with no need of pyg-lib."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import transforms
from torch_geometric.data import Data
from torch_geometric.nn import EdgeConv, aggr
from torch_geometric.typing import OptTensor, PairOptTensor, PairTensor
from torch_geometric.utils import to_undirected

from ..ops.knn import knn, knn_graph, nearest
from ..primitives.checks import check_count
from ._edge_mlp import edge_messages, has_hooks

__all__ = ["DynamicEdgeConv", "KNNGraph", "knn", "knn_graph"]

# `amax` is the faster forward, but its backward pass takes four times as long as that of `max`.
_REDUCTIONS: dict[type, Callable[[Tensor, int], Tensor]] = {
    aggr.MaxAggregation: lambda x, dim: x.max(dim).values if x.requires_grad else x.amax(dim),
    aggr.MinAggregation: lambda x, dim: x.min(dim).values if x.requires_grad else x.amin(dim),
    aggr.SumAggregation: torch.sum,
    aggr.MeanAggregation: torch.mean,
}


class DynamicEdgeConv(EdgeConv):
    """`torch_geometric.nn.DynamicEdgeConv`: `EdgeConv` on each point's `k` nearest, itself too.

    `num_workers` is unused: `torch.set_num_threads` decides.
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
        """A pair gives the sources and then the targets of a bipartite graph."""
        x = (x, x) if isinstance(x, Tensor) else x
        batch_x, batch_y = batch if isinstance(batch, (tuple, list)) else (batch, batch)
        if x[0].dim() != 2:
            raise ValueError(f"x must have shape [points, features], got {list(x[0].shape)}")
        edges = nearest(
            x[0], x[1], self.k, batch_x, batch_y, False, self.backend, query_first=False
        )
        eager = not torch.compiler.is_compiling()  # a trace does not know the number of edges
        full = eager and edges.shape[1] == x[1].shape[0] * self.k
        plain = eager and type(self) is DynamicEdgeConv and not (self.explain or has_hooks(self))
        if plain and x[0].is_floating_point():
            messages = edge_messages(self.nn, x[0], x[1], edges, self.backend)
            return self.aggregate(messages, edges[1], None, x[1].shape[0], full)
        # propagate_type: (x: PairTensor, full: bool)
        return self.propagate(edges, x=x, full=full)

    def aggregate(
        self, inputs: Tensor, index: Tensor, ptr: OptTensor, dim_size: int, full: bool
    ) -> Tensor:
        """When every point has all its k messages they lie in rows, and need no scatter."""
        reduce = _REDUCTIONS.get(type(self.aggr_module))
        if full and reduce is not None and inputs.dim() == 2:
            return reduce(inputs.unflatten(0, (dim_size, self.k)), 1)
        return super().aggregate(inputs, index, ptr, dim_size)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nn={self.nn}, k={self.k})"


class KNNGraph(transforms.KNNGraph):
    """`torch_geometric.transforms.KNNGraph`: replaces the edges by those of `knn_graph(pos)`."""

    def forward(self, data: Data) -> Data:
        if data.pos is None:
            raise ValueError("KNNGraph needs the points in data.pos")
        edges = knn_graph(data.pos, self.k, data.batch, self.loop, self.flow, self.cosine)
        if self.force_undirected:
            edges = to_undirected(edges, num_nodes=data.num_nodes)
        data.edge_index, data.edge_attr, data.edge_weight = edges, None, None
        return data

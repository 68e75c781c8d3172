"""A data set of graphs held in a few flat tensors, so that a batch is a few gathers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from .features import to_dense

MAX_DEGREE = 63


def degree_features(edge_index: Tensor | None, num_nodes: int) -> Tensor:
    """Features for nodes that have none: the one-hot in-degree, capped, and its logarithm."""
    if edge_index is None:
        raise ValueError("the data has neither node features x nor an edge_index")
    degree = torch.bincount(edge_index[1], minlength=num_nodes)[:, None]
    x = torch.zeros(num_nodes, MAX_DEGREE + 1, device=degree.device)
    return torch.cat((x.scatter_(1, degree.clamp_max(MAX_DEGREE), 1.0), degree.log1p()), 1)


def _pointers(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _ranges(ptr: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The items of the chosen graphs in order, the place in `ids` of each, and the new starts."""
    sizes = ptr[ids + 1] - ptr[ids]
    owner, starts = torch.repeat_interleave(sizes), sizes.cumsum(0) - sizes
    return torch.arange(len(owner)) + (ptr[ids] - starts).index_select(0, owner), owner, starts


@dataclass(eq=False)
class GraphSet:
    x: Tensor
    node_ptr: Tensor
    edge_index: Tensor
    """Numbered within each graph."""
    edge_ptr: Tensor
    edge_weight: Tensor | None = None
    y: Tensor | None = None
    name: str = ""
    extras: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(dataset: "Iterable[Data] | GraphSet") -> "GraphSet":
        """From a PyG data set or a list of `Data`. Graphs without `x` get degree features."""
        if isinstance(dataset, GraphSet):
            return dataset
        graphs = list(dataset) if isinstance(dataset, Iterable) else [dataset]
        if not graphs or not all(isinstance(graph, Data) for graph in graphs):
            raise TypeError("data must be a PyG Data, or a non-empty data set or list of them")
        none = torch.empty((2, 0), dtype=torch.int64)
        edges = [none if g.edge_index is None else g.edge_index.cpu().long() for g in graphs]
        xs = [
            degree_features(g.edge_index, g.num_nodes)
            if g.x is None or g.x.shape[1:] == (0,)
            else to_dense(g.x)
            for g in graphs
        ]
        for i, (x, index) in enumerate(zip(xs, edges, strict=True)):
            if x.shape[1:] != xs[0].shape[1:]:
                raise ValueError(f"graph {i} has x of shape {list(x.shape)}, unlike graph 0")
            if index.numel() and not 0 <= index.min() <= index.max() < len(x):
                raise IndexError(f"graph {i} has an edge_index outside its {len(x)} nodes")
        weight = y = None
        if any(g.edge_weight is not None for g in graphs):
            weight = torch.cat(
                [
                    torch.ones(index.shape[1]) if g.edge_weight is None else g.edge_weight.cpu()
                    for g, index in zip(graphs, edges, strict=True)
                ]
            )
        if all(g.y is not None for g in graphs):
            ys = [torch.as_tensor(g.y).flatten() for g in graphs]
            if any(len(target) != len(ys[0]) for target in ys):
                raise ValueError("each graph of a data set must have one label y, not one a node")
            y = torch.stack(ys).cpu()
        return GraphSet(
            torch.cat(xs).detach().cpu(),
            _pointers(torch.tensor([len(x) for x in xs])),
            torch.cat(edges, 1),
            _pointers(torch.tensor([index.shape[1] for index in edges])),
            weight,
            y,
            str(getattr(dataset, "name", "")),
            dict(getattr(dataset, "extras", {})),
        )

    def __len__(self) -> int:
        return len(self.node_ptr) - 1

    def batch(self, ids: Tensor) -> Data:
        """The chosen graphs as one, with PyG's `batch` and `num_graphs`."""
        nodes, batch, starts = _ranges(self.node_ptr, ids)
        edges, owner, _ = _ranges(self.edge_ptr, ids)
        ends = torch.stack([end.index_select(0, edges) for end in self.edge_index])
        return Data(
            x=self.x.index_select(0, nodes),
            edge_index=ends.add_(starts.index_select(0, owner)),
            edge_weight=None if self.edge_weight is None else self.edge_weight[edges],
            batch=batch,
            num_graphs=len(ids),
        )

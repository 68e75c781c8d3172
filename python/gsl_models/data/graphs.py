"""A data set of graphs held in a few flat tensors, so that a batch is a few gathers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data

from .features import to_dense

MAX_DEGREE = 63


def degree_features(edge_index: Tensor | None, num_nodes: int) -> Tensor:
    """Features for nodes that have none: the one-hot in-degree, capped, and its logarithm."""
    if edge_index is None:
        raise ValueError("the data has neither node features x nor an edge_index")
    degree = torch.bincount(edge_index[1], minlength=num_nodes)[:, None]
    x = torch.zeros(num_nodes, MAX_DEGREE + 1, device=degree.device)
    return torch.cat((x.scatter_(1, degree.clamp_max(MAX_DEGREE), 1.0), degree.log1p()), 1)


def tensors_of(graph: Data) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A graph's `x`, `edge_index` and `edge_weight`. One with no `x` gets degree features."""
    x, edges, weights = (
        None if value is None else torch.as_tensor(value).detach()
        for value in (graph.x, graph.edge_index, graph.edge_weight)
    )
    if edges is None and (name := next((n for n in ("adj_t", "adj") if n in graph), None)):
        raise ValueError(f"the data holds its edges as {name}: give them as edge_index")
    if x is None or x.shape[1:] == (0,):
        x = degree_features(edges, graph.num_nodes or 0)
    return x, edges, weights


def has_node_labels(graph: Data) -> bool:
    """Whether `y` has a row for each node, and there are several."""
    return getattr(graph.y, "ndim", 0) > 0 and len(graph.y) == graph.num_nodes > 1


def _graph_labels(graphs: list[Data]) -> Tensor | None:
    """`[graphs, targets]`, or None unless every graph has a `y`."""
    if any(graph.y is None for graph in graphs):
        return None
    ys = [torch.as_tensor(graph.y).flatten() for graph in graphs]
    if any(len(y) != len(ys[0]) for y in ys) or all(map(has_node_labels, graphs)):
        raise ValueError(
            "each graph of a data set must have one label y, of shape [1] or [1, targets], not one "
            "a node. To label the nodes of several graphs, pass Batch.from_data_list(graphs)"
        )
    return torch.stack(ys).cpu()


def _pointers(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _ranges(ptr: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The items of the chosen graphs in order, the place in `ids` of each, and the new starts."""
    sizes = ptr[ids + 1] - ptr[ids]
    owner, starts = torch.repeat_interleave(sizes), sizes.cumsum(0) - sizes
    return torch.arange(len(owner)) + (ptr[ids] - starts).index_select(0, owner), owner, starts


@dataclass(eq=False)
class GraphSet:
    """A data set of graphs in a few flat tensors, so that making a batch is quick.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from gsl_models.data import GraphSet
        >>> graphs = GraphSet.of([Data(torch.ones(size, 4)) for size in (2, 3, 1)])
        >>> graphs.batch(torch.tensor([2, 0])).batch.tolist()
        [0, 1, 1]
    """

    x: Tensor
    """`[nodes, features]` of all the graphs, or `[nodes]` token ids."""
    node_ptr: Tensor
    """`[graphs + 1]`: each graph's first row of `x`, and then the number of rows."""
    edge_index: Tensor
    """`[2, edges]`, with the nodes numbered within each graph."""
    edge_ptr: Tensor
    """`[graphs + 1]`: each graph's first edge, and then the number of edges."""
    edge_weight: Tensor | None = None
    y: Tensor | None = None
    """`[graphs]` or `[graphs, targets]`."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What a model needs beside the graphs, such as word vectors."""

    @staticmethod
    def of(dataset: Any, labels: bool = True) -> "GraphSet":
        """From a PyG data set, `DataLoader`, `Batch`, `Data`, or a list of the last two.

        Graphs without `x` get degree features. With `labels=False`, `y` is not read.
        """
        dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
        if isinstance(dataset, GraphSet):
            return dataset
        several = isinstance(dataset, Iterable) and not isinstance(dataset, Data)
        graphs: list[Data] = []
        for item in dataset if several else [dataset]:
            graphs += item.to_data_list() if isinstance(item, Batch) else [item]
        if not graphs or not all(isinstance(graph, Data) for graph in graphs):
            raise TypeError("data must be a PyG Data, or a non-empty data set or list of them")
        xs, indices, weights = zip(*map(tensors_of, graphs), strict=True)
        none = torch.empty((2, 0), dtype=torch.int64)
        edges = [none if index is None else index.cpu().long() for index in indices]
        for i, (x, index) in enumerate(zip(xs, edges, strict=True)):
            if x.shape[1:] != xs[0].shape[1:]:
                raise ValueError(f"graph {i} has x of shape {list(x.shape)}, unlike graph 0")
            if index.numel() and not 0 <= index.min() <= index.max() < len(x):
                raise IndexError(f"graph {i} has an edge_index outside its {len(x)} nodes")
        weight = None
        if any(given is not None for given in weights):
            pairs = zip(weights, edges, strict=True)
            weight = torch.cat([torch.ones(e.shape[1]) if w is None else w.cpu() for w, e in pairs])
        return GraphSet(
            torch.cat([to_dense(x) for x in xs]).cpu(),
            _pointers(torch.tensor([len(x) for x in xs])),
            torch.cat(edges, 1),
            _pointers(torch.tensor([index.shape[1] for index in edges])),
            weight,
            _graph_labels(graphs) if labels else None,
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

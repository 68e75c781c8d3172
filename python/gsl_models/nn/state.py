"""What passes from layer to layer. It keeps the graph as a `Graph`, so no layer sorts edges."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gsl_kernels as gk


def identity_graph(size: int, device: torch.device) -> gk.Graph:
    """Built as a selection, which spares it the checks on an `edge_index`."""
    own = torch.arange(size, device=device)[:, None]
    return gk.TopK(torch.ones(size, 1, device=device), own, None, (size, size)).graph()


@dataclass(eq=False)
class Layout:
    """Which nodes make up which graph, and the given edges. What follows from them is cached."""

    num_nodes: int
    edge_index: Tensor
    """The edges of the data, without the learned ones; `[2, 0]` if it has none."""
    batch: Tensor | None = None
    """The sorted graph id of each node, or None for one graph."""
    num_graphs: int = 1
    cache: dict[Any, Any] = field(default_factory=dict)
    """For anything constant that a model derives from the data."""

    @cached_property
    def graph_ids(self) -> Tensor:
        """`batch`, or zeros."""
        if self.batch is None:
            return torch.zeros(self.num_nodes, dtype=torch.int64, device=self.edge_index.device)
        return self.batch

    @cached_property
    def sizes(self) -> Tensor:
        return torch.bincount(self.graph_ids, minlength=self.num_graphs)

    @cached_property
    def ptr(self) -> Tensor:
        """The first node of each graph, and then the number of nodes."""
        return torch.nn.functional.pad(self.sizes.cumsum(0), (1, 0))

    @cached_property
    def identity(self) -> gk.Graph:
        return identity_graph(self.num_nodes, self.edge_index.device)

    def lowest_degree(self, sample: int | float) -> Tensor:
        """The nodes that query in the Fast form."""
        key = ("rows", type(sample), sample)  # 1 is a count, 1.0 a fraction
        if key not in self.cache:
            self.cache[key] = gk.lowest_degree_nodes(
                self.edge_index, self.num_nodes, sample, self.batch
            )
        return self.cache[key]

    def mean(self, values: Tensor, rows: Tensor | None = None) -> Tensor:
        """The mean over each graph's nodes, then over graphs. `values` belong to `rows`."""
        if self.batch is None:
            return values.sum() / max(len(values), 1)
        if self.cache.get("mean", (self,))[0] is not rows:
            ids = self.batch if rows is None else self.batch.index_select(0, rows)
            sizes = self.sizes if rows is None else torch.bincount(ids)
            self.cache["mean"] = rows, (sizes * sizes.count_nonzero()).index_select(0, ids)
        return (values / self.cache["mean"][1]).sum()


class State(NamedTuple):
    x: Tensor
    graph: gk.Graph
    """The current graph, without added self-loops or normalisation."""
    layout: Layout
    regularizer: Tensor | float = 0.0
    """The sum of the regularisers of the layers so far."""
    normalized: tuple[gk.Graph, gk.Graph] | None = None
    """A graph and its `gcn_norm`, for layers that leave the graph as it is."""
    wanted: Tensor | None = None
    """The nodes whose logits will be read, if not all. A model may leave the others wrong."""

    @staticmethod
    def of(
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        num_graphs: int | None = None,
    ) -> "State":
        """From PyG's arguments."""
        if not isinstance(x, Tensor):
            pair = ": a learned graph joins one set of nodes, not a bipartite pair"
            hint = pair if isinstance(x, (tuple, list)) else ""
            raise TypeError(f"x must be one tensor, got {type(x).__name__}{hint}")
        n = x.shape[0]
        if edge_index is None:
            edge_index = torch.empty((2, 0), dtype=torch.int64, device=x.device)
        graph = gk.Graph.from_edge_index(edge_index, edge_weight, n)
        if batch is not None:
            if batch.shape != (n,):
                raise ValueError(f"batch must have shape [{n}], got {list(batch.shape)}")
            if batch.is_cpu and bool((batch.diff() < 0).any()):
                raise ValueError("batch must be sorted, so that each graph's nodes are adjacent")
            batch = batch.long()
        if num_graphs is None:
            num_graphs = 1 if batch is None or n == 0 else int(batch[-1]) + 1
        return State(x, graph, Layout(n, edge_index, batch, num_graphs))

    def penalty(self) -> Tensor:
        """`regularizer` as a tensor."""
        if isinstance(self.regularizer, Tensor):
            return self.regularizer
        return torch.zeros((), dtype=self.graph.dtype, device=self.graph.device)

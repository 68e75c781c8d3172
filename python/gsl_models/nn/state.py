"""What passes from layer to layer. It keeps the graph as a `Graph`, so no layer sorts edges."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import gsl_kernels as gk

T = TypeVar("T")


def identity_graph(size: int, device: torch.device) -> gk.Graph:
    """Self-loops of weight 1."""
    return gk.Graph.from_edge_index(torch.arange(size, device=device).expand(2, -1), None, size)


@dataclass(eq=False)
class Layout:
    """Which nodes make up which graph of a batch, and the data's own edges.

    Examples:
        >>> import torch
        >>> from gsl_models.nn import State
        >>> layout = State.of(torch.ones(3, 2), batch=torch.tensor([0, 0, 1])).layout
        >>> layout.sizes.tolist(), layout.ptr.tolist()
        ([2, 1], [0, 2, 3])
    """

    num_nodes: int
    source: "Tensor | tuple[Layout, Tensor]"
    """The data's `edge_index`; or, after pooling, the layout before it and the nodes kept."""
    batch: Tensor | None = None
    """`[nodes]`: the sorted graph id of each node, or None for one graph."""
    num_graphs: int = 1
    num_keys: int | None = None
    """If set, only this many first nodes may be neighbours: the training rows, beside new ones."""
    search: tuple[Tensor, Tensor] | None = None
    """For a model that searches now and then: its last search's weights, and the neighbours."""
    _neighbours: dict[object, Tensor] = field(default_factory=dict)
    _results: dict[object, tuple[list[weakref.ref[Any]], Any]] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        """Where the layout's tensors are."""
        return (self.source if isinstance(self.source, Tensor) else self.source[1]).device

    @cached_property
    def edge_index(self) -> Tensor:
        """`[2, edges]`: the data's edges among these nodes, without any that were learned."""
        if isinstance(self.source, Tensor):
            return self.source
        before, kept = self.source
        number = kept.new_full((before.num_nodes,), -1)
        number[kept] = torch.arange(len(kept), device=self.device)
        source, target = (number.index_select(0, end) for end in before.edge_index)
        among = ((source | target) >= 0).nonzero().squeeze(1)
        return torch.stack((source.index_select(0, among), target.index_select(0, among)))

    @cached_property
    def graph_ids(self) -> Tensor:
        """`[nodes]`: `batch`, or zeros."""
        if self.batch is None:
            return torch.zeros(self.num_nodes, dtype=torch.int64, device=self.device)
        return self.batch

    @cached_property
    def sizes(self) -> Tensor:
        """`[graphs]`: the number of nodes in each."""
        return torch.bincount(self.graph_ids, minlength=self.num_graphs)

    @cached_property
    def ptr(self) -> Tensor:
        """`[graphs + 1]`: the first node of each graph, and then the number of nodes."""
        return torch.nn.functional.pad(self.sizes.cumsum(0), (1, 0))

    @property
    def positions(self) -> Tensor:
        """`[nodes]`: the number of each node within its graph."""
        return torch.arange(self.num_nodes, device=self.device) - self.ptr[self.graph_ids]

    def sum(self, values: Tensor) -> Tensor:
        """`[graphs, ...]`: the sum of `values`, `[nodes, ...]`, over each graph's nodes."""
        if self.num_graphs == 1:
            return values.sum(0, keepdim=True)
        total = values.new_zeros(self.num_graphs, *values.shape[1:])
        return total.index_add_(0, self.graph_ids, values)

    def cached(self, name: object, compute: Callable[[], T], *inputs: object) -> T:
        """`compute()`, or its last result under `name` if `inputs` are the very same objects.

        A node task keeps one layout for all epochs, so what does not change is computed once.
        A result is freed with the first of its inputs.
        """
        key = name, torch.is_grad_enabled()
        kept = self._results.get(key)
        if kept is None or any(old() is not new for old, new in zip(kept[0], inputs, strict=True)):
            layout = weakref.ref(self)

            def forget(_: object) -> None:
                if (alive := layout()) is not None:
                    alive._results.pop(key, None)

            kept = self._results[key] = [weakref.ref(x, forget) for x in inputs], compute()
        return kept[1]

    def topk(
        self, name: object, query: Tensor, key: Tensor, k: int, recall: float, **options: Any
    ) -> gk.TopK:
        """`gk.topk`. Below a `recall` of 1, it starts from its last result under `name`."""
        start = self._neighbours.get(name)
        top = gk.topk(query, key, k, recall=recall, start=start, **options)
        if top.recall < 1:
            self._neighbours[name] = top.indices.int()
        return top

    def lowest_degree(self, sample: int | float) -> Tensor:
        """The nodes of lowest in-degree in each graph: a count (an int), or a fraction."""
        return self.cached(
            ("lowest degree", type(sample), sample),  # 1 is a count, and 1.0 a fraction
            lambda: gk.lowest_degree_nodes(self.edge_index, self.num_nodes, sample, self.batch),
        )

    def mean(self, values: Tensor, rows: Tensor | None = None) -> Tensor:
        """The mean over each graph's nodes, then over graphs. `values` belong to `rows`, or all."""
        if self.batch is None:
            return values.sum() / max(len(values), 1)
        ids = self.batch if rows is None else self.batch.index_select(0, rows)
        sizes = self.sizes if rows is None else torch.bincount(ids)
        return (values / sizes.index_select(0, ids)).sum() / sizes.count_nonzero().clamp_min(1)


class State(NamedTuple):
    """The input and the output of a layer's `step`.

    Examples:
        >>> import torch
        >>> from gsl_models.nn import GSLConv, State
        >>> state = State.of(torch.randn(5, 8), edge_index=torch.tensor([[0, 1], [1, 0]]))
        >>> state = GSLConv(8, 4, k=2).step(state)
        >>> state.x.shape, state.graph.shape
        (torch.Size([5, 4]), (5, 5))
    """

    x: Tensor
    """`[nodes, features]`, dense or sparse."""
    graph: gk.Graph
    """The current graph, without added self-loops or normalisation."""
    layout: Layout
    regularizer: Tensor | float = 0.0
    """The sum of the regularisers of the layers so far."""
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
        """From PyG's `x`, `edge_index` (`[2, edges]`), `edge_weight` and sorted `batch`."""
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

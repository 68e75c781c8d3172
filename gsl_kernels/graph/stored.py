"""A graph held as a list of edges."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from ..backends.contracts import Edges
from ..backends.csr import CSR
from ..formula import nodes as f
from ..formula.nodes import Node
from ..formula.sweep import Grid, sweep
from ..primitives.edges import aggregate, edge_pairs
from ..primitives.registration import has_values, is_transformed
from ..primitives.sparse import edge_products
from . import dropout
from .base import Factor, Graph, check_edges
from .passes import Signal
from .tiles import as_tiles

MAX_REPEATS = 16
"""Past this a sum merges equal entries. Otherwise `g + g.T` in a loop would double each time."""


@dataclass(eq=False, repr=False)
class StoredGraph(Graph):
    """Edges in any order, so that sums and transposes cost no sort. Indices are in range."""

    row: Tensor
    col: Tensor
    weight: Tensor
    shape: tuple[int, int]
    repeats: int
    """1 if no entry is listed twice, or else about how often one may be."""
    backend: str
    tiles: tuple[Node, Grid] | None = field(default=None, init=False)
    """The same matrix as a formula, if `cached` found products quicker that way."""

    def __repr__(self) -> str:
        return f"Graph(shape={self.shape}, edges={len(self.row)}, dtype={self.dtype})"

    def _like(self) -> Tensor:
        return self.weight

    @property
    def T(self) -> StoredGraph:
        return replace(self, row=self.col, col=self.row, shape=(self.shape[1], self.shape[0]))

    def keep_edges(self, keep: Tensor) -> StoredGraph:
        """The edges where `keep` is True."""
        at = keep.nonzero().squeeze(1)
        return self if has_values(keep) and len(at) == len(keep) else self._pick(at)

    def placed(self, rows: Tensor, n: int) -> StoredGraph:
        """The graph of `n` rows in which these are `rows`, and the others are empty."""
        return replace(self, row=rows[self.row], shape=(n, self.shape[1]))

    def coalesce(self) -> StoredGraph:
        """The same graph with each entry listed once."""
        if self.repeats == 1:
            return self
        m = max(self.shape[1], 1)
        entries, slot = (self.row * m + self.col).unique(return_inverse=True)
        weight = self.weight.new_zeros(entries.shape[0]).index_add(0, slot, self.weight)
        return StoredGraph(entries // m, entries % m, weight, self.shape, 1, self.backend)

    def _degree(self) -> Tensor:
        return self._row_sums(self.weight)

    def _squared_norm(self) -> Tensor:
        graph = self.coalesce()
        return graph._row_sums(graph.weight.square())

    def _row_sums(self, values: Tensor) -> Tensor:
        # The sums are the same. `scatter_add_` is quicker, but its backward pass is slower.
        add = Tensor.index_add_ if values.requires_grad else Tensor.scatter_add_
        return add(values.new_zeros(self.shape[0]), 0, self.row, values)

    def _pick(self, at: Tensor) -> StoredGraph:
        row, col, weight = (x.index_select(0, at) for x in (self.row, self.col, self.weight))
        return replace(self, row=row, col=col, weight=weight)

    def _cached(self) -> StoredGraph:
        constant = self.weight.is_cpu and has_values(self.weight) and not self.weight.requires_grad
        if self.tiles or not constant or is_transformed():
            return self
        graph, grid = replace(self), Grid(self.shape, self.weight.new_empty(0), self.backend)
        graph.tiles = as_tiles(self.row, self.col, self.weight, grid)
        return graph if graph.tiles else self

    def _multiply(self, x: Tensor) -> Tensor:
        if self.tiles and x.dtype == self.dtype:
            return sweep([f.product(self.tiles[0], x)], self.tiles[1])[0]
        return aggregate(self.weight, x, Edges(self.row, self.col), self.shape[:1], self.backend)

    def _add(self, other: Graph) -> Graph:
        return self.joined(other) if isinstance(other, StoredGraph) else other._add(self)

    def joined(self, other: StoredGraph) -> StoredGraph:
        parts = [(graph.row, graph.col, graph.weight) for graph in (self, other)]
        row, col, weight = (torch.cat(pair) for pair in zip(*parts, strict=True))
        graph = StoredGraph(
            row, col, weight, self.shape, self.repeats + other.repeats, self.backend
        )
        return graph.coalesce() if graph.repeats > MAX_REPEATS and has_values(row) else graph

    def _scale(self, rows: Factor, cols: Factor) -> Graph:
        weight = self.weight
        for factor, index in ((rows, self.row), (cols, self.col)):
            if isinstance(factor, Tensor) and factor.dim():
                factor = factor.index_select(0, index)
            if factor is not None:
                weight = weight * factor
        return replace(self, weight=weight)

    def _softmax(self) -> StoredGraph:
        graph = self.coalesce()
        best = graph.weight.new_full(self.shape[:1], -torch.inf)
        best = best.scatter_reduce(0, graph.row, graph.weight.detach(), "amax")
        best = best.masked_fill(best == -torch.inf, 0)
        weight = (graph.weight - best.index_select(0, graph.row)).exp()
        total = graph._row_sums(weight)
        inverse = 1 / total.masked_fill(total == 0, 1)
        return replace(graph, weight=weight * inverse.index_select(0, graph.row))

    def _to(self, like: Tensor, backend: str) -> StoredGraph:
        row, col = self.row.to(like.device), self.col.to(like.device)
        return replace(self, row=row, col=col, weight=self.weight.to(like), backend=backend)

    def _dropout(self, p: float, seed: int) -> Graph:
        row_key, col_key = dropout.entry_keys(seed, self.shape, self.device)
        keys = row_key.index_select(0, self.row), col_key.index_select(0, self.col)
        graph = self.keep_edges(dropout.kept(*keys, p))
        return graph.scale(1 / (1 - p)) if p < 1 else graph

    def _take(self, rows: Tensor, cols: Tensor | None) -> Graph:
        size = rows.shape[0]
        position = rows.new_full(self.shape[:1], -1)
        position[rows] = torch.arange(size, device=self.device)
        taken = position >= 0
        keep = taken.index_select(0, self.row)
        graph = self.keep_edges(keep if cols is None else keep & taken.index_select(0, self.col))
        row = position.index_select(0, graph.row)
        col = graph.col if cols is None else position.index_select(0, graph.col)
        return replace(
            graph, row=row, col=col, shape=(size, self.shape[1] if cols is None else size)
        )

    def _smoothness(self, signal: Signal) -> Tensor:
        x = signal.x
        if isinstance(x, CSR):
            halves = signal.once(CSR.squared_norms) / 2
            gaps = halves.index_select(0, self.row) + halves.index_select(0, self.col)
            products = edge_products(x, x, self.row, self.col, self.backend)
            return self._row_sums(self.weight * (gaps - products))
        closeness = edge_pairs("l2", x, x, None, self.row, self.col, self.backend)
        return self._row_sums(self.weight * closeness) * -0.5

    def _topk(self, k: int) -> Graph:
        graph = self.coalesce()
        keys = _descending(graph.weight.detach()), graph.row
        order = None
        for key in (graph.col, *keys) if graph is self else keys:  # merging has sorted the columns
            row, turn = (key if order is None else key.index_select(0, order)).sort(stable=True)
            order = turn if order is None else order.index_select(0, turn)
        earlier = torch.nn.functional.pad(row, (min(k, self.shape[1]), 0), value=-1)[: row.shape[0]]
        return graph._pick(cast(Tensor, order)[row != earlier])

    def _addends(self, max_edges: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        return self.row, self.col, self.weight

    def _entries(self, max_edges: int | None) -> tuple[Tensor, Tensor, Tensor]:
        graph = self.coalesce()
        if max_edges is not None and has_values(graph.row):
            check_edges(len(graph.row), max_edges)
        return graph.row, graph.col, graph.weight

    def _column_ranges(self) -> Tensor:
        first = self.col.new_full(self.shape[:1], self.shape[1])
        first.scatter_reduce_(0, self.row, self.col, "amin")
        return torch.stack((first[self.row], self.col + 1))


def _descending(x: Tensor) -> Tensor:
    """Integers that ascend as `x` descends, NaN first. Torch sorts them several times faster."""
    bits = x.contiguous().view(torch.int32 if x.dtype == torch.float32 else torch.int64)
    largest = torch.iinfo(bits.dtype).max
    return ((bits & largest) * -bits.sign()).masked_fill_(x.isnan(), -largest)


Graph._of_edges = StoredGraph

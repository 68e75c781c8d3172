"""A graph that is recomputed in tiles whenever it is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..backends.csr import CSR
from ..backends.dtypes import cast
from ..formula import matrix
from ..formula import nodes as f
from ..formula.cache import rewritten
from ..formula.nodes import Node
from ..formula.program import flatten, shared
from ..formula.sweep import Grid
from ..primitives.registration import has_values, is_transformed
from . import dropout, listing
from .base import Factor, Graph
from .largest import largest_entries
from .listing import Term
from .passes import Answer, Pending, Signal
from .stored import StoredGraph


@dataclass(eq=False, repr=False)
class ImplicitGraph(Graph):
    """A sum of formulas, and of a stored graph if one was added. Changing it computes no tile."""

    terms: tuple[Term, ...]
    grid: Grid
    stored: StoredGraph | None = None
    kind = "implicit"

    def __post_init__(self) -> None:
        self.shape, self.backend = self.grid.shape, self.grid.backend

    def __repr__(self) -> str:
        kind = f"{self.kind}, cached" if self.grid.caches else self.kind
        return f"Graph(shape={self.shape}, {kind}, dtype={self.dtype})"

    def _like(self) -> Tensor:
        return self.grid.like

    @property
    def T(self) -> ImplicitGraph:
        return self._rewritten(f.transposer(), self.grid.T, self._on_stored(lambda part: part.T))

    def _multiply(self, x: Tensor) -> Answer:
        known = self._on_stored(lambda part: part._multiply(x))
        return Pending(f.product(self._tile(), cast(x, self.dtype)), self.grid, known)

    def _degree(self) -> Answer:
        output = Node("sum", (self._tile(), f.ONE))
        return Pending(output, self.grid, self._on_stored(StoredGraph._degree))

    def _squared_norm(self) -> Answer:
        tile, grid = self._tile(), self.grid
        if self.stored is not None:  # squares do not add up, so its edges join the formula
            (_, tile), grid = self._whole()
        return Pending(Node("sum", (tile, tile)), grid)

    def _smoothness(self, signal: Signal) -> Answer:
        distances, factor = signal.once(_own_distances, self.dtype)
        known = self._on_stored(lambda part: part._smoothness(signal))
        return Pending(f.row_sums(f.mul(self._tile(), distances)), self.grid, known, factor)

    def _add(self, other: Graph) -> Graph:
        own = self._widened(other.dtype)
        if isinstance(other, StoredGraph):
            stored = other if own.stored is None else own.stored.joined(other)
            return ImplicitGraph(own.terms, own.grid, stored)
        if not isinstance(other, ImplicitGraph):
            return other._add(self)
        other = other._widened(own.dtype)
        terms, grid = _merged(own.terms + other.terms), own.grid.union(other.grid)
        total = ImplicitGraph(terms, grid, own.stored)
        return total if other.stored is None else total._add(other.stored)

    def _scale(self, rows: Factor, cols: Factor) -> ImplicitGraph:
        factor = f.ONE
        for side, x, size in (("row", rows, self.shape[0]), ("col", cols, self.shape[1])):
            if isinstance(x, Tensor):
                vector = x.to(self.grid.like, copy=True).expand(size)
                factor = f.mul(factor, f.leaf(side, vector))
            elif x is not None:
                factor = f.mul(factor, f.number(x))
        terms = tuple(Term(keep, f.mul(value, factor)) for keep, value in self.terms)
        return ImplicitGraph(terms, self.grid, self._on_stored(lambda x: x._scale(rows, cols)))

    def _softmax(self) -> Graph:
        if len(self.terms) > 1 or self.stored is not None:  # a term is built on a single score
            return StoredGraph(*self._entries(None), self.shape, 1, self.backend)._softmax()
        (keep, value), grid = self.terms[0], self.grid
        with torch.no_grad():
            best = self._topk(1).degree()
        lead = f.add(value, f.leaf("row", best.masked_fill(best == -torch.inf, 0)), -1)
        graph = ImplicitGraph((Term(keep, Node("exp", (f.mul(keep, lead),))),), grid)
        total = graph.degree()
        return graph._scale(1 / total.masked_fill(total == 0, 1), None)

    def _dropout(self, p: float, seed: int) -> Graph:
        kept, factor = dropout.formula(p, seed, self.shape, self.device)
        terms = tuple(Term(f.mul(keep, kept), f.mul(value, factor)) for keep, value in self.terms)
        return ImplicitGraph(terms, self.grid, self._on_stored(lambda x: x._dropout(p, seed)))

    def _take(self, rows: Tensor, cols: Tensor | None) -> ImplicitGraph:
        grid = self.grid.take(rows) if cols is None else _subgrid(self.grid, rows)
        stored = self._on_stored(lambda part: part._take(rows, cols))
        take = f.taker(rows, cols)  # a cache has a gradient only as a whole
        constant = (cache for cache in self.grid.caches if not cache.leaf.data[0].requires_grad)
        return self._rewritten(take, grid._replace(caches=rewritten(constant, take)), stored)

    def placed(self, rows: Tensor, n: int) -> ImplicitGraph:
        """The graph of `n` rows in which these are `rows`, and the others are empty."""
        source = rows.new_full((n,), -1).index_copy(0, rows, torch.arange(len(rows)).to(rows))
        on, source = source >= 0, source.clamp_min(0)
        take, present = f.taker(source, None), f.leaf("row", on.to(self.dtype))
        terms = tuple(Term(f.mul(take(keep), present), take(value)) for keep, value in self.terms)
        stored = self._on_stored(lambda part: part.placed(rows, n))
        return ImplicitGraph(terms, self.grid.take(source, on), stored)

    def _cached(self) -> Graph:
        grid = matrix.caching([node for term in self.terms for node in term], self.grid)
        return replace(self, grid=grid, stored=self._on_stored(StoredGraph._cached))

    def with_scores(self, values: Tensor, starts: Tensor) -> ImplicitGraph:
        """This graph of one score, whose entry (i, j) is known to be `values[starts[i] + j]`."""
        if not self._is_eager():
            return self
        cache = matrix.cached(listing.find_pair(self.terms[0].value), self.grid, (values, starts))
        return replace(self, grid=self.grid._replace(caches=(cache,)))

    def _is_eager(self) -> bool:
        """Whether the graph's tensors are plain ones with values: not traced, mapped or dual."""
        data = flatten([node for term in self.terms for node in term]).data
        data += [] if self.stored is None else [self.stored.weight]
        return not is_transformed() and all(map(has_values, (self.grid.like, *data)))

    def _topk(self, k: int) -> Graph:
        whole, grid = self._whole()
        row, col, weight = largest_entries(whole, grid, k)
        if is_transformed() or listing.learns(*whole):
            if len(self.terms) == 1 and self.stored is None:
                weight = listing.with_bits(listing.on_edges(whole.value, grid, row, col), weight)
            else:
                (weight,) = listing.sample([f.mul(*whole)], row, col, grid)
        return StoredGraph(row, col, weight, grid.shape, 1, grid.backend)

    def _dense(self) -> Tensor:
        whole, grid = self._whole()
        if self.grid.reach is not None or not self._is_eager() or listing.learns(*whole):
            return super()._dense()
        return matrix.matrix(f.mul(*whole), grid)

    def _entries(self, max_edges: int | None) -> tuple[Tensor, Tensor, Tensor]:
        max_edges = listing.MAX_EDGES if max_edges is None else max_edges
        whole, grid = self._whole()
        counts = listing.count(whole.keep, grid, max_edges)
        if len(self.terms) == 1 and self.stored is None:
            return listing.entries(whole, grid, counts)._entries(None)
        parts = [listing.entries(term, self.grid) for term in self.terms]
        parts += [] if self.stored is None else [self.stored]
        return reduce(StoredGraph.joined, parts)._entries(None)

    def _column_ranges(self) -> Tensor:
        reach = self._whole()[1].reach
        return torch.tensor([[0], [self.shape[1]]], device=self.device) if reach is None else reach

    def _on_stored(self, change: Callable[[StoredGraph], Any]) -> Any:
        return None if self.stored is None else change(self.stored)

    def _rewritten(
        self, rewrite: Callable[[Node], Node], grid: Grid, stored: StoredGraph | None
    ) -> ImplicitGraph:
        terms = tuple(Term(rewrite(keep), rewrite(value)) for keep, value in self.terms)
        return ImplicitGraph(terms, grid, stored)

    def _widened(self, dtype: torch.dtype) -> ImplicitGraph:
        """A sweep has one dtype, so beside a float64 graph this one is scored in float64 too."""
        if dtype != torch.float64 or self.dtype == dtype:
            return self
        return self._to(self.grid.like.double(), self.backend)

    def _to(self, like: Tensor, backend: str) -> ImplicitGraph:
        moved: dict[int, Tensor] = {}  # features that were one tensor stay one

        def move(x: Any) -> Any:
            if x is not None and id(x) not in moved:
                moved[id(x)] = x.to(like) if x.is_floating_point() else x.to(like.device)
            return moved.get(id(x))

        grid = Grid(self.shape, like, backend, move(self.grid.reach), move(self.grid.col_reach))
        rewrite = f.rewriter(lambda node: node._replace(data=tuple(map(move, node.data))))
        return self._rewritten(rewrite, grid, self._on_stored(lambda part: part._to(like, backend)))

    def _tile(self) -> Node:
        """The sum of the terms."""
        return reduce(f.add, [f.mul(*term) for term in self.terms])

    def _whole(self) -> tuple[Term, Grid]:
        """The graph, with its stored part, as one formula that is 0 where it has no entry."""
        if len(self.terms) == 1 and self.stored is None:
            return self.terms[0], self.grid
        keep, value = reduce(f.add, [term.keep for term in self.terms]), self._tile()
        if self.stored is None:
            return Term(f.above(keep, f.ZERO), value), self.grid
        row, col, weight = self.stored.row, self.stored.col, cast(self.stored.weight, self.dtype)
        edges = f.edges(row, col, weight, self.shape)
        keep = f.add(keep, edges._replace(data=(torch.ones_like(weight), *edges.data[1:])))
        whole = Term(f.above(keep, f.ZERO), f.add(value, edges))
        return whole, self.grid.union(listing.edge_grid(edges, self.grid))


def _subgrid(grid: Grid, nodes: Tensor) -> Grid:
    """The grid of `A[nodes][:, nodes]`. Ranges of columns stay ranges only if `nodes` ascends."""
    reaches = grid.reach, grid.col_reach
    ascending = (
        any(x is not None for x in reaches)
        and has_values(nodes)
        and bool((nodes[1:] > nodes[:-1]).all())
    )
    reach, col_reach = (
        torch.searchsorted(nodes, x[:, nodes]) if ascending and x is not None else None
        for x in reaches
    )
    return Grid((nodes.shape[0],) * 2, grid.like, grid.backend, reach, col_reach)


def _merged(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    """Adds up terms that keep the same entries, once there are enough to repay looking for them.

    Otherwise `g + g.T` in a loop would double the formula each time.
    """
    if len(terms) <= 4:
        return terms
    nodes, merged = shared([node for term in terms for node in term]), dict[int, Term]()
    for keep, value in zip(nodes[::2], nodes[1::2], strict=True):
        earlier = merged.get(id(keep))
        merged[id(keep)] = Term(keep, value if earlier is None else f.add(earlier.value, value))
    return tuple(merged.values())


def graph_of(term: Term, grid: Grid, work: int, store: bool | None) -> Graph:
    """A term as a stored or an implicit graph. `store` is that of `threshold_graph`."""
    if store:
        return listing.entries(term, grid)
    stored = listing.if_sparse(term, grid, work) if store is None else None
    return stored or ImplicitGraph((term,), grid)


def half_distances(query: Any, key: Any) -> tuple[Node, float]:
    """`½‖query_i - key_j‖²` for two dense or two CSR matrices, as a formula and a factor on it."""
    if isinstance(query, Tensor):
        return f.pair("l2", query, key), -0.5
    halves = query.squared_norms() / 2
    others = halves if key is query else key.squared_norms() / 2
    norms = f.add(f.leaf("row", halves), f.leaf("col", others))
    return f.add(norms, f.sparse_dot(query, key), -1), 1


def _own_distances(x: Tensor | CSR, dtype: torch.dtype) -> tuple[Node, float]:
    x = cast(x, dtype) if isinstance(x, Tensor) else x._replace(values=cast(x.values, dtype))
    return half_distances(x, x)

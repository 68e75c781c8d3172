"""A graph that keeps a dense matrix for each block of its diagonal.

Scores of many features are smaller than the features themselves, and slow to compute again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..backends.csr import CSR
from ..backends.dtypes import accumulator, cast
from ..formula import nodes as f
from ..formula.matrix import matrix, symmetric_matrix
from ..formula.sweep import Grid
from ..primitives.registration import has_values, known_finite
from ..primitives.unit_rows import unit_heads
from .base import Graph
from .implicit import ImplicitGraph, half_distances
from .matmul import adjacency_matmul
from .passes import Answer, Signal
from .stored import StoredGraph

MIN_WIDTH = 1024
"""Scores of fewer features are as quick to compute again as to read."""
MIN_WORK = 2**23
"""The multiply-adds in a block's scores, on average, that repay a Python loop over the blocks."""
MAX_PAIRS = 2**24
"""The most scores that a graph keeps: 64 MB in float32."""
PAIRS_PER_FEATURE = 0.5
"""Nor does it keep more than this many for each feature of its queries and keys."""
FEW_EDGES = 0.05
"""Up to this share of the pairs, a list of edges is quicker than tiles."""

Place = tuple[range, range]
"""The rows and the columns of a block."""


@dataclass(eq=False, repr=False)
class BlockGraph(Graph):
    """At least one block, in order down the diagonal. A zero in a block is no edge."""

    blocks: dict[Place, Tensor]
    shape: tuple[int, int]
    backend: str
    make_implicit: Callable[[], Any]
    transposed: bool = False
    """Whether this is the transpose of what `make_implicit` gives."""

    def __repr__(self) -> str:
        return f"Graph(shape={self.shape}, dense blocks, dtype={self.dtype})"

    def _like(self) -> Tensor:
        return next(iter(self.blocks.values()))

    @property
    def T(self) -> BlockGraph:
        blocks = {(cols, rows): block.T for (rows, cols), block in self.blocks.items()}
        return replace(self, blocks=blocks, shape=self.shape[::-1], transposed=not self.transposed)

    def _multiply(self, x: Tensor) -> Tensor:
        parts = split(cast(x, self.dtype), [cols for _, cols in self.blocks])
        pairs = zip(self.blocks.values(), parts, strict=True)
        return self._join(self.blocks, (adjacency_matmul(*pair, self.backend) for pair in pairs))

    def _degree(self) -> Tensor:
        return self._join(self.blocks, (block.sum(1) for block in self.blocks.values()))

    def _squared_norm(self) -> Tensor:
        return self._join(self.blocks, (block.square().sum(1) for block in self.blocks.values()))

    def _squared_distance(self, other: Graph) -> Answer:
        if isinstance(other, BlockGraph):
            places = sorted(self.blocks | other.blocks, key=lambda place: place[0].start)
            if all(above[0].stop <= below[0].start for above, below in pairwise(places)):
                gaps: Any = (self.blocks.get(at, 0) - other.blocks.get(at, 0) for at in places)
                return self._join(places, (gap.square().sum(1) for gap in gaps))
        return super()._squared_distance(other)

    def _smoothness(self, signal: Signal) -> Answer:
        x = signal.x.values if isinstance(signal.x, CSR) else signal.x
        if x.requires_grad or not known_finite(x):
            return self._general()._smoothness(signal)
        sums = (
            (block * signal.once(_half_distances, place, self.dtype, self.backend)).sum(1)
            for place, block in self.blocks.items()
        )
        return self._join(self.blocks, sums)

    def _column_ranges(self) -> Tensor:
        ends = [(cols.start, cols.stop) for _, cols in self.blocks]
        return torch.tensor(ends, device=self.device).T

    def _general(self) -> Graph:
        """The same graph as a kind that has every method: stored if its edges are few."""
        blocks = self.blocks.values()
        edges, pairs = sum(a.count_nonzero() for a in blocks), sum(a.numel() for a in blocks)
        if not all(map(has_values, blocks)) or edges > FEW_EDGES * pairs:
            return self.T._implicit().T if self.transposed else self._implicit()
        parts = []
        for (rows, cols), block in self.blocks.items():
            row, col = block.nonzero(as_tuple=True)
            parts.append((row + rows.start, col + cols.start, block[row, col]))
        row, col, weight = map(torch.cat, zip(*parts, strict=True))
        return StoredGraph(row, col, weight, self.shape, 1, self.backend)

    def _implicit(self) -> ImplicitGraph:
        """What `make_implicit` gives, reading its scores from these blocks."""
        values = torch.cat([block.detach().flatten() for block in self.blocks.values()])
        starts, at = torch.full(self.shape[:1], len(values), device=self.device), 0
        for rows, cols in self.blocks:
            ends = at - cols.start, at - cols.start + len(rows) * len(cols)
            torch.arange(*ends, len(cols), out=starts[rows.start : rows.stop])
            at += len(rows) * len(cols)
        return self.make_implicit().with_scores(values, starts)

    def _dense(self) -> Tensor:
        dense = self._like().new_zeros(self.shape)
        for (rows, cols), block in self.blocks.items():
            dense[rows.start : rows.stop, cols.start : cols.stop] = block
        return dense

    def _join(self, places: Iterable[Place], results: Iterable[Tensor]) -> Tensor:
        """One result for all rows from that of each block, with zeros in the rows between."""
        parts, end = list[Tensor](), 0
        for (rows, _), result in zip(places, results, strict=True):
            parts += result.new_zeros(rows.start - end, *result.shape[1:]), result
            end = rows.stop
        return torch.cat((*parts, result.new_zeros(self.shape[0] - end, *result.shape[1:])))


def split(x: Tensor, ranges: Sequence[range]) -> Sequence[Tensor]:
    """Some ascending ranges of rows. Slices would each write a gradient the size of `x`."""
    ends = [0, *(end for rows in ranges for end in (rows.start, rows.stop)), len(x)]
    return x.split([stop - start for start, stop in pairwise(ends)])[1::2]


def _half_distances(x: Tensor | CSR, place: Place, dtype: torch.dtype, backend: str) -> Tensor:
    """`½‖x_i - x_j‖²` within a block."""
    like = x.values if isinstance(x, CSR) else x
    rows, cols = (torch.arange(at.start, at.stop, device=like.device) for at in place)
    query = x.index_select(0, rows)
    tile, factor = half_distances(query, query if place[0] == place[1] else x.index_select(0, cols))
    grid = Grid((len(rows), len(cols)), like.new_empty(0), backend)
    return cast(matrix(tile, grid).mul_(factor), dtype)


def thresholded(
    inputs: Sequence[Any], places: list[Place], eps: float, exclude_self: bool, backend: str
) -> dict[Place, Tensor]:
    """The blocks of the graph whose scores are those of `embedded(*inputs)`."""
    query, key, weight = inputs
    queries = split(query, [rows for rows, _ in places])
    keys = split(query if key is None else key, [cols for _, cols in places])
    blocks = {}
    for (rows, cols), own, other in zip(places, queries, keys, strict=True):
        sides = own, None if key is None and rows == cols else other
        skipped = rows.start - cols.start if exclude_self else None
        blocks[rows, cols] = _Thresholded.apply(eps, skipped, backend, *sides, weight)
    return blocks


def places_worth_keeping(spans: Tensor | None, shape: tuple[int, int], width: int) -> list[Place]:
    """The blocks in which `key_spans` allows pairs, or none if their scores should not be kept."""
    n, m = shape
    places = [(range(n), range(m))]
    if spans is not None:
        ends, sizes = (spans[1] * (m + 1) + spans[2]).unique_consecutive(return_counts=True)
        rows = pairwise([0, *sizes.cumsum(0).tolist()])
        cols = (divmod(end, m + 1) for end in ends.tolist())
        places = [(range(*a), range(*b)) for a, b in zip(rows, cols, strict=True)]
    places = [place for place in places if all(place)]
    pairs = sum(len(rows) * len(cols) for rows, cols in places)
    budget = min(MAX_PAIRS, PAIRS_PER_FEATURE * (n + m) * width)
    return places if pairs <= budget and pairs * width >= MIN_WORK * len(places) else []


def embedded(query: Tensor, key: Tensor | None, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Rows whose inner products are the scores: cosines under `weight`, or with none, products.

    A `key` of None is `query` itself.
    """
    sides = [x for x in (query, key) if x is not None]
    sides = [
        cast(x, accumulator(x.dtype)) if weight is None else unit_heads(x, weight) for x in sides
    ]
    return sides[0], sides[-1]


class _Thresholded(Function):
    """The scores above `eps >= 0`, by the tiles' own kernel, so that they have the same bits.

    The embedded rows can be far larger than the scores, so the backward pass makes them again.
    """

    @staticmethod
    def forward(ctx: Any, eps: float, skipped: int | None, backend: str, *inputs: Any) -> Tensor:
        """`inputs` are those of `embedded`, and `skipped` is a diagonal to leave out."""
        query, key = embedded(*inputs)
        pair, grid = f.pair("dot", query, key), Grid((len(query), len(key)), query[:0], backend)
        tile = f.mul(f.above(pair, f.number(eps)), pair)
        block = symmetric_matrix(tile, grid, query.shape[1]) if key is query else matrix(tile, grid)
        block = block.detach()
        if skipped is not None:
            block.diagonal(skipped).zero_()
        ctx.backend = backend
        ctx.save_for_backward(block, *inputs)
        return block

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, *inputs = ctx.saved_tensors
        needs, again = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        if not again and has_values(grad):  # or autograd would walk the whole model for each block
            pairs = zip(inputs, needs, strict=True)
            inputs = [x.detach().requires_grad_() if need else x for x, need in pairs]
        with torch.enable_grad():
            query, key = embedded(*inputs)
        grad = torch.ops.aten.threshold_backward(grad, block, 0)
        sides = (
            [(query, grad + grad.T, key)]
            if key is query
            else [(query, grad, key), (key, grad.T, query)]
        )
        sides = [side for side in sides if side[0].requires_grad]
        grads = [adjacency_matmul(weights, other, ctx.backend) for _, weights, other in sides]
        learned = list(compress(inputs, needs))
        found = iter(torch.autograd.grad([s[0] for s in sides], learned, grads, create_graph=again))
        return None, None, None, *(next(found) if need else None for need in needs)

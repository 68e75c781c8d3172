"""A formula written out in memory, with the bits that every other sweep gives it."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..backends.csr import offsets
from ..backends.opcodes import MAX_ARRAYS, PAIRS
from ..primitives.registration import has_values, is_transformed
from . import nodes as f
from .cache import Adjoint, Cache, identity
from .gradient import plus
from .nodes import Node
from .program import flatten, shared, unflatten
from .sweep import Grid, gradients, sweep

MAX_CACHED = 2**24
"""The most entries that are cached at a time: 64 MB in float32."""
MIN_CACHED_WIDTH = 32
"""Scores of fewer features are as quick to compute again as to read."""
MIN_TRIANGLE = 2**25
"""The multiply-adds from which scoring one triangle of a symmetric matrix repays copying it."""
LINE = 16
"""Entries in a cache line. A cache's rows are an odd number of these apart, so that a column of a
tile neither straddles lines nor crowds into a few sets of the processor's cache."""


def listing(tile: Node, grid: Grid, ptr: Tensor) -> Node:
    """The output that writes row i of `tile`, over its reach, from `ptr[i]` up to `ptr[i + 1]`."""
    inside = f.ONE
    if grid.reach is not None:
        first, last = grid.reach
        position = torch.arange(grid.shape[1], device=ptr.device)
        inside = f.within(position, first, (last - first).clamp_min(0))
    return Node("values", (inside, tile), (grid.like.new_empty(int(ptr[-1])), ptr))


def _steps(count: int, step: int, grid: Grid) -> Tensor:
    return torch.arange(count, device=grid.like.device) * step


@torch.no_grad()
def matrix(tile: Node, grid: Grid) -> Tensor:
    """A formula as an `[n, m]` matrix, without gradients. The reach is not used."""
    (n, m), grid = grid.shape, grid._replace(reach=None, col_reach=None)
    return sweep([listing(tile, grid, _steps(n + 1, m, grid))], grid)[0].view(n, m)


@torch.no_grad()
def symmetric_matrix(tile: Node, grid: Grid, work: int) -> Tensor:
    """`matrix` for a symmetric formula of `work` multiply-adds an entry."""
    n = grid.shape[0]
    if n * n * work < MIN_TRIANGLE:
        return matrix(tile, grid)
    row = _steps(n, 1, grid)
    grid = grid._replace(reach=torch.stack((row, torch.full_like(row, n))))
    diagonal = _steps(n + 1, n + 1, grid).clamp_max_(n * n)
    upper = sweep([listing(tile, grid, diagonal)], grid)[0].view(n, n)
    whole = upper + upper.T
    whole.diagonal().copy_(upper.diagonal())
    return whole


def _width(pair: Node) -> float:
    """A pair's features; or if it is sparse, the dense features that cost about as much."""
    if pair.op == "sparse_dot":
        return pair.data[3].shape[0] / pair.data[4].shape[0] / 4
    return pair.data[0].shape[1]


def caching(formulas: Sequence[Node], grid: Grid, uses: int = 1) -> Grid:
    """`grid` with caches of the formulas' slow pairs, as many as fit. Many `uses` make one slow."""
    if torch.compiler.is_compiling():
        return grid
    flat, (n, m), caches = flatten(formulas), grid.shape, grid.caches
    known = {identity(cache.pair) for cache in caches}
    slow = [
        pair
        for pair in unflatten(flat.program, flat.data)
        if pair.op in PAIRS and identity(pair) not in known
        if uses * _width(pair) >= MIN_CACHED_WIDTH
    ]
    if not slow or is_transformed() or not all(map(has_values, (grid.like, *flat.data))):
        return grid
    size = n * m if grid.reach is None else int((grid.reach[1] - grid.reach[0]).clamp_min(0).sum())
    new = (cached(pair, grid) for pair in slow[: MAX_CACHED // max(size, 1)])
    return grid._replace(caches=(*caches, *new))


def cached(pair: Node, grid: Grid, known: tuple[Tensor, Tensor] | None = None) -> Cache:
    """A pair's scores within the grid's reach.

    They are computed unless they are `known`: then entry (i, j) is `known[0][known[1][i] + j]`.
    """
    (n, m), grid = grid.shape, grid._replace(caches=())
    if known is None:
        if grid.reach is None:
            ptr = _steps(n + 1, (-(-m // LINE) | 1) * LINE, grid)
        else:
            ptr = offsets((grid.reach[1] - grid.reach[0]).clamp_min(0))
        with torch.no_grad():
            (values,) = sweep([listing(pair, grid, ptr)], grid)
        known = values, ptr[:-1] if grid.reach is None else ptr[:-1] - grid.reach[0]
    with torch.enable_grad():  # the graph that reads them may be used in any mode
        values = _Cached.apply([known[0]], pair._replace(data=()), grid, *pair.data)
    return Cache(pair, Node("matrix", (), (values, known[1], _steps(m, 1, grid)), 1.0))


def _sums(formulas: Sequence[Node]) -> Iterator[Node]:
    """The sum of some formulas, in as few parts as fit a sweep each."""
    if len(formulas) > 1 and len(flatten(formulas).data) > MAX_ARRAYS // 2:
        half = len(formulas) // 2
        yield from (*_sums(formulas[:half]), *_sums(formulas[half:]))
    else:
        yield reduce(plus, shared(formulas))


class _Cached(Function):
    """The identity on a pair's values. Its backward pass differentiates Σ adjoint·pair."""

    @staticmethod
    def forward(ctx: Any, values: list[Tensor], pair: Node, grid: Grid, *data: Tensor) -> Tensor:
        ctx.pair, ctx.grid = pair, grid
        ctx.save_for_backward(*data)
        ctx.set_materialize_grads(False)
        return values[0]

    @staticmethod
    def backward(ctx: Any, grad: Adjoint | None) -> tuple[Tensor | None, ...]:
        # Views set the pair's tensors apart from those of the adjoint, which count as constants.
        saved, grid = ctx.saved_tensors, ctx.grid
        views = {id(x): x.view_as(x) for x in saved}
        pair = ctx.pair._replace(data=tuple(views[id(x)] for x in saved))
        wanted = set(map(id, compress(pair.data, ctx.needs_input_grad[3:])))
        totals: dict[int, Tensor] = {}
        for adjoint in () if grad is None else _sums(grad.formulas):
            program, data, *_ = flatten([Node("sum", (pair, adjoint))])
            needs, ones = (
                [id(x) in wanted for x in data],
                grid.like.new_ones(1).expand(grid.shape[0]),
            )
            for x, part in zip(data, gradients(program, grid, data, needs, [ones]), strict=True):
                if part is not None:
                    totals[id(x)] = totals[id(x)] + part if id(x) in totals else part
        return None, None, None, *(totals.pop(id(x), None) for x in pair.data)

"""From the formula of an implicit graph to stored edges."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.csr import offsets, sparse_sides
from ..backends.entrywise import combine
from ..backends.opcodes import PAIRS
from ..formula import nodes as f
from ..formula.nodes import Node
from ..formula.program import flatten
from ..formula.sweep import Grid, sweep
from ..primitives.edges import edge_pairs
from ..primitives.registration import has_values, refuse_export
from ..primitives.sparse import edge_products
from .base import check_edges
from .stored import StoredGraph

MAX_EDGES = 2**25
"""The edges that an implicit graph lists unless told otherwise."""

STORED_EDGES = 2**22
"""The most edges that a graph stores unasked: 80 MB in float32."""

_SAMPLE = 64
"""Rows scored to estimate the number of edges."""

_ROOM = 128
"""The entries of a row that are listed in the pass that counts them, when no sample says more."""


class Term(NamedTuple):
    """A graph with the entry `value` wherever `keep`, which is 0 or 1, is 1."""

    keep: Node
    value: Node


@torch.no_grad()
def count(keep: Node, grid: Grid, max_edges: int | None = None) -> Tensor:
    """The entries in each row."""
    refuse_export("listing the edges of an implicit graph")
    (counts,) = sweep([Node("count", (keep,))], grid)
    if max_edges is not None:
        check_edges(int(counts.sum()), max_edges)
    return counts


def if_sparse(term: Term, grid: Grid, work: int) -> StoredGraph | None:
    """The edges, if a sample of rows promises that they will beat the tiles, and they fit.

    `work` is the cost of a score in multiply-adds.
    """
    n, m = grid.shape
    if torch.compiler.is_compiling() or n < 8 * _SAMPLE or m < _SAMPLE:
        return None
    inputs = [*flatten(term).data, *([] if grid.reach is None else [grid.reach])]
    if not all(map(has_values, inputs)):
        return None  # a choice made on values cannot be traced or mapped
    pairs = n * m if grid.reach is None else int((grid.reach[1] - grid.reach[0]).sum())
    if pairs < 8 * _SAMPLE * m:  # the sample would cost a good part of a pass
        return None
    rows = torch.arange(_SAMPLE, device=grid.like.device) * n // _SAMPLE
    with torch.no_grad():
        counts = count(f.taker(rows, None)(term.keep), Grid((_SAMPLE, m), grid.like, grid.backend))
    edges = int(counts.sum()) * n / _SAMPLE
    if edges > STORED_EDGES or edges * (4000 + 12 * work) >= pairs * (work + 60):
        return None
    scores, room = Term(term.keep, find_pair(term.value)), 2 * int(counts.max()) + 16
    found = _list_at_once(scores, grid, STORED_EDGES, room)
    return None if found is None else stored(term, grid, *found)


def sample(tiles: Sequence[Node], row: Tensor, col: Tensor, grid: Grid) -> list[Tensor]:
    """Each formula at some entries, with the bits that every other sweep gives it."""
    edges = f.edges(row, col, grid.like.new_empty(len(row)), grid.shape)
    return sweep([Node("sample", (tile,), edges.data) for tile in tiles], edge_grid(edges, grid))


@torch.no_grad()
def list_entries(term: Term, grid: Grid, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, columns and values, in order."""
    row = torch.repeat_interleave(counts)
    data = row, offsets(counts)
    col, values = sweep([Node("columns", (term.keep,), data), Node("values", term, data)], grid)
    return row, col, values


@torch.no_grad()
def _list_at_once(term: Term, grid: Grid, limit: float, room: int) -> Any:
    """`list_entries`, or None past `limit`. The pass that counts lists up to `room` in each row."""
    refuse_export("store=True")
    n, device = grid.shape[0], grid.like.device
    room = min(room, grid.shape[1], STORED_EDGES // max(n, 1))
    like = grid.like.new_empty(n * room)
    data = like, torch.arange(n + 1, device=device) * room
    outputs = (
        Node("count", (term.keep,)),
        Node("columns", (term.keep,), data),
        Node("values", term, data),
    )
    counts, col, values = sweep(outputs, grid)
    if int(counts.sum()) > limit:
        return None
    row, full = torch.repeat_interleave(counts), counts > room
    at = torch.arange(len(row), device=device) + (data[1] - offsets(counts)).index_select(0, row)
    if bool(full.any()):  # only these rows are scored again
        rows = full.nonzero().squeeze(1)
        _, *rest = list_entries(
            Term(*map(f.taker(rows, None), term)), grid.take(rows), counts[rows]
        )
        at.masked_scatter_(full[row], torch.arange(len(rest[0]), device=device) + len(col))
        col, values = torch.cat((col, rest[0])), torch.cat((values, rest[1]))
    return row, col.index_select(0, at), values.index_select(0, at)


def find_pair(node: Node) -> Node:
    """The pair on which a term's value is built, or 0."""

    def visit(node: Node, found: list[Node]) -> Node:
        return node if node.op in PAIRS else next((x for x in found if x is not f.ZERO), f.ZERO)

    return f.fold(node, visit, {})


def _pair_on_edges(
    node: Node, row: Tensor, col: Tensor, tiled: Tensor | None, backend: str
) -> Tensor:
    """A pair at some edges, with a gradient that touches only those, and the bits of `tiled`."""
    if tiled is not None and not learns(node):
        return tiled
    if node.op == "sparse_dot":
        sides = sparse_sides(node.data, node.number)
        return edge_products(*sides, row, col, backend, known=tiled)
    query, key, weight, *_ = *node.data, None
    again = edge_pairs(node.op, query, key, weight, row, col, backend)
    return again if tiled is None else with_bits(again, tiled)


def learns(*formulas: Node) -> bool:
    """Whether a gradient is recorded for any of the formulas' tensors."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in flatten(formulas).data)


def with_bits(x: Tensor, bits: Tensor) -> Tensor:
    """The gradient of `x` on the values `bits`, which differ only in the order of their sums."""
    x = x.clone(memory_format=torch.contiguous_format)
    x.detach().copy_(bits)
    return x


def entries(term: Term, grid: Grid, counts: Tensor | None = None) -> StoredGraph:
    """The edges of one thresholded score, whose backward pass needs no tiles."""
    scores = Term(term.keep, find_pair(term.value))
    if counts is not None:
        return stored(term, grid, *list_entries(scores, grid, counts))
    return stored(term, grid, *_list_at_once(scores, grid, inf, _ROOM))


def stored(term: Term, grid: Grid, row: Tensor, col: Tensor, tiled: Tensor) -> StoredGraph:
    """A term at its entries, given the values there of its pair."""
    weight = on_edges(term.value, grid, row, col, tiled)
    return StoredGraph(row, col, weight, grid.shape, 1, grid.backend)


def on_edges(
    value: Node, grid: Grid, row: Tensor, col: Tensor, tiled: Tensor | None = None
) -> Tensor:
    """A term's value at some of its entries, with no tiles. `tiled` has its pair there."""

    def visit(node: Node, args: list[Tensor]) -> Tensor:
        if node.op in PAIRS:
            return _pair_on_edges(node, row, col, tiled, grid.backend)
        if node.op in ("row", "col", "row_id", "col_id"):
            x = node.data[0].index_select(0, row if node.op.startswith("row") else col)
            return x.long() if node.op.endswith("id") else x
        if node.op == "matrix":
            flat, rows, cols = node.data
            return flat.index_select(0, rows[row] + cols[col])
        if node.op == "number":
            return grid.like.new_full((), node.number)
        if node.op == "mul":  # on kept entries there is nothing to absorb
            return args[0] * args[1]
        return combine(node.op, node.number, args, grid.like.dtype)

    return f.fold(value, visit, {}).expand_as(row)


def edge_grid(edges: Node, grid: Grid) -> Grid:
    """`grid` with the reach of a formula's `edges`."""

    def reach(ptr: Tensor, col: Tensor) -> Tensor:
        col = torch.nn.functional.pad(col, (0, 1))
        return torch.stack((col[ptr[:-1]], col[ptr[1:] - 1] + 1)) * (ptr.diff() > 0)

    return grid._replace(reach=reach(*edges.data[1:3]), col_reach=reach(*edges.data[4:6]))

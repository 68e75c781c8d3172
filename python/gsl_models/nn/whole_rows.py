"""Rules that look at a node's whole row of scores, built from `topk` without padding a batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from math import inf
from operator import add

import torch
from torch import Tensor

import gsl_kernels as gk

from .state import Layout

Select = Callable[[int, Tensor], gk.TopK]
"""The best k keys of the given rows."""
Rescore = Callable[[gk.TopK], tuple[Tensor, Tensor]]
"""The edges and scores that compete in the selected rows. No other may beat the last selected."""


def _queries(layout: Layout, rows: Tensor | None) -> Tensor:
    return torch.arange(layout.num_nodes, device=layout.edge_index.device) if rows is None else rows


def whole_rows(select: Select, layout: Layout, rows: Tensor | None) -> Iterator[gk.TopK]:
    """Every score within each graph, in one piece or more.

    Graphs within a factor of two in size share a piece, so memory follows Σ n² over the graphs.
    """
    rows = _queries(layout, rows)
    if not len(rows):
        yield select(1, rows)
    size = layout.sizes[layout.graph_ids[rows]]
    group = torch.frexp(size.float()).exponent
    for members in [group == value for value in group.unique()]:
        yield select(int(size[members].max()), rows[members])


def full_softmax(
    select: Select, layout: Layout, rows: Tensor | None, keep: int | None = None
) -> gk.Graph:
    """The softmax of each whole row, cut afterwards to its `keep` largest entries."""
    parts = (
        replace(top, values=top.values.softmax(1)[:, :keep], indices=top.indices[:, :keep])
        for top in whole_rows(select, layout, rows)
    )
    return reduce(add, (part.graph() for part in parts))


def _sparsemax_level(scores: Tensor, row: Tensor, support: Tensor, size: int) -> Tensor:
    """The τ of each row at which `Σ (score - τ)` over its support is 1."""
    total = scores.new_zeros(size).index_add(0, row, scores * support)
    return (total - 1) / torch.zeros_like(total).index_add(0, row, support).clamp_min(1)


def _sparsemax_support(scores: Tensor, row: Tensor, size: int) -> Tensor:
    """Michelot's method: τ only rises, so an entry that falls below it never returns."""
    support = torch.ones_like(scores)
    while True:
        smaller = support * ~(scores <= _sparsemax_level(scores, row, support, size)[row])
        if torch.equal(smaller, support):
            return support
        support = smaller


def full_sparsemax(select: Select, layout: Layout, rows: Tensor | None) -> gk.Graph:
    """The exact sparsemax of each whole row.

    A row is settled once its worst selected score has no weight, since no key left out can then
    have any. The others are selected again with four times the k.
    """
    rows, k, parts = _queries(layout, rows), 16, []
    while True:
        top = select(k, rows)
        values = top.values.detach()
        unsettled = (values - values[:, -1:]).sum(1) < 1
        unsettled &= layout.sizes[layout.graph_ids[rows]] > k
        at = (~unsettled).nonzero().squeeze(1)
        values, indices, settled = (x.index_select(0, at) for x in (*top, rows))
        parts.append(replace(top, values=values, indices=indices, rows=settled).sparsemax())
        rows, k = rows[unsettled], 4 * k
        if not len(rows):
            return reduce(add, parts)


def rescored_sparsemax(select: Select, layout: Layout, rescore: Rescore) -> gk.Graph:
    """`full_sparsemax` where other edges compete with the selected ones, so none is sorted."""
    rows, n, k, parts = _queries(layout, None), layout.num_nodes, 16, []
    while True:
        top = select(k, rows)
        edges, scores = rescore(top)
        row = edges[1]
        # With each row's best at 0, the subtraction of 1 in τ survives any size of score.
        best = scores.new_full((n,), -inf).scatter_reduce(0, row, scores.detach(), "amax")
        scores = scores - best[row]
        support = _sparsemax_support(scores.detach(), row, n)
        level = _sparsemax_level(scores, row, support, n)
        worst = top.values[:, -1:].flatten() - best[rows]
        unsettled = (worst > level[rows]) & (layout.sizes[layout.graph_ids[rows]] > k)
        rows, k = rows[unsettled], 4 * k
        settled = torch.ones_like(level).index_fill(0, rows, 0)
        kept = (support * settled[row]).nonzero().squeeze(1)
        parts.append(gk.Graph.from_edge_index(edges[:, kept], scores[kept] - level[row[kept]], n))
        if not len(rows):
            return reduce(add, parts)

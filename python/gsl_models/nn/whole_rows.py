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

Best = Callable[..., gk.TopK]
"""`best(k, rows=rows)` is `gk.topk` with its features and score already given."""
Rescore = Callable[[gk.TopK], tuple[Tensor, Tensor]]
"""From a `TopK` to the `edge_index` and the new scores of all candidates in its rows. Any pair
left out must score no more than its row's k-th."""


def _queries(layout: Layout, rows: Tensor | None) -> Tensor:
    return torch.arange(layout.num_nodes, device=layout.device) if rows is None else rows


def whole_rows(best: Best, layout: Layout, rows: Tensor | None) -> Iterator[gk.TopK]:
    """Every score within each graph, in one piece or more.

    Graphs within a factor of two in size share a piece, so memory follows Σ n² over the graphs.
    """
    rows = _queries(layout, rows)
    if not len(rows):
        yield best(1, rows=rows)
    size = layout.sizes[layout.graph_ids[rows]]
    group = torch.frexp(size.float()).exponent
    for members in [group == value for value in group.unique()]:
        yield best(int(size[members].max()), rows=rows[members])


def full_softmax(
    best: Best, layout: Layout, rows: Tensor | None, keep: int | None = None
) -> gk.Graph:
    """The softmax of each whole row, cut afterwards to its `keep` largest entries."""
    parts = (
        replace(top, values=top.values.softmax(1)[:, :keep], indices=top.indices[:, :keep])
        for top in whole_rows(best, layout, rows)
    )
    return reduce(add, (part.graph() for part in parts))


def _sparsemax_threshold(scores: Tensor, row: Tensor, support: Tensor, size: int) -> Tensor:
    """The τ of each row at which `Σ (score - τ)` over its support is 1."""
    total = scores.new_zeros(size).index_add(0, row, scores * support)
    return (total - 1) / torch.zeros_like(total).index_add(0, row, support).clamp_min(1)


def _sparsemax_support(scores: Tensor, row: Tensor, size: int) -> Tensor:
    """Michelot's method: τ only rises, so an entry that falls below it never returns."""
    support = torch.ones_like(scores)
    while True:
        smaller = support * ~(scores <= _sparsemax_threshold(scores, row, support, size)[row])
        if torch.equal(smaller, support):
            return support
        support = smaller


def full_sparsemax(best: Best, layout: Layout, rows: Tensor | None) -> gk.Graph:
    """The exact sparsemax of each whole row.

    It starts from each row's top 16. If the lowest of them gets no weight, no other key can get
    any, and the row is finished. The remaining rows are searched again with four times the k.
    """
    rows, k, parts = _queries(layout, rows), 16, []
    while True:
        top = best(k, rows=rows)
        values = top.values.detach()
        unfinished = (values - values[:, -1:]).sum(1) < 1
        unfinished &= layout.sizes[layout.graph_ids[rows]] > k
        finished = (~unfinished).nonzero().squeeze(1)
        values, indices, own = (x.index_select(0, finished) for x in (*top, rows))
        parts.append(replace(top, values=values, indices=indices, rows=own).sparsemax())
        rows, k = rows[unfinished], 4 * k
        if not len(rows):
            return reduce(add, parts)


def rescored_sparsemax(best: Best, layout: Layout, rescore: Rescore) -> gk.Graph:
    """`full_sparsemax` after `rescore`. Its rows have no common length, so it uses no sort."""
    rows, n, k, parts = _queries(layout, None), layout.num_nodes, 16, []
    while True:
        top = best(k, rows=rows)
        edges, scores = rescore(top)
        row = edges[1]
        # With each row's best at 0, the subtraction of 1 in τ survives any size of score.
        highest = scores.new_full((n,), -inf).scatter_reduce(0, row, scores.detach(), "amax")
        scores = scores - highest[row]
        support = _sparsemax_support(scores.detach(), row, n)
        threshold = _sparsemax_threshold(scores, row, support, n)
        worst = top.values[:, -1:].flatten() - highest[rows]
        unfinished = (worst > threshold[rows]) & (layout.sizes[layout.graph_ids[rows]] > k)
        rows, k = rows[unfinished], 4 * k
        finished = torch.ones_like(threshold).index_fill(0, rows, 0)
        kept = (support * finished[row]).nonzero().squeeze(1)
        parts.append(
            gk.Graph.from_edge_index(edges[:, kept], scores[kept] - threshold[row[kept]], n)
        )
        if not len(rows):
            return reduce(add, parts)

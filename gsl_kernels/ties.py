"""`ties="all"`: each query keeps every key that scores at least as much as its k-th.

A row whose next key scores less is an ordinary row of `topk`. The others may keep any number of
keys, so they are a threshold graph whose levels are the rows' own k-th scores.
"""

from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks as checks
from . import _weights
from ._lowering import Scope, align_heads, check_operands, plan
from ._select import select
from .backends.base import Selection, heads
from .graph import Graph, StoredGraph, evaluate, listing, pairs
from .graph.implicit import graph_of
from .scores import Score
from .selection import TopK
from .tiles import formula as f
from .tiles.formula import Node
from .tiles.sweep import sweep


def check_rule(normalize: str, ties: str) -> None:
    checks.check_choice("normalize", normalize, ("softmax", "sparsemax"))
    checks.check_choice("ties", ties, ("first", "all"))


class Tied(NamedTuple):
    """The rows that keep more than k keys."""

    rows: Tensor
    """Among the scored queries of all heads."""
    graph: Graph
    """A row for each, still to be divided by its sum, which is not 0."""

    def attend(self, out: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        """`out`, with these rows' weighted sums of `value` in place of its own."""
        value = pairs.for_each_head(checks.cast(value, out.dtype), heads(out))
        sums, total = evaluate(self.graph.dropout(dropout_p).lazy @ value, self.graph.lazy.degree())
        return out.flatten(0, -2).index_copy(0, self.rows, sums / total[:, None]).view_as(out)


def select_weights(
    job: Selection, normalize: str, ties: str, backend: str
) -> tuple[Tensor, Tensor, Tied | None]:
    """The weights and indices of each row's first k keys, and the rows that keep more.

    `job.softmax` says whether `normalize` is "softmax".
    """
    if ties == "all":
        return _select_with_ties(job, normalize, backend)
    values, indices, weights = select(job, backend)
    return weights if job.softmax else _weights.sparsemax(values), indices, None


def _select_with_ties(
    job: Selection, normalize: str, backend: str
) -> tuple[Tensor, Tensor, Tied | None]:
    k = job.k
    values, indices, _ = select(job._replace(k=k + 1, softmax=False), backend)
    weights = getattr(_weights, normalize)(values[..., :k])
    if values.shape[-1] <= k:
        return weights, indices, None
    # Tied keys that have no weight change nothing. Nor does any key in a row that is NaN.
    last = values[..., k]
    tied = (last == values[..., k - 1]) & (last > -inf) & (weights[..., -1] > 0)
    rows, indices = tied.flatten().nonzero().squeeze(1), indices[..., :k]
    if not len(rows):
        return weights, indices, None
    col = indices.flatten(0, -2)[rows] + (rows // indices.shape[-2] * job.key.shape[-2])[:, None]
    graph = _tied_graph(job, pairs.ranking(job, backend).take(rows), col, normalize)
    return weights, indices, Tied(rows, graph)


def _tied_graph(job: Selection, ranking: pairs.Ranking, col: Tensor, normalize: str) -> Graph:
    """For rows whose first k keys are `col`."""
    keep, rank, value, grid, work = ranking
    with torch.no_grad():  # the levels are scores, so they must have the tiles' own bits
        row = torch.arange(len(col), device=col.device).repeat_interleave(col.shape[1])
        ranks, values = (
            x.view_as(col) for x in listing.sample((rank, value), row, col.flatten(), grid)
        )
    keep = f.mul(keep, f.add(f.ONE, f.above(f.leaf("row", ranks.amin(1)), rank), -1))
    # The tiles give no gradient for a mask that is a whole matrix, but listed edges do.
    learns = job.mask is not None and job.mask.requires_grad and torch.is_grad_enabled()
    store = True if learns and job.mask is not None and job.mask.shape[-2] > 1 else None
    if normalize == "softmax":
        weight = Node("exp", (f.add(value, f.leaf("row", values.amax(1)), -1),))
        return graph_of(listing.Term(keep, weight), grid, work, store)

    # Every kept key has weight: its lead over the k-th, and an equal share of what is left.
    lead = f.add(value, f.leaf("row", values.amin(1)), -1)
    graph = graph_of(listing.Term(keep, lead), grid, work, store)
    if isinstance(graph, StoredGraph):
        share = (1 - graph.degree()) / graph.row.bincount()
        return replace(graph, weight=graph.weight + share.index_select(0, graph.row))
    leads, counts = sweep([f.row_sums(f.mul(keep, lead)), f.row_sums(keep)], grid)
    weight = f.add(lead, f.leaf("row", (1 - leads) / counts))
    return graph_of(listing.Term(keep, weight), grid, work, False)


def topk_graph(
    query: Tensor,
    key: Tensor,
    k: int,
    score: str | Score = "dot",
    scale: float | Tensor | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    normalize: str = "softmax",
    ties: str = "first",
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    ptr: Tensor | None = None,
    key_ptr: Tensor | None = None,
    rows: Tensor | None = None,
    exclude_self: bool = False,
    backend: str = "auto",
) -> Graph:
    """The graph of each query's normalised weights on its best keys.

    With `ties="first"` it is `topk(...).softmax()` or `.sparsemax()`. With `ties="all"` it also
    has every key that ties with a row's k-th, and stays implicit where those are many.
    The other arguments are those of `topk`.
    """
    check_operands(query, key, allow_sparse=True)
    check_rule(normalize, ties)
    if key is not query:
        query, key = align_heads({"query": query, "key": key})
    scope = Scope(attn_mask, is_causal, batch, key_batch, ptr, key_ptr, rows, exclude_self)
    job, rows, _ = plan(query, key, k, score, scale, scope, backend, normalize == "softmax")
    weights, indices, tied = select_weights(job, normalize, ties, backend)
    n, s = query.shape[-2], indices.shape[-2]
    top = TopK(weights, indices, rows, (n, key.shape[-2]), backend)
    keep = top._kept(weights, normalize)
    if tied is None:
        return top._graph(weights, keep)
    keep = keep.flatten(0, -2).index_fill(0, tied.rows, False)
    places = tied.rows if rows is None else tied.rows // s * n + rows[tied.rows % s]
    graph: Any = tied.graph.scale(1 / tied.graph.degree())
    graph = graph.placed(places, heads(indices) * n)
    return graph if len(places) == len(keep) else graph + top._graph(weights, keep)

"""`threshold_graph`: every pair that scores above a level."""

from math import isnan

import torch
from torch import Tensor

from .. import _checks as checks
from .. import backends, scores
from .._lowering import Scope, align_heads, check_operands, lower_spans
from .._sparse import is_sparse, sparse_operands
from ..scores import Score
from ..tiles import formula as f
from ..tiles.formula import Node
from ..tiles.sweep import Grid
from . import listing, pairs
from .base import Graph
from .implicit import ImplicitGraph
from .listing import Term

STORED_EDGES = 2**22
"""The most edges that a graph stores unasked: 80 MB in float32."""

_SAMPLE = 64
"""Rows scored to estimate the number of edges."""


def threshold_graph(
    query: Tensor,
    key: Tensor,
    eps: float | Tensor,
    score: str | Score = "cosine",
    *,
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    ptr: Tensor | None = None,
    key_ptr: Tensor | None = None,
    exclude_self: bool = False,
    store: bool | None = None,
    backend: str = "auto",
) -> Graph:
    """The graph `S ⊙ [S > eps]` of the scores S, without the n×m matrix.

    Gradients flow through the kept scores, not through the comparison. A NaN score is kept.
    Arguments not listed here are those of `topk`.

    Args:
        query: `[..., n, d]`, or a sparse matrix for an inner-product score. Leading dimensions
            become blocks along the graph's diagonal.
        key: `[..., m, d]`. If it is the same tensor as `query`, the backward pass is quicker.
        eps: A number, or a tensor with a level for each query: `[n]`, or `[..., n, 1]`.
        store: True lists the edges now, and False recomputes them in tiles at each use. By
            default they are listed if they are few enough to fit a fixed budget and to be quicker.
            The edges and their weights are the same either way.
    """
    checks.check_choice("backend", backend, backends.NAMES)
    checks.check_flag("exclude_self", exclude_self)
    if store is not None:
        checks.check_flag("store", store)
    if is_sparse(query) or is_sparse(key):
        sides = scores.lower_sparse(score, *sparse_operands(query, key))
        value, work = f.sparse_dot(*sides), 4 * len(sides[1].col) / max(key.shape[0], 1)
    else:
        check_operands(query, key)
        if key is not query:
            query, key = align_heads({"query": query, "key": key})
            key = key.expand(*query.shape[:-2], -1, -1) if key.dim() > 2 else key
            if key.dtype != query.dtype:  # under autocast
                query, key = query.float(), key.float()
        lowered = scores.lower(score, query, key)
        (value, u), work = pairs.score_formula(lowered), lowered.query.shape[-1]
        value = value if u is None else f.add(value, u)
        value = value if isinstance(score, str) else f.activate(value, score.slope)

    scope = Scope(None, False, batch, key_batch, ptr, key_ptr)
    spans = lower_spans(query, key.shape[-2], scope, None)
    eligible, grid = pairs.eligible(query, key.shape[-2], spans, exclude_self, backend)
    term = Term(f.mul(f.above(value, _level(eps, query, grid)), eligible), value)
    if store:
        return listing.entries(term, grid)
    if store is None and _looks_sparse(term.keep, grid, work):
        counts = listing.count(term.keep, grid)
        if int(counts.sum()) <= STORED_EDGES:
            return listing.entries(term, grid, counts)
    return ImplicitGraph((term,), grid)


def _level(eps: float | Tensor, query: Tensor, grid: Grid) -> Node:
    if not isinstance(eps, Tensor):
        checks.check_number("eps", eps)
        if isnan(eps):
            raise ValueError("eps must be a number, got NaN")
        return f.number(eps)
    checks.check_tensor("eps", eps, checks.FLOATS, query.device if eps.dim() else None)
    eps = eps[:, None] if eps.dim() == 1 else eps
    checks.check_broadcast("eps", eps, (*query.shape[:-1], 1))
    return f.leaf("row", eps.detach().to(grid.like).expand(*query.shape[:-1], 1).flatten())


def _looks_sparse(keep: Node, grid: Grid, work: float) -> bool:
    """Whether a sample of rows promises that listed edges will fit, and beat the tiles.

    `work` is the cost of a score in multiply-adds.
    """
    n, m = grid.shape
    if n < 8 * _SAMPLE or m < _SAMPLE or grid.like.is_meta:
        return False
    count = n * m if grid.reach is None else int((grid.reach[1] - grid.reach[0]).sum())
    if count < 8 * _SAMPLE * m:  # the sample would cost a good part of a pass
        return False
    rows = torch.arange(_SAMPLE, device=grid.like.device) * n // _SAMPLE
    with torch.no_grad():
        sample = f.taker(rows, None)(keep)
    found = listing.count(sample, Grid((_SAMPLE, m), grid.like, grid.backend))
    edges = int(found.sum()) * n / _SAMPLE
    return edges <= STORED_EDGES and edges * (4000 + 12 * work) < count * (work + 60)

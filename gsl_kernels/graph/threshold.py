"""`threshold_graph`: every pair that scores above a level."""

from math import isnan

from torch import Tensor

from .. import _checks as checks
from .. import backends, scores
from .._lowering import Scope, align_heads, check_operands, lower_spans
from .._sparse import is_sparse
from ..scores import Score
from ..tiles import formula as f
from ..tiles.formula import Node
from ..tiles.sweep import Grid
from . import pairs
from .base import Graph
from .implicit import graph_of
from .listing import Term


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
    check_operands(query, key, allow_sparse=True)
    if key is not query:
        query, key = align_heads({"query": query, "key": key})
        if key.dtype != query.dtype:  # under autocast
            query, key = query.float(), key.float()
    lower = scores.lower_sparse if is_sparse(query) or is_sparse(key) else scores.lower
    value, u, work, like = pairs.score_formula(lower(score, query, key))
    value = value if u is None else f.add(value, u)
    value = value if isinstance(score, str) else f.activate(value, score.slope)

    scope = Scope(None, False, batch, key_batch, ptr, key_ptr)
    spans = lower_spans(query, key.shape[-2], scope, None)
    eligible, grid = pairs.eligible(query, like, key.shape[-2], spans, exclude_self, backend)
    term = Term(f.mul(f.above(value, _level(eps, query, grid)), eligible), value)
    return graph_of(term, grid, work, store)


def _level(eps: float | Tensor, query: Tensor, grid: Grid) -> Node:
    if not isinstance(eps, Tensor):
        checks.check_number("eps", eps)
        if isnan(eps):
            raise ValueError("eps must be a number, got NaN")
        return f.number(eps)
    checks.check_tensor("eps", eps, checks.FLOATS, query.device if eps.dim() else None)
    eps = eps[:, None] if eps.dim() == 1 else eps
    checks.check_broadcast("eps", eps, (*query.shape[:-1], 1))
    return f.leaf(
        "row", eps.detach().to(grid.like, copy=True).expand(*query.shape[:-1], 1).flatten()
    )

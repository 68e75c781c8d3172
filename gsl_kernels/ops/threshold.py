"""`threshold_graph`: every pair that scores above a level."""

from math import isnan

from torch import Tensor

from ..formula import nodes as f
from ..formula.nodes import Node
from ..formula.ranking import ranking
from ..formula.sweep import Grid
from ..graph import Graph
from ..graph.implicit import graph_of
from ..graph.listing import Term
from ..primitives import checks
from ..primitives.lowering import Scope, align_heads, check_operands, plan
from ..scores import Score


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

    Returns:
        An n×m graph, stored or implicit.

    Example:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.tensor([[1.0, 0.0], [3.0, 4.0], [0.0, 1.0]])
        >>> gk.threshold_graph(x, x, 0.7, exclude_self=True).to_dense()
        tensor([[0.0000, 0.0000, 0.0000],
                [0.0000, 0.0000, 0.8000],
                [0.0000, 0.8000, 0.0000]])
    """
    if store is not None:
        checks.check_flag("store", store)
    check_operands(query, key, allow_sparse=True)
    if key is not query:
        query, key = align_heads({"query": query, "key": key})
    scope = Scope(None, False, batch, key_batch, ptr, key_ptr, exclude_self=exclude_self)
    job = plan(query, key, 1, score, None, scope, backend).job
    eligible, _, value, grid, work = ranking(job, backend)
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

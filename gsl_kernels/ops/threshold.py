"""`threshold_graph`: every pair that scores above a level."""

from functools import partial
from math import isnan
from typing import Any

import torch
from torch import Tensor

from ..backends.contracts import heads
from ..backends.dtypes import accumulator
from ..formula import nodes as f
from ..formula.nodes import Node
from ..formula.ranking import ranking
from ..formula.sweep import Grid
from ..graph import Graph, blocks, low_rank, radius
from ..graph.implicit import ImplicitGraph, graph_of
from ..graph.listing import Term
from ..primitives import checks
from ..primitives.lowering import Scope, align_operands, check_self, lower_spans, plan
from ..primitives.registration import has_values
from ..scores import Score, WeightedCosine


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
    exclude_group: tuple[Tensor, Tensor] | None = None,
    store: bool | None = None,
    backend: str = "auto",
) -> Graph:
    """The graph `S ⊙ [S > eps]` of the scores S, without the n×m matrix.

    Gradients flow through the kept scores, not through the comparison. A NaN score is kept.
    With `score="l2"` and `eps=-r**2` it joins the points that are closer than r, which on the CPU
    and in up to 15 dimensions a k-d tree finds without scoring all pairs.
    Arguments not listed here are those of `topk`.

    Args:
        query: `[..., n, d]`, or a sparse matrix for an inner-product score. Leading dimensions
            become blocks along the graph's diagonal.
        key: `[..., m, d]`. If it is the same tensor as `query`, the backward pass is quicker.
        eps: A number, or a tensor with a level for each query: `[n]`, or `[..., n, 1]`.
        store: True lists the edges now, and False finds them again at each use. By default
            the quickest kind of graph that fits a budget is chosen: one of those two, two thin
            factors, or dense blocks. All have the same edges and weights.

    Returns:
        An n×m graph.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.tensor([[1.0, 0.0], [3.0, 4.0], [0.0, 1.0]])
        >>> gk.threshold_graph(x, x, 0.7, exclude_self=True).to_dense()
        tensor([[0.0000, 0.0000, 0.0000],
                [0.0000, 0.0000, 0.8000],
                [0.0000, 0.8000, 0.0000]])
    """
    if store is not None:
        checks.check_flag("store", store)
    query, key = align_operands(query, key)
    scope = Scope(None, False, batch, key_batch, ptr, key_ptr, None, exclude_self, 0, exclude_group)
    arguments = query, key, eps, score, scope, backend
    chooses = store is None and not isinstance(eps, Tensor) and not torch.compiler.is_compiling()

    # A batch is embedded block by block, as all of it at once could be far larger than its scores.
    batched = batch is not None or ptr is not None
    if chooses and batched and (kept := _block_graph(*arguments)):
        return kept
    term, grid, work, level = _formula(*arguments)
    grouped = exclude_group is not None
    if not grouped and (
        found := radius.searched(term, grid, level, heads(query), exclude_self, store)
    ):
        return found
    if not chooses:
        return graph_of(term, grid, work, store)
    factors = _factors(term, grid, eps)
    graph = graph_of(term, grid, work, False if factors and eps < 0 else None)
    if not isinstance(graph, ImplicitGraph):
        return graph
    if factors:
        return low_rank.with_factors(graph, *factors)
    return graph if batched else _block_graph(*arguments) or graph


def _formula(
    query: Tensor, key: Tensor, eps: float | Tensor, score: str | Score, scope: Scope, backend: str
) -> tuple[Term, Grid, int, Node]:
    """The graph as a formula, its grid, the multiply-adds of one score, and its threshold."""
    job = plan(query, key, 1, score, None, scope, backend).job
    eligible, _, value, grid, work = ranking(job, backend)
    level = _level(eps, query, grid)
    return Term(f.mul(f.above(value, level), eligible), value), grid, work, level


def _factors(term: Term, grid: Grid, eps: Any) -> tuple[Tensor, ...] | None:
    """The thin matrices whose product is the graph, if its scores are that and none is cut."""
    if eps > 0 or term.value.op != "dot" or term.keep.op != "above":
        return None
    query, key = factors = term.value.data
    thin = query.shape[1] <= min(grid.shape) and has_values(query) and has_values(key)
    return factors if thin and low_rank.cuts_nothing(query, key, eps) else None


def _block_graph(
    query: Tensor, key: Tensor, eps: Any, score: str | Score, scope: Scope, backend: str
) -> Graph | None:
    """The graph as dense blocks, if its scores are wide inner products that are worth keeping."""
    if scope.exclude_group is not None:
        return None
    weight: Any = score.weight if type(score) is WeightedCosine else None
    width = query.shape[-1] * (1 if weight is None else len(weight))
    if width < blocks.MIN_WIDTH or (weight is None and score not in ("dot", "cosine")):
        return None
    tensors = [x for x in (query, key, weight, *scope) if isinstance(x, Tensor)]
    matrices = all(x.dim() == 2 and x.layout == torch.strided for x in (query, key))
    if not matrices or query.dtype != key.dtype or not all(map(has_values, tensors)):
        return None
    if scope.exclude_self is True:
        check_self(len(query), len(key))
    unbatched = Scope(exclude_self=scope.exclude_self)
    _formula(query[:0], key[:0], eps, score, unbatched, backend)  # only to check the arguments
    shape = len(query), len(key)
    places = blocks.places_worth_keeping(lower_spans(query, len(key), scope, None), shape, width)
    if eps < 0 or not places:
        return None
    if score == "cosine":
        weight = query.new_ones(1, width, dtype=accumulator(query.dtype))
    inputs = [_copy(x) for x in (query, None if key is query else key, weight)]
    found = blocks.thresholded(inputs, places, eps, scope.exclude_self, backend)
    implicit = partial(_implicit_graph, inputs, eps, Scope(*map(_copy, scope)), backend)
    return blocks.BlockGraph(found, shape, backend, implicit)


def _copy(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) else x


def _implicit_graph(inputs: list[Any], eps: float, scope: Scope, backend: str) -> Graph:
    term, grid, _, _ = _formula(*blocks.embedded(*inputs), eps, "dot", scope, backend)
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
    levels = eps.detach().to(grid.like, copy=True).expand(*query.shape[:-1], 1)
    return f.leaf("row", levels.flatten())

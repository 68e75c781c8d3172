"""Differentiable products on given edges: a score for each edge, and sums over edges.

Each one's gradient is made of the other, so inner products have derivatives of every order.
`backends.contracts` defines both.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import resolve
from ..backends.contracts import Edges, EdgeSumJob
from ..backends.dtypes import accumulator, cast
from .registration import Gradients, operator


def _like_pairs(pair: str, query: Tensor, *args: Any) -> Tensor:
    *_, col, _backend = args
    return query.new_empty(col.shape, dtype=accumulator(query.dtype))


def _pairs_gradient(call: Any, grad: Tensor) -> Gradients:
    edges = Edges(call.row, call.col)
    return pair_gradients(
        call.pair, grad, call.query, call.key, call.weight, edges, call.needs, call.backend
    )


@operator(_like_pairs, ("query", "key", "col"), _pairs_gradient)
def edge_pairs(
    pair: str,
    query: Tensor,
    key: Tensor,
    weight: Tensor | None,
    row: Tensor | None,
    col: Tensor,
    backend: str,
) -> Tensor:
    """`pair(query[row], key[col])` for each edge; 0 in padding."""
    kernels = resolve(backend, query.device)
    if 0 in (col.numel(), query.numel(), key.numel()):
        return query.new_zeros(col.shape, dtype=accumulator(query.dtype))
    return kernels.edge_pairs(pair, query, key, weight, Edges(row, col))


def pair_gradients(
    pair: str,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    weight: Tensor | None,
    edges: Edges,
    needs: Collection[str],
    backend: str,
) -> Gradients:
    """The gradients of `Σ grad·pair` in those of "query", "key" and "weight" that are needed."""
    found: Gradients = {}
    if pair == "none":
        return found
    term = {"dot": "copy", "l2": "difference", "l1": "sign"}[pair]
    if pair == "l2":
        grad = -2 * grad
    for name, own, other in (("query", query, key), ("key", key, query)):
        if name in needs:
            target, shape = None if pair == "dot" else own, list(own.shape)
            total = edge_sum(term, grad, other, target, *edges, name == "key", shape, backend)
            found[name] = total if weight is None else total * weight
    if "weight" in needs:
        total = edge_sum("distance", grad, key, query, *edges, False, list(query.shape), backend)
        found["weight"] = total.flatten(0, -2).sum(0)
    return found


def _like_sum(term: str, weight: Tensor, *args: Any) -> Tensor:
    *_, shape, _backend = args
    return weight.new_empty(shape)


def _sum_gradient(call: Any, grad: Tensor) -> Gradients:
    if call.term != "copy":
        raise NotImplementedError("the l2 and L1 scores have no second derivative")
    edges, source = Edges(call.row, call.col), call.source
    found: Gradients = {}
    if "weight" in call.needs:
        query, key = (source, grad) if call.transpose else (grad, source)
        found["weight"] = edge_pairs("dot", query, key, None, *edges, call.backend)
    if "source" in call.needs:
        rows = source.shape[:-1]
        found["source"] = aggregate(
            call.weight, grad, edges, rows, call.backend, not call.transpose
        )
    return found


@operator(_like_sum, ("weight", "source", "target", "col", "shape"), _sum_gradient)
def edge_sum(
    term: str,
    weight: Tensor,
    source: Tensor,
    target: Tensor | None,
    row: Tensor | None,
    col: Tensor,
    transpose: bool,
    shape: list[int],
    backend: str,
) -> Tensor:
    """`out[row] = Σ weight·term(target[row], source[col])`, or the reverse."""
    kernels = resolve(backend, source.device)
    if 0 in (col.numel(), source.numel(), *shape):
        return weight.new_zeros(shape)
    job = EdgeSumJob(term, weight, source, target, Edges(row, col), transpose, shape)
    return kernels.edge_sum(job)


def aggregate(
    weight: Tensor,
    source: Tensor,
    edges: Edges,
    rows: Sequence[int],
    backend: str,
    transpose: bool = False,
) -> Tensor:
    """`out[row] = Σ weight·source[col]`, or the reverse. `out` is `[*rows, features]`."""
    weight, shape = cast(weight, accumulator(source.dtype)), [*rows, source.shape[-1]]
    return edge_sum("copy", weight, source, None, *edges, transpose, shape, backend)


def ones_column(like: Tensor, edges: Edges) -> Tensor:
    """A feature of 1 for each query, which turns the two products into a gather and a scatter."""
    return like.new_ones((*edges.col.shape[:-1], 1))


def _all_edges(x: Tensor, vectors: Tensor) -> Edges:
    col = torch.arange(vectors.shape[0], device=x.device)
    return Edges(None, col.expand(*x.shape[:-1], -1).contiguous())


def _like_dots(x: Tensor, vectors: Tensor) -> Tensor:
    return vectors.new_empty((*x.shape[:-1], vectors.shape[0]))


def _dots_gradient(call: Any, grad: Tensor) -> Gradients:
    x, vectors = call.x, call.vectors
    found: Gradients = {}
    if "x" in call.needs:  # a matrix product's bits would depend on the thread count
        found["x"] = aggregate(grad, vectors, _all_edges(x, vectors), x.shape[:-1], "auto")
    if "vectors" in call.needs:
        found["vectors"] = grad.flatten(0, -2).T @ cast(x, grad.dtype).flatten(0, -2)
    return found


@operator(_like_dots, ("x",), _dots_gradient)
def row_dots(x: Tensor, vectors: Tensor) -> Tensor:
    """`x @ vectors.T`, summed in one order for all rows. `vectors` has the result's dtype."""
    if not x.numel():
        return _like_dots(x, vectors).zero_()
    return resolve("auto", x.device).edge_pairs("dot", x, vectors, None, _all_edges(x, vectors))

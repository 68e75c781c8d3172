"""Differentiable sparse products: scores on given edges, and sums over them.

Each one's gradient is made of the other, so inner products have derivatives of every order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import Function, forward_ad

from . import _ops
from ._checks import accumulator, cast
from .backends.base import Edges


def run(function: type[Function], *args: Any) -> Any:
    """`function.apply(*args)`, skipping autograd's overhead when no gradient is wanted."""
    # Under `vmap` and in forward mode, a tensor can carry derivatives without `requires_grad`.
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return function.apply(*_distinct(args))
    if torch.is_grad_enabled():
        for arg in args:
            if getattr(arg, "requires_grad", False):
                if torch.compiler.is_compiling():
                    return function.apply(*_distinct(args))
                # `apply` itself would first spend longer on `inspect` than a small kernel takes.
                return super(Function, function).apply(*unwrap_dead_wrappers(args))  # type: ignore[misc]
    return function.forward(*args)


def _distinct(args: Sequence[Any]) -> Sequence[Any]:
    """`torch.compile` cannot trace a Function that is given one tensor twice."""
    if not torch.compiler.is_compiling():
        return args
    return [arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in args]


def edge_pairs(
    pair: str, query: Tensor, key: Tensor, weight: Tensor | None, edges: Edges, backend: str
) -> Tensor:
    """`pair(query[row], key[col])` for each edge; 0 in padding."""
    return run(_EdgePairs, pair, query, key, weight, edges.row, edges.col, backend)


def aggregate(
    weight: Tensor,
    source: Tensor,
    edges: Edges,
    rows: Sequence[int],
    backend: str,
    transpose: bool = False,
) -> Tensor:
    """`out[row] = Σ weight·source[col]`, or the reverse. `out` is `[*rows, features]`."""
    shape = [*rows, source.shape[-1]]
    weight = cast(weight, accumulator(source.dtype))
    return run(_EdgeSum, "copy", weight, source, None, *edges, transpose, shape, backend)


def ones_column(like: Tensor, edges: Edges) -> Tensor:
    """A feature of 1 for each query, which turns the products into a gather and a scatter."""
    return like.new_ones((*edges.col.shape[:-1], 1))


def pair_gradients(
    pair: str,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    weight: Tensor | None,
    edges: Edges,
    needs: Sequence[bool],
    backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `Σ grad·pair` in query, key and weight, where `needs` asks for them."""
    if pair == "none":
        return None, None, None
    term = {"dot": "copy", "l2": "difference", "l1": "sign"}[pair]
    if pair == "l2":
        grad = -2 * grad

    def total(term: str, own: Tensor, other: Tensor, transpose: bool) -> Tensor:
        target = None if term == "copy" else own
        shape = list(own.shape)
        out = run(_EdgeSum, term, grad, other, target, *edges, transpose, shape, backend)
        return out * weight if term == "sign" else out

    return (
        total(term, query, key, False) if needs[0] else None,
        total(term, key, query, True) if needs[1] else None,
        total("distance", query, key, False).flatten(0, -2).sum(0) if needs[2] else None,
    )


class _EdgePairs(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return _ops.edge_pairs(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pair, *tensors, ctx.backend = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, weight, row, col = ctx.saved_tensors
        needs = ctx.needs_input_grad[1:4]
        edges = Edges(row, col)
        grads = pair_gradients(ctx.pair, grad, query, key, weight, edges, needs, ctx.backend)
        return None, *grads, None, None, None


class _EdgeSum(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return _ops.edge_sum(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.term, weight, source, _, row, col, ctx.transpose, _, ctx.backend = inputs
        ctx.save_for_backward(weight, source, row, col)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.term != "copy":
            raise NotImplementedError("the l2 and L1 scores have no second derivative")
        weight, source, row, col = ctx.saved_tensors
        edges = Edges(row, col)
        grad_weight = grad_source = None
        if ctx.needs_input_grad[1]:
            query, key = (source, grad) if ctx.transpose else (grad, source)
            grad_weight = edge_pairs("dot", query, key, None, edges, ctx.backend)
        if ctx.needs_input_grad[2]:
            rows = source.shape[:-1]
            grad_source = aggregate(weight, grad, edges, rows, ctx.backend, not ctx.transpose)
        return None, grad_weight, grad_source, *[None] * 6


def row_dot(x: Tensor, vector: Tensor) -> Tensor:
    """`x @ vector`, summed in one order for all rows, so that equal rows give equal bits."""
    return row_dots(x, vector[None]).squeeze(-1)


def row_dots(x: Tensor, vectors: Tensor) -> Tensor:
    """`row_dot` with each row of `vectors`, in one pass over `x` forward and one backward."""
    return run(_RowDots, x, cast(vectors, accumulator(x.dtype)))


def _each_with_each(x: Tensor, vectors: Tensor) -> Edges:
    col = torch.arange(len(vectors), device=x.device)
    return Edges(None, col.expand(*x.shape[:-1], -1).contiguous())


class _RowDots(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, vectors: Tensor) -> Tensor:
        return _ops.edge_pairs("dot", x, vectors, None, *_each_with_each(x, vectors), "auto")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, vectors = ctx.saved_tensors
        grad_x = grad_vectors = None
        if ctx.needs_input_grad[0]:  # a matrix product's bits would depend on the thread count
            grad_x = aggregate(grad, vectors, _each_with_each(x, vectors), x.shape[:-1], "auto")
        if ctx.needs_input_grad[1]:
            grad_vectors = grad.flatten(0, -2).T @ cast(x, grad.dtype).flatten(0, -2)
        return grad_x, grad_vectors

"""Differentiable sparse products: scores on given edges, and sums over them.

Each one's gradient is made of the other, so inner products have derivatives of every order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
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
                return function.apply(*_distinct(args))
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
    return run(_RowDot, x, cast(vector, accumulator(x.dtype)))


class _RowDot(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, vector: Tensor) -> Tensor:
        col = x.new_zeros((*x.shape[:-1], 1), dtype=torch.int64)
        return _ops.edge_pairs("dot", x, vector[None], None, None, col, "auto").squeeze(-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, vector = ctx.saved_tensors
        return (
            grad[..., None] * vector if ctx.needs_input_grad[0] else None,
            grad.flatten() @ cast(x, grad.dtype).flatten(0, -2)
            if ctx.needs_input_grad[1]
            else None,
        )

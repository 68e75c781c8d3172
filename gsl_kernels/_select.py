"""The differentiable select. Its backward pass touches only the kept edges."""

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _ops, _select_sparse
from ._checks import accumulator
from ._products import aggregate, edge_pairs, ones_column, pair_gradients, run
from ._weights import activate
from .backends.base import Edges, Selection


def select(job: Selection, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Values, indices and weights; the last is empty unless `job.softmax`."""
    if job.pair == "sparse_dot":
        return _select_sparse.select(job, backend)
    return run(_Select, *job, backend)


def rescore(job: Selection, indices: Tensor, backend: str) -> Tensor:
    """The values that `select` gives for the keys in `indices`."""
    z = _unscaled(job, Edges(None, indices), backend)
    if job.row_scale is not None or job.scale != 1:
        z = z * (job.scale if job.row_scale is None else job.row_scale[..., None])
    return activate(z, job.slope).masked_fill(indices < 0, -inf)


def _unscaled(job: Selection, edges: Edges, backend: str) -> Tensor:
    """`pair + v + u` on the edges; 0 in padding."""
    if job.pair == "none":
        total = job.query.new_zeros(edges.col.shape, dtype=accumulator(job.query.dtype))
    elif job.pair == "sparse_dot":
        total = _select_sparse.products(job, edges.col, backend)
    else:
        total = edge_pairs(job.pair, job.query, job.key, job.weight, edges, backend)
    if job.key_bias is not None:
        ones = ones_column(total, edges)
        total = total + edge_pairs("dot", ones, job.key_bias[..., None], None, edges, backend)
    if job.query_bias is not None:
        total = torch.where(edges.col < 0, 0, total + job.query_bias[..., None])
    return total


def _mask_gradient(mask: Tensor, spans: Tensor | None, grad: Tensor, indices: Tensor) -> Tensor:
    """Adds each edge's gradient to the entry of the mask that it read."""
    shape = mask.shape
    where = torch.arange(shape[:-1].numel(), device=mask.device).view(*shape[:-1], 1)
    if spans is not None and shape[-2] > 1:
        where = where.index_select(-2, spans[0])
    where = where * shape[-1] + indices.clamp(0, max(shape[-1] - 1, 0))
    return grad.new_zeros(shape.numel()).index_add(0, where.flatten(), grad.flatten()).view(shape)


class _Select(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return _ops.select(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        job, (values, indices, weights) = Selection(*inputs[:-1]), output
        ctx.pair, ctx.settings, ctx.backend = job.pair, inputs[9:-1], inputs[-1]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(indices)
        ctx.save_for_backward(*inputs[1:9], None if job.slope == 1 else values, indices, weights)

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, _: None, grad_weights: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        *tensors, values, indices, weights = ctx.saved_tensors
        job, edges = Selection(ctx.pair, *tensors, *ctx.settings), Edges(None, indices)
        needs = Selection(*ctx.needs_input_grad[:-1])
        if job.softmax and grad_weights is not None:
            product = grad_weights * weights
            product = torch.addcmul(product, weights, product.sum(-1, keepdim=True), value=-1)
            grad = product if grad is None else grad + product
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if job.slope != 1:
            grad = torch.where(values > 0, grad, grad * job.slope)
        if needs.query_bias or needs.row_scale or needs.mask:  # the products skip padding anyway
            grad = grad.masked_fill(indices < 0, 0)

        grad_u = grad_v = grad_scale = grad_mask = None
        if needs.mask and job.mask is not None:
            grad_mask = _mask_gradient(job.mask, job.spans, grad, indices)
        if needs.row_scale:
            grad_scale = (grad * _unscaled(job, edges, ctx.backend)).sum(-1)
        if job.row_scale is not None:
            grad = grad * job.row_scale[..., None]
        elif job.scale != 1:
            grad = grad * job.scale
        if needs.query_bias:
            grad_u = grad.sum(-1)
        if needs.key_bias:
            ones, keys = ones_column(grad, edges), job.key.shape[:-1]
            grad_v = aggregate(grad, ones, edges, keys, ctx.backend, True).squeeze(-1)
        grads = pair_gradients(
            job.pair,
            grad,
            job.query,
            job.key,
            job.weight,
            edges,
            ctx.needs_input_grad[1:4],
            ctx.backend,
        )
        return None, *grads, grad_u, grad_v, grad_scale, grad_mask, *[None] * 7

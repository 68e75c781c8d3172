"""The backward pass of a selection, which touches only the kept edges."""

from typing import Any

import torch
from torch import Tensor

from ..backends import resolve
from ..backends.contracts import Edges, GradientJob, Selection
from ..backends.dtypes import accumulator
from .edges import aggregate, edge_pairs, ones_column, pair_gradients
from .registration import Gradients, operator
from .sparse import edge_products


def edge_ranks(
    job: Selection, indices: Tensor, backend: str, known: Tensor | None = None
) -> Tensor:
    """`pair + v` for the keys in `indices`; 0 in padding."""
    if job.sparse is not None:
        row = torch.arange(len(indices), device=indices.device).repeat_interleave(indices.shape[1])
        known = None if known is None else known.flatten()
        products = edge_products(*job.sparse, row, indices.flatten(), backend, known=known)
        return products.view_as(indices)
    edges = Edges(None, indices)
    if job.pair == "none":
        ranks = job.query.new_zeros(indices.shape, dtype=accumulator(job.query.dtype))
    else:
        ranks = edge_pairs(job.pair, job.query, job.key, job.weight, *edges, backend)
    if job.key_bias is None:
        return ranks
    bias = job.key_bias[..., None]
    return ranks + edge_pairs("dot", ones_column(ranks, edges), bias, None, *edges, backend)


def mask_entries(mask: Tensor, spans: Tensor | None, indices: Tensor) -> Tensor:
    """For each edge, the entry of the flattened mask that it reads."""
    *rows, width = mask.shape
    starts = torch.arange(mask.shape[:-1].numel(), device=mask.device).view(*rows, 1) * width
    if spans is not None and rows[-1] > 1:
        starts = starts.index_select(-2, spans[0])
    return starts + indices.clamp(0, torch.sym_max(width - 1, 0))


def fused_gradient(
    call: Any, grad: Tensor | None, grad_weights: Tensor | None, grad_out: Tensor | None = None
) -> Gradients | None:
    """The usual backward pass of `select` or `attend`, if the back end has one kernel for it."""
    query, key, value = call.query, call.key, None if grad_out is None else call.value
    if not hasattr(resolve(call.backend, query.device), "select_gradients"):
        return None
    if torch.is_grad_enabled() or torch.are_deterministic_algorithms_enabled():
        return None  # that kernel has no derivative, and adds atomically
    wanted = {"query", "key"} if value is None else {"query", "key", "value"}
    plain = call.pair in ("dot", "l2") and call.slope == 1 and call.row_scale is None
    if not plain or call.k > 128 or call.needs != wanted:
        return None
    weights = None if grad_out is None and grad_weights is None else call.weights
    grad_query, joint = select_gradients(
        *(call.pair, query, key, value, getattr(call, "ptr", None), call.indices, weights),
        *(grad_out, grad, grad_weights, call.scale, call.backend),
    )
    if value is None:
        return {"query": grad_query, "key": joint.view_as(key)}
    keys, values = joint.split_with_sizes((key.numel(), value.numel()))
    return {"query": grad_query, "key": keys.view_as(key), "value": values.view_as(value)}


def _like_gradients(*args: Any) -> tuple[Tensor, Tensor]:
    job = GradientJob(*args[:-1])
    size, dtype = job.joint_like()
    return job.query.new_empty(job.query.shape), job.key.new_empty(size, dtype=dtype)


@operator(_like_gradients)
def select_gradients(
    pair: str,
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    ptr: Tensor | None,
    indices: Tensor,
    weights: Tensor | None,
    grad_out: Tensor | None,
    grad_values: Tensor | None,
    grad_weights: Tensor | None,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The gradient of `query`, and those of `key` and `value` end to end: one fill clears both."""
    job = GradientJob(
        pair, query, key, value, ptr, indices, weights, grad_out, grad_values, grad_weights, scale
    )
    if not indices.numel():
        grad_query, joint = _like_gradients(*job, backend)
        return grad_query.zero_(), joint.zero_()
    kernels: Any = resolve(backend, query.device)
    return kernels.select_gradients(job)


def composed_gradient(call: Any, grad: Any, grad_weights: Tensor | None) -> Gradients:
    """Any backward pass of a selection, from the gradients of its values and of their softmax."""
    indices, needs, backend = call.indices, call.needs, call.backend
    edges = Edges(None, indices)
    found: Gradients = {}
    if grad_weights is not None:
        product = grad_weights * call.weights
        product = torch.addcmul(product, call.weights, product.sum(-1, keepdim=True), value=-1)
        grad = product if grad is None else grad + product
    if grad is None:
        return found
    if call.slope != 1:
        grad = torch.where(call.values > 0, grad, grad * call.slope)
    if not needs.isdisjoint(("query_bias", "row_scale", "mask")):  # the products skip padding
        grad = grad.masked_fill(indices < 0, 0)

    if "mask" in needs:
        entries = mask_entries(call.mask, call.spans, indices).flatten()
        flat = grad.new_zeros(call.mask.numel()).index_add(0, entries, grad.flatten())
        found["mask"] = flat.view(call.mask.shape)
    if "row_scale" in needs:
        job = Selection(call.pair, call.query, call.key, call.weight, key_bias=call.key_bias)
        unscaled = edge_ranks(job, indices, backend)
        if call.query_bias is not None:
            unscaled = torch.where(indices < 0, 0, unscaled + call.query_bias[..., None])
        found["row_scale"] = (grad * unscaled).sum(-1)
    if call.row_scale is not None:
        grad = grad * call.row_scale[..., None]
    elif call.scale != 1:
        grad = grad * call.scale
    if "query_bias" in needs:
        found["query_bias"] = grad.sum(-1)
    if "key_bias" in needs:
        ones, keys = ones_column(grad, edges), call.key.shape[:-1]
        found["key_bias"] = aggregate(grad, ones, edges, keys, backend, True).squeeze(-1)
    pairs = pair_gradients(
        call.pair, grad, call.query, call.key, call.weight, edges, needs, backend
    )
    return found | pairs

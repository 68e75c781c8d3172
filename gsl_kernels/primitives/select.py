"""Select: each query's best k keys, with gradients. The backward pass touches only kept edges."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from ..backends import cells, cpu, resolve
from ..backends.contracts import Edges, GradientJob, Selection
from ..backends.csr import sparse_sides
from ..backends.dtypes import accumulator, cast
from ..backends.weights import final_scores, softmax
from .checks import check_key_count
from .edges import aggregate, edge_pairs, ones_column, pair_gradients
from .registration import Gradients, Saves, operator, require
from .sparse import edge_products

RECALL_UNITS = 2**53
_ARGUMENTS = Selection._fields.index("sparse")
"""The op `select` takes a job's fields up to this one, then the back end's name."""


def run_selection(job: Selection, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Values, indices and softmax weights, each `[..., s, k]`; no weights unless `job.softmax`."""
    if job.recall < 1:
        return run_with_recall(job, backend)[:3]
    if job.sparse is None:
        arguments: Any = (*job[:_ARGUMENTS], backend)
        return select(*arguments)
    # Sparse features are ranked without gradients, which `rescore` then attaches.
    query, key = job.sparse
    biased = job.mask is not None and job.mask.is_floating_point()
    row_scale, scale = (job.row_scale, job.scale) if biased else (None, 1.0)
    check_scale(job.row_scale)
    with torch.no_grad():
        ranks, indices = select_sparse(
            *(*query.tensors, *key.tensors, query.width, row_scale, job.mask, job.spans, scale),
            *(job.exclude_self, min(job.k, key.shape[0]), backend),
        )
    values = rescore(job, indices, backend, None if biased else ranks.masked_fill(indices < 0, 0))
    if biased and job.mask is not None:
        bias = job.mask.take(_mask_entries(job.mask, job.spans, indices))
        values = values + cast(bias, values.dtype)
        values.detach().copy_(ranks)  # these are in order to the last bit
        values = values.masked_fill(indices < 0, -torch.inf)
    return values, indices, softmax(values) if job.softmax else values.new_empty(0)


def run_with_recall(job: Selection, backend: str) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`run_selection`, and then the recall reached, or None if the job asks for all."""
    if job.recall == 1:
        return *run_selection(job, backend), None
    if job.sparse is not None:
        return *run_selection(job._replace(recall=1.0), backend), None
    arguments: Any = (*job[:_ARGUMENTS], backend, job.recall, job.start)
    return select_with_recall(*arguments)


def rescore(job: Selection, indices: Tensor, backend: str, known: Tensor | None = None) -> Tensor:
    """The values that the job gives the keys in `indices`, without its mask.

    `known` has the inner products of sparse features, if they need not be computed again.
    """
    return final_scores(job, _ranks(job, indices, backend, known), indices < 0)


def _ranks(job: Selection, indices: Tensor, backend: str, known: Tensor | None = None) -> Tensor:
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


def _mask_entries(mask: Tensor, spans: Tensor | None, indices: Tensor) -> Tensor:
    """For each edge, the entry of the flattened mask that it reads."""
    *rows, width = mask.shape
    starts = torch.arange(mask.shape[:-1].numel(), device=mask.device).view(*rows, 1) * width
    if spans is not None and rows[-1] > 1:
        starts = starts.index_select(-2, spans[0])
    return starts + indices.clamp(0, torch.sym_max(width - 1, 0))


def check_scale(row_scale: Tensor | None) -> None:
    if row_scale is not None:
        require(~(row_scale <= 0).any(), "scale must be positive")


_SAVED: Saves = {
    "values": lambda call, output: None if call.slope == 1 else output[0],
    "indices": lambda call, output: output[1],
    "weights": lambda call, output: output[2],
}


def _gradient(call: Any, grad: Any, _: None, grad_weights: Tensor | None, *__: None) -> Gradients:
    grad_weights = grad_weights if call.softmax else None
    return fused_gradient(call, grad, grad_weights) or select_gradient(call, grad, grad_weights)


def fused_gradient(
    call: Any, grad: Tensor | None, grad_weights: Tensor | None, grad_out: Tensor | None = None
) -> Gradients | None:
    """The usual backward pass of `select` or `attend`, if the back end has one kernel for it."""
    query, key, value = call.query, call.key, None if grad_out is None else call.value
    if not hasattr(resolve(call.backend, query.device), "select_gradients"):
        return None
    if torch.is_grad_enabled() or torch.are_deterministic_algorithms_enabled():
        return None  # that kernel has no derivative, and adds atomically
    wanted = {"query": query, "key": key} | ({} if value is None else {"value": value})
    plain = call.pair in ("dot", "l2") and call.slope == 1 and call.row_scale is None
    if not plain or call.k > 128 or call.needs != wanted.keys():
        return None
    weights = None if grad_out is None and grad_weights is None else call.weights
    grad_query, joint = select_gradients(
        *(call.pair, query, key, value, getattr(call, "ptr", None), call.indices, weights),
        *(grad_out, grad, grad_weights, call.scale, call.backend),
    )
    if value is None:
        return {"query": grad_query, "key": joint.view(key.shape)}
    keys, values = joint.split_with_sizes((key.numel(), value.numel()))
    return {"query": grad_query, "key": keys.view(key.shape), "value": values.view(value.shape)}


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


def select_gradient(call: Any, grad: Any, grad_weights: Tensor | None) -> Gradients:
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
        entries = _mask_entries(call.mask, call.spans, indices).flatten()
        flat = grad.new_zeros(call.mask.numel()).index_add(0, entries, grad.flatten())
        found["mask"] = flat.view(call.mask.shape)
    if "row_scale" in needs:
        job = Selection(call.pair, call.query, call.key, call.weight, key_bias=call.key_bias)
        unscaled = _ranks(job, indices, backend)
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


def like_select(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    job = Selection(*args[:_ARGUMENTS])
    shape = (*job.query.shape[:-1], torch.sym_min(job.k, job.key.shape[-2]))
    values = job.query.new_empty(shape, dtype=accumulator(job.query.dtype))
    indices = values.new_empty(shape, dtype=torch.int64)
    return values, indices, values.new_empty(shape if job.softmax else 0)


PER_HEAD = ("query", "key", "query_bias", "key_bias", "row_scale", "mask")


@operator(like_select, PER_HEAD, _gradient, _SAVED)
def select(
    pair: str,
    query: Tensor,
    key: Tensor,
    weight: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    row_scale: Tensor | None,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    slope: float,
    exclude_self: bool,
    k: int,
    softmax: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    job = Selection(
        *(pair, query, key, weight, query_bias, key_bias, row_scale, mask, spans),
        *(scale, slope, exclude_self, min(k, key.shape[-2]), softmax),
    )
    return select_job(job, backend)[:3]


def _like_select_with_recall(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    values, indices, weights = like_select(*args)
    return values, indices, weights, indices.new_empty(())


@operator(_like_select_with_recall, (), _gradient, _SAVED | {"start": lambda call, output: None})
def select_with_recall(
    pair: str,
    query: Tensor,
    key: Tensor,
    weight: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    row_scale: Tensor | None,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    slope: float,
    exclude_self: bool,
    k: int,
    softmax: bool,
    backend: str,
    recall: float,
    start: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The recall that it reached comes last, in `RECALL_UNITS`: an integer has no gradient."""
    job = Selection(
        *(pair, query, key, weight, query_bias, key_bias, row_scale, mask, spans),
        *(scale, slope, exclude_self, min(k, key.shape[-2]), softmax, None, recall, start),
    )
    values, indices, weights, reached = select_job(job, backend)
    return values, indices, weights, indices.new_full((), ceil(reached * RECALL_UNITS))


def select_job(job: Selection, backend: str) -> tuple[Tensor, Tensor, Tensor, float]:
    """The body of the ops that select: their results, and the recall reached."""
    query, recall = job.query, 1.0
    check_key_count(job.key.shape[-2])
    check_scale(job.row_scale)
    kernels = resolve(backend, query.device)
    if job.k == 0 or (not query.numel() and 0 in query.shape[:-1]):
        return *like_select(*job), recall
    if kernels is cpu and cells.serves(job):
        (values, indices, weights), recall = cells.select(job)
    else:
        values, indices, weights = kernels.select(job)
    return values, indices, values.new_empty(0) if weights is None else weights, recall


def _like_select_sparse(query: Tensor, query_ptr: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, k, _backend = args
    shape = query_ptr.shape[0] - 1, k
    return query.new_empty(shape), query_ptr.new_empty(shape)


@operator(_like_select_sparse)
def select_sparse(
    query: Tensor,
    query_ptr: Tensor,
    query_col: Tensor,
    key: Tensor,
    key_ptr: Tensor,
    key_col: Tensor,
    width: int,
    row_scale: Tensor | None,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    exclude_self: bool,
    k: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    if k == 0 or len(query_ptr) == 1:
        return _like_select_sparse(query, query_ptr, k, backend)
    sides = sparse_sides((query, query_ptr, query_col, key, key_ptr, key_col), width)
    job = Selection(
        "none",
        query=sides[0].featureless(),
        key=sides[1].featureless(),
        row_scale=row_scale,
        mask=mask,
        spans=spans,
        scale=scale,
        exclude_self=exclude_self,
        k=k,
        sparse=sides,
    )
    values, indices, _ = resolve(backend, query.device).select(job)
    return values, indices

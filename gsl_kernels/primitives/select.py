"""Select: each query's best k keys. `select_gradient` has the backward pass."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from ..backends import cells, cpu, resolve
from ..backends.contracts import Selection
from ..backends.csr import CSR, sparse_sides
from ..backends.dtypes import accumulator, cast
from ..backends.groups import select_by_masks
from ..backends.weights import final_scores, softmax
from .checks import MAX_KEYS, check_key_count
from .registration import Gradients, Saves, is_bare_call, operator, require
from .select_gradient import composed_gradient, edge_ranks, fused_gradient, mask_entries

RECALL_UNITS = 2**53
_NO_WEIGHTS = torch.empty(0, device="cpu")
_ARGUMENTS = Selection._fields.index("sparse")
"""The op `select` takes a job's fields up to this one, then the back end's name."""


def run_selection(job: Selection, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Values, indices and softmax weights, each `[..., s, k]`; no weights unless `job.softmax`."""
    return run_with_recall(job, backend)[:3]


def run_with_recall(job: Selection, backend: str) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`run_selection`, and then the recall reached, or None if the job asks for all."""
    if job.sparse is not None:
        return *_run_sparse(job, job.sparse, backend), None
    if job.recall == 1 and is_bare_call((*job[1:9], job.groups)):  # saves repacking the job
        values, indices, weights, _ = select_job(job, backend)
        return values, indices, _NO_WEIGHTS if weights is None else weights, None
    arguments: Any = (*job[:_ARGUMENTS], backend)
    if job.recall == 1:
        arguments += (job.groups,)
        return *select(*arguments), None
    arguments += job.recall, job.start, job.groups
    return select_with_recall(*arguments)


def _run_sparse(
    job: Selection, sides: tuple[CSR, CSR], backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    # Sparse features are ranked without gradients, which `rescore` then attaches.
    query, key = sides
    biased = job.mask is not None and job.mask.is_floating_point()
    row_scale, scale = (job.row_scale, job.scale) if biased else (None, 1.0)
    _check_scale(job.row_scale)
    with torch.no_grad():
        ranks, indices = select_sparse(
            *(*query.tensors, *key.tensors, query.width, row_scale, job.mask, job.spans, scale),
            *(job.exclude_self, min(job.k, key.shape[0]), backend, job.groups),
        )
    values = rescore(job, indices, backend, None if biased else ranks.masked_fill(indices < 0, 0))
    if biased and job.mask is not None:
        bias = job.mask.take(mask_entries(job.mask, job.spans, indices))
        values = values + cast(bias, values.dtype)
        values.detach().copy_(ranks)  # these are in order to the last bit
        values = values.masked_fill(indices < 0, -torch.inf)
    return values, indices, softmax(values) if job.softmax else values.new_empty(0)


def rescore(job: Selection, indices: Tensor, backend: str, known: Tensor | None = None) -> Tensor:
    """The values that the job gives the keys in `indices`, without its mask.

    `known` has the inner products of sparse features, if they need not be computed again.
    """
    return final_scores(job, edge_ranks(job, indices, backend, known), indices < 0)


def _check_scale(row_scale: Tensor | None) -> None:
    if row_scale is not None:
        require(~(row_scale <= 0).any(), "scale must be positive")


_SAVED: Saves = {
    "values": lambda call, output: None if call.slope == 1 else output[0],
    "indices": lambda call, output: output[1],
    "weights": lambda call, output: output[2],
}


def _gradient(call: Any, grad: Any, _: None, grad_weights: Tensor | None, *__: None) -> Gradients:
    grad_weights = grad_weights if call.softmax else None
    return fused_gradient(call, grad, grad_weights) or composed_gradient(call, grad, grad_weights)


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
    groups: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    job = Selection(
        *(pair, query, key, weight, query_bias, key_bias, row_scale, mask, spans),
        *(scale, slope, exclude_self, k, softmax),
        groups=groups,
    )
    values, indices, weights, _ = select_job(job, backend)
    return values, indices, values.new_empty(0) if weights is None else weights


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
    groups: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The recall that it reached comes last, in `RECALL_UNITS`: an integer has no gradient."""
    job = Selection(
        *(pair, query, key, weight, query_bias, key_bias, row_scale, mask, spans),
        *(scale, slope, exclude_self, k, softmax, None, recall, start),
        groups=groups,
    )
    values, indices, weights, reached = select_job(job, backend)
    weights = values.new_empty(0) if weights is None else weights
    return values, indices, weights, indices.new_full((), ceil(reached * RECALL_UNITS))


def is_empty(job: Selection) -> bool:
    """True if there is no query or no key, so that no back end may be asked."""
    return not (job.query.numel() and job.key.numel()) and 0 in (
        *job.query.shape[:-1],
        job.key.shape[-2],
    )


def checked_job(job: Selection) -> Selection:
    """With the checks that wait for real tensors, and with k at most the number of keys."""
    m = job.key.shape[-2]
    if m > MAX_KEYS:
        check_key_count(m)
    if job.row_scale is not None:
        _check_scale(job.row_scale)
    return job if job.k <= m else job._replace(k=m)


def select_job(job: Selection, backend: str) -> tuple[Tensor, Tensor, Tensor | None, float]:
    """The body of the ops that select: their results, and the recall reached."""
    job, kernels = checked_job(job), resolve(backend, job.query.device)
    if is_empty(job):
        return *like_select(*job), 1.0
    if kernels is cpu and cells.serves(job):
        selected, recall = cells.select(job)
        return *selected, recall
    if job.groups is not None and kernels is not cpu:
        return *select_by_masks(kernels, job), 1.0
    return *kernels.select(job), 1.0


def _like_select_sparse(query: Tensor, query_ptr: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    shape = query_ptr.shape[0] - 1, args[10]  # k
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
    groups: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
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
        groups=groups,
    )
    return select_job(job._replace(k=max(k, 1)), backend)[:2]

"""`select` on sparse features. The job's query and key are `Sparse`, and it has one head."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from . import _weights
from ._checks import cast
from ._library import operator
from ._sparse import edge_products
from .backends import chunked, resolve
from .backends.base import Selection
from .graph import listing, pairs
from .tiles.formula import sparse_sides


def products(job: Selection, indices: Tensor, backend: str, known: Tensor | None = None) -> Tensor:
    """The inner product of each query with its keys in `indices`; 0 in padding."""
    query: Any = job.query
    key: Any = job.key
    row = torch.arange(len(indices), device=indices.device).repeat_interleave(indices.shape[1])
    known = None if known is None else known.flatten()
    return edge_products(query, key, row, indices.flatten(), backend, known=known).view_as(indices)


def select(job: Selection, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    query: Any = job.query
    key: Any = job.key
    if job.row_scale is not None and job.row_scale.is_cpu and bool((job.row_scale <= 0).any()):
        raise ValueError(f"scale must be positive, got {float(job.row_scale.detach().min())}")
    adds = job.mask is not None and job.mask.is_floating_point()
    ranked = job if adds else job._replace(scale=1.0, row_scale=None)
    args: list[Any] = [*query[:3], *key[:3], query.width, ranked.row_scale, job.mask, job.spans]
    args += [ranked.scale, job.exclude_self, min(job.k, key.shape[0]), backend]
    with torch.no_grad():
        ranks, indices = select_sparse(*args)
    padding = indices < 0
    values = products(job, indices, backend, None if adds else ranks.masked_fill(padding, 0))
    values = values * (job.scale if job.row_scale is None else job.row_scale[:, None])
    if adds and job.mask is not None:
        row = torch.arange(len(indices), device=ranks.device) if job.spans is None else job.spans[0]
        at: tuple[Tensor, ...] = row[:, None], indices
        at = tuple(i.clamp(0, max(size - 1, 0)) for i, size in zip(at, job.mask.shape, strict=True))
        values = values + cast(job.mask[at], values.dtype)
        values.detach().copy_(ranks)  # which are in order to the last bit
    values = values.masked_fill(padding, -inf)
    return values, indices, _weights.softmax(values) if job.softmax else values.new_empty(0)


def _like_select(query: Tensor, ptr: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    shape = len(ptr) - 1, args[-2]
    return query.new_full(shape, -inf), ptr.new_full(shape, -1)


@operator(_like_select)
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
    sides: tuple[Any, Any] = sparse_sides(
        (query, query_ptr, query_col, key, key_ptr, key_col), width
    )
    options: Any = None, None, None, row_scale, mask, spans, scale, 1.0, exclude_self, k, False
    if k == 0 or len(query_ptr) == 1:
        return _like_select(query, query_ptr, k, backend)
    if (kernels := resolve(backend, query.device)) is not chunked:
        blank = (query.new_empty(side.shape[0], 0) for side in sides)
        return kernels.select(Selection._make(("none", *blank, *options)), *sides)[:2]

    # The chunked back end lists the scores, a bounded number of rows at a time.
    ranking = pairs.ranking(Selection._make(("sparse_dot", *sides, *options)), backend)
    row, col, found = listing.best_entries(listing.Term(*ranking[:2]), ranking.grid, k)
    at = row, torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
    ranks, indices = _like_select(query, query_ptr, k, backend)
    ranks, order = ranks.index_put_(at, found).sort(dim=1, descending=True, stable=True)
    return ranks, indices.index_put_(at, col).gather(1, order)

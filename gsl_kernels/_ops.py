"""The back ends' primitives as registered ops. `backends.base` has their contracts."""

from typing import Any

import torch
from torch import Tensor

from ._checks import accumulator
from ._library import operator
from .backends import resolve
from .backends.base import Edges, Selection


def _like_select(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    job = Selection(*args[:-1])
    shape = (*job.query.shape[:-1], torch.sym_min(job.k, job.key.shape[-2]))
    values = job.query.new_empty(shape, dtype=accumulator(job.query.dtype))
    indices = values.new_empty(shape, dtype=torch.int64)
    return values, indices, values.new_empty(shape if job.softmax else 0)


@operator(_like_select, ("query", "key", "query_bias", "key_bias", "row_scale", "mask"))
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
    if row_scale is not None and row_scale.is_cpu and bool((row_scale <= 0).any()):
        raise ValueError(f"scale must be positive, got {float(row_scale.detach().min())}")
    job = Selection(
        *(pair, query, key, weight, query_bias, key_bias, row_scale, mask, spans),
        *(scale, slope, exclude_self, min(k, key.shape[-2]), softmax),
    )
    kernels = resolve(backend, query.device)
    if job.k == 0 or (not query.numel() and 0 in query.shape[:-1]):
        return _like_select(*job, backend)
    values, indices, weights = kernels.select(job)
    return values, indices, values.new_empty(0) if weights is None else weights


def _like_pairs(pair: str, query: Tensor, *args: Any) -> Tensor:
    *_, col, _backend = args
    return query.new_empty(col.shape, dtype=accumulator(query.dtype))


@operator(_like_pairs, ("query", "key", "col"))
def edge_pairs(
    pair: str,
    query: Tensor,
    key: Tensor,
    weight: Tensor | None,
    row: Tensor | None,
    col: Tensor,
    backend: str,
) -> Tensor:
    kernels = resolve(backend, query.device)
    if 0 in (col.numel(), query.numel(), key.numel()):
        return query.new_zeros(col.shape, dtype=accumulator(query.dtype))
    return kernels.edge_pairs(pair, query, key, weight, Edges(row, col))


def _like_sum(term: str, weight: Tensor, *args: Any) -> Tensor:
    *_, shape, _backend = args
    return weight.new_empty(shape)


@operator(_like_sum, ("weight", "source", "target", "col", "shape"))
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
    kernels = resolve(backend, source.device)
    if 0 in (col.numel(), source.numel(), *shape):
        return weight.new_zeros(shape)
    return kernels.edge_sum(term, weight, source, target, Edges(row, col), transpose, shape)

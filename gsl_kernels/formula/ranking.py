"""A score and its eligible pairs as formulas, with heads laid along a block diagonal."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.contracts import Selection, heads, mask_layout, whole_spans
from ..backends.dtypes import accumulator, cast
from . import nodes as f
from .nodes import Node
from .sweep import Grid

MAX_NODES = 2**31 - 1


def _rank_formula(job: Selection) -> tuple[Node, Tensor, int]:
    """`pair + v`, an empty tensor of its dtype and device, and its cost in multiply-adds.

    Formulas hold copies: a graph must not change when an optimiser steps its inputs in place.
    """
    if job.sparse is not None:
        query, key = job.sparse
        own = query._replace(values=query.values.clone())
        other = own if key is query else key._replace(values=key.values.clone())
        return f.sparse_dot(own, other), _like(job.query), 2 * len(key.col) // max(key.shape[0], 1)
    dtype, blocks = accumulator(job.query.dtype), heads(job.query)
    queries = _copy(job.query, dtype).flatten(0, -2)
    keys = queries if job.key is job.query else for_each_head(_copy(job.key, dtype), blocks)
    rank = f.pair(job.pair, queries, keys, None if job.weight is None else job.weight.clone())
    if job.key_bias is not None:
        bias = for_each_head(job.key_bias.clone()[..., None], blocks)[:, 0]
        rank = f.add(rank, f.leaf("col", bias))
    return rank, _like(queries), queries.shape[1]


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _like(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=x.dtype, device=x.device)  # `new_empty` would be mapped by vmap


def for_each_head(x: Tensor, blocks: int) -> Tensor:
    """The rows of `x`, `[..., m, d]`, as a matrix, repeated for the query heads that share them."""
    if heads(x) != blocks:
        x = x.reshape(heads(x), *x.shape[-2:]).repeat_interleave(blocks // max(heads(x), 1), 0)
    return x.flatten(0, -2)


def _eligible(job: Selection, like: Tensor, backend: str) -> tuple[Node, Grid]:
    """Which of its head's keys each query may take, given spans whose ends both ascend."""
    blocks, s, m = heads(job.query), job.query.shape[-2], job.key.shape[-2]
    spans, exclude_self, device = job.spans, job.exclude_self, like.device
    shape = blocks * s, blocks * m
    if not torch.compiler.is_compiling() and max(shape) > MAX_NODES:  # it would bound a `Dim`
        raise ValueError(f"a graph must have at most {MAX_NODES} rows and columns, got {shape}")
    grid = Grid(shape, like, backend)
    ragged = spans is not None or blocks > 1
    if not ragged and not exclude_self:
        return f.ONE, grid
    if spans is None:
        spans = whole_spans(torch.arange(s, device=device), m)
    if blocks != 1:
        spans = (spans[:, None] + m * torch.arange(blocks, device=device)[:, None]).flatten(1)
    (row, first, last), position, keep = spans, torch.arange(shape[1], device=device), f.ONE
    if ragged:
        keep = f.within(position, first, last - first)
        queries = (torch.searchsorted(x, position, right=True) for x in (last, first))
        grid = grid._replace(reach=spans[1:], col_reach=torch.stack(tuple(queries)))
    if exclude_self:
        keep = f.mul(keep, _all_but(row, position))
    return keep, grid


def _all_but(row_ids: Tensor, col_ids: Tensor) -> Node:
    """1 where the ids differ: the range that starts after a row's and wraps all the way round."""
    return f.within(col_ids, row_ids + 1, torch.full_like(row_ids, -1))


class Ranking(NamedTuple):
    """A job of `select` as formulas, with a row for each query that it scores."""

    keep: Node
    """1 for the eligible pairs."""
    rank: Node
    """What `select` orders them by."""
    value: Node
    """The score."""
    grid: Grid
    work: int
    """About what one score costs, in multiply-adds."""

    def take(self, rows: Tensor) -> "Ranking":
        keep, rank, value = map(f.taker(rows, None), self[:3])
        return Ranking(keep, rank, value, self.grid.take(rows), self.work)


def ranking(job: Selection, backend: str) -> Ranking:
    """The job's formulas. They share memory with none of its tensors but the mask."""
    rank, like, work = _rank_formula(job)
    u = None if job.query_bias is None else f.leaf("row", job.query_bias.clone().flatten())
    keep, grid = _eligible(job, like, backend)
    if job.groups is not None:
        s = job.query.shape[-2]
        own, other = (x.repeat(heads(job.query)) for x in (job.groups[:s], job.groups[s:]))
        keep = f.mul(keep, _all_but(own, other))
    scale = f.ONE if job.scale == 1 else f.number(job.scale)
    scale = scale if job.row_scale is None else f.leaf("row", job.row_scale.clone().flatten())
    if job.mask is not None and job.mask.is_floating_point():
        mask = _mask_formula(job, job.mask, like)
        keep, rank = f.mul(keep, f.above(mask, f.number(-inf))), f.add(f.mul(scale, rank), mask)
        z = rank if u is None else f.add(rank, f.mul(scale, u))
    else:
        keep = keep if job.mask is None else f.mul(keep, _mask_formula(job, job.mask, like))
        z = f.mul(scale, rank if u is None else f.add(rank, u))
    return Ranking(keep, rank, f.activate(z, job.slope), grid, work)


def unexpanded(mask: Tensor) -> Tensor:
    """A constant mask with its expanded dimensions cut back to 1, so that a copy stays small."""
    if mask.requires_grad:
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _mask_formula(job: Selection, mask: Tensor, like: Tensor) -> Node:
    (*lead, s, _), m = job.query.shape, job.key.shape[-2]
    mask = unexpanded(mask)
    if mask.shape[-2] == 1:
        return f.leaf("col", cast(mask, like.dtype).expand(*lead, 1, m).flatten())
    mask = (cast(mask, like.dtype) if mask.is_floating_point() else mask).contiguous()
    starts, row_stride, key_stride = mask_layout(mask, job.query)
    cols = torch.arange(len(starts) * m, device=mask.device) * key_stride
    row = torch.arange(s, device=mask.device) if job.spans is None else job.spans[0]
    starts = starts - torch.arange(len(starts), device=mask.device) * (m * key_stride)
    return f.leaf("matrix", mask.flatten(), (starts[:, None] + row * row_stride).flatten(), cols)

"""A score and its eligible pairs as formulas, with heads laid along a block diagonal."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import accumulator, cast
from ..backends.base import Selection, heads, mask_layout
from ..scores import Lowered
from ..tiles import formula as f
from ..tiles.formula import Node
from ..tiles.sweep import Grid

MAX_NODES = 2**31 - 1


class Scores(NamedTuple):
    rank: Node
    """`pair + v`."""
    query_bias: Node | None
    work: int
    """About what one score costs, in multiply-adds."""
    like: Tensor
    """Empty, with the formula's dtype and device."""


def score_formula(lowered: Lowered) -> Scores:
    """The key side may have fewer heads, as in `backends.base`.

    The formula holds copies: a graph must not change when an optimiser steps its inputs in place.
    """
    query: Any = lowered.query
    key: Any = lowered.key
    if lowered.pair == "sparse_dot":
        work = 2 * len(key.col) // max(key.shape[0], 1)
        own = query._replace(values=query.values.clone())
        key = own if key is query else key._replace(values=key.values.clone())
        return Scores(f.sparse_dot(own, key), None, work, _like(query.values))
    dtype, blocks, same = accumulator(query.dtype), heads(query), key is query
    query = _copy(query, dtype).flatten(0, -2)
    key = query if same else for_each_head(_copy(key, dtype), blocks)
    weight = None if lowered.weight is None else lowered.weight.clone()
    rank, u, v = (
        f.pair(lowered.pair, query, key, weight),
        lowered.query_bias,
        lowered.key_bias,
    )
    if v is not None:
        rank = f.add(rank, f.leaf("col", for_each_head(v[..., None], blocks)[:, 0]))
    u_node = None if u is None else f.leaf("row", u.flatten())
    return Scores(rank, u_node, query.shape[1], _like(query))


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _like(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=x.dtype, device=x.device)  # `new_empty` would be mapped by vmap


def for_each_head(x: Tensor, blocks: int) -> Tensor:
    """The rows of `x`, `[..., m, d]`, as a matrix, repeated for the query heads that share them."""
    if heads(x) != blocks:
        x = x.reshape(heads(x), *x.shape[-2:]).repeat_interleave(blocks // max(heads(x), 1), 0)
    return x.flatten(0, -2)


def eligible(
    query: Tensor, like: Tensor, m: int, spans: Tensor | None, exclude_self: bool, backend: str
) -> tuple[Node, Grid]:
    """Which of its head's `m` keys each query may take, given spans whose ends both ascend."""
    blocks, s, device = heads(query), query.shape[-2], like.device
    shape = blocks * s, blocks * m
    if max(shape) > MAX_NODES:
        raise ValueError(f"a graph must have at most {MAX_NODES} rows and columns, got {shape}")
    grid = Grid(shape, like, backend)
    ragged = spans is not None or blocks > 1
    if not ragged and not exclude_self:
        return f.ONE, grid
    if spans is None:
        row = torch.arange(s, device=device)
        spans = torch.stack((row, torch.zeros_like(row), torch.full_like(row, m)))
    if blocks != 1:
        spans = (spans[:, None] + m * torch.arange(blocks, device=device)[:, None]).flatten(1)
    (row, first, last), position, keep = spans, torch.arange(shape[1], device=device), f.ONE
    if ragged:
        keep = f.within(position, first, last - first)
        queries = (torch.searchsorted(x, position, right=True) for x in (last, first))
        grid = grid._replace(reach=spans[1:], col_reach=torch.stack(tuple(queries)))
    if exclude_self:  # the range that starts after the row itself and wraps all the way round
        keep = f.mul(keep, f.within(position, row + 1, torch.full_like(row, -1)))
    return keep, grid


class Ranking(NamedTuple):
    """A job of `select` as formulas, with a row for each query that it scores."""

    keep: Node
    """1 for the eligible pairs."""
    rank: Node
    """What `select` orders them by."""
    value: Node
    grid: Grid
    work: int

    def take(self, rows: Tensor) -> "Ranking":
        keep, rank, value = map(f.taker(rows, None), self[:3])
        return Ranking(keep, rank, value, self.grid.take(rows), self.work)


def ranking(job: Selection, backend: str) -> Ranking:
    rank, u, work, like = score_formula(Lowered(*job[:6]))
    keep, grid = eligible(job.query, like, job.key.shape[-2], job.spans, job.exclude_self, backend)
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


def _mask_formula(job: Selection, mask: Tensor, like: Tensor) -> Node:
    (*lead, s, _), m = job.query.shape, job.key.shape[-2]
    if not mask.requires_grad:  # what was expanded is not copied
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    if mask.shape[-2] == 1:
        return f.leaf("col", cast(mask, like.dtype).expand(*lead, 1, m).flatten())
    mask = (cast(mask, like.dtype) if mask.is_floating_point() else mask).contiguous()
    starts, row_stride, key_stride = mask_layout(mask, job.query)
    cols = torch.arange(len(starts) * m, device=mask.device) * key_stride
    row = torch.arange(s, device=mask.device) if job.spans is None else job.spans[0]
    starts = starts - torch.arange(len(starts), device=mask.device) * (m * key_stride)
    return f.leaf("matrix", mask.flatten(), (starts[:, None] + row * row_stride).flatten(), cols)

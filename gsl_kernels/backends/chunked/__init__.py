"""The primitives in plain torch, a bounded chunk at a time, for devices that have no kernel."""

from collections.abc import Sequence
from math import inf, prod

import torch
from torch import Tensor

from ..contracts import Edges, EdgeSumJob, Selected, Selection, heads
from ..dtypes import accumulator
from ..weights import final_scores, with_weights
from .farthest import farthest_points
from .formula import sparse_dot, sparse_products, sweep
from .terms import CHUNK, TERMS, pair_values

__all__ = [
    "describe",
    "edge_pairs",
    "edge_sum",
    "farthest_points",
    "select",
    "sparse_products",
    "sweep",
]


def describe() -> str:
    return "plain torch in chunks, on any device"


def _matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2).to(accumulator(x.dtype)).contiguous()


def _ranks(job: Selection, query: Tensor, key: Tensor, rows: Tensor) -> Tensor:
    """`pair + v` of some consecutive queries against all the keys of their heads."""
    m, d = job.key.shape[-2:]
    if job.sparse is not None:
        own, step = slice(int(rows[0]), int(rows[-1]) + 1), 2048
        tiles = [sparse_dot(*job.sparse, own, slice(i, i + step)) for i in range(0, m, step)]
        return torch.cat(tiles, 1)
    first_key = rows // job.query.shape[-2] // (heads(job.query) // heads(job.key)) * m
    query, blocks = query[rows], []
    for cols in torch.arange(m, device=key.device).split(max(1, CHUNK // (len(query) * d + 1))):
        at = cols if heads(job.key) == 1 else first_key[:, None] + cols
        block = pair_values(job.pair, query[:, None], key[at], job.weight)
        blocks.append(block if job.key_bias is None else block + job.key_bias.reshape(-1)[at])
    return torch.cat(blocks, 1)


def select(job: Selection) -> Selected:
    lead, s, m = job.query.shape[:-2], job.query.shape[-2], job.key.shape[-2]
    query, key = _matrix(job.query), _matrix(job.key)
    cols = torch.arange(m, device=key.device)
    ranks = query.new_empty((len(query), job.k))
    indices = torch.empty_like(ranks, dtype=torch.int64)
    step = max(1, CHUNK // (4 * m))
    step = min(step, 128) if job.sparse else step
    for at in torch.arange(len(query), device=key.device).split(step):
        head, row = at // s, at % s
        rank = _ranks(job, query, key, at)
        eligible = torch.ones_like(rank, dtype=torch.bool)
        if job.spans is not None:
            row, first, last = job.spans[:, row]
            eligible &= (cols >= first[:, None]) & (cols < last[:, None])
        if job.exclude_self:
            eligible &= cols != row[:, None]
        if job.mask is not None:
            where = torch.unravel_index(head, lead) if lead else ()
            mask = job.mask.expand(*lead, -1, m)[(*where, row % job.mask.shape[-2])]
            eligible &= mask if mask.dtype == torch.bool else mask != -inf
            if mask.dtype != torch.bool:
                scale = job.scale if job.row_scale is None else job.row_scale.reshape(-1)[at, None]
                rank = scale * rank + mask.to(rank.dtype)
        # Best first, then the eligible first. Stable sorts leave ties to the lower index.
        order = rank.argsort(dim=1, descending=True, stable=True)
        order = order.gather(1, (~eligible).gather(1, order).argsort(dim=1, stable=True))
        order = order[:, : job.k]
        ranks[at] = rank.gather(1, order) + 0.0  # -0 becomes 0, as in the kernels
        indices[at] = order.masked_fill(~eligible.gather(1, order), -1)
    ranks, indices = ranks.view(*lead, s, job.k), indices.view(*lead, s, job.k)
    scaled = job.mask is not None and job.mask.is_floating_point()
    return with_weights(job, final_scores(job, ranks, indices < 0, scaled), indices)


def _edge_chunks(edges: Edges, key_shape: Sequence[int]) -> list[tuple[Tensor, ...]]:
    """Flat positions, rows and columns of the edges that are not padding."""
    col = edges.col.reshape(-1)
    at = (col >= 0).nonzero().squeeze(1)
    col = col[at]
    if edges.row is not None:
        row = edges.row[at]
    else:
        row = at // max(1, edges.col.shape[-1])
        rows_per_key_head = prod(edges.col.shape[:-1]) // max(1, prod(key_shape[:-2]))
        col = col + row // max(1, rows_per_key_head) * key_shape[-2]
    size = max(1, CHUNK // (key_shape[-1] + 1))
    return list(zip(at.split(size), row.split(size), col.split(size), strict=True))


def edge_pairs(
    pair: str, query: Tensor, key: Tensor, weight: Tensor | None, edges: Edges
) -> Tensor:
    chunks = _edge_chunks(edges, key.shape)
    query, key = _matrix(query), _matrix(key)
    out = query.new_zeros(edges.col.numel())
    for at, row, col in chunks:
        out[at] = pair_values(pair, query[row], key[col], weight)
    return out.view(edges.col.shape)


def edge_sum(job: EdgeSumJob) -> Tensor:
    source, weight = _matrix(job.source), job.weight.reshape(-1, 1)
    target = None if job.target is None else _matrix(job.target)
    out = source.new_zeros(job.shape)
    for at, row, col in _edge_chunks(job.edges, job.sides()[1]):
        to, origin = (col, row) if job.transpose else (row, col)
        terms = source[origin] if target is None else TERMS[job.term](target[to] - source[origin])
        out.view(-1, job.shape[-1]).index_add_(0, to, terms * weight[at])
    return out

"""A score and its eligible pairs as formulas, with heads laid along a block diagonal."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import accumulator, cast
from ..backends.base import heads
from ..scores import Lowered
from ..tiles import formula as f
from ..tiles.formula import Node
from ..tiles.sweep import Grid

MAX_NODES = 2**31 - 1


class Scores(NamedTuple):
    rank: Node
    """`pair + v`."""
    query_bias: Node | None


def score_formula(lowered: Lowered) -> Scores:
    """For a query and a key with the same leading dimensions."""
    dtype = accumulator(lowered.query.dtype)
    query = cast(lowered.query, dtype).flatten(0, -2)
    key = query if lowered.key is lowered.query else cast(lowered.key, dtype).flatten(0, -2)
    rank, u, v = (
        f.pair(lowered.pair, query, key, lowered.weight),
        lowered.query_bias,
        lowered.key_bias,
    )
    if v is not None:
        rank = f.add(rank, f.leaf("col", v.flatten()))
    return Scores(rank, None if u is None else f.leaf("row", u.flatten()))


def eligible(
    query: Tensor, m: int, spans: Tensor | None, exclude_self: bool, backend: str
) -> tuple[Node, Grid]:
    """Which of its head's `m` keys each query may take, given spans whose ends both ascend."""
    blocks, s, device = heads(query), query.shape[-2], query.device
    shape = blocks * s, blocks * m
    if max(shape) > MAX_NODES:
        raise ValueError(f"a graph must have at most {MAX_NODES} rows and columns, got {shape}")
    grid = Grid(shape, torch.empty(0, dtype=accumulator(query.dtype), device=device), backend)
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

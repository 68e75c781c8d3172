"""Scores on edges that the caller gives, as a job would score them."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.contracts import Edges, Selection, heads
from ..backends.dtypes import accumulator, cast
from ..backends.weights import final_scores
from . import checks
from .edges import edge_pairs
from .indices import checked_index
from .sparse import edge_products


class Given(NamedTuple):
    """The same e edges in each head. One that is repeated, or that its query may not see, is
    padding: its `col` is -1 and its value -inf."""

    row: Tensor
    """`[e]`: the query, among those that the job scores."""
    col: Tensor
    """`[..., e]`: the key, within its head."""
    values: Tensor
    """`[..., e]`."""
    codes: Tensor
    """`[e]`, ascending: `row·m + col` before any padding, or -1 if the query is not scored."""

    def across_heads(self, queries: int, key: Tensor) -> Edges:
        """As one list, between all heads' `queries` rows each and the rows of `[..., m, d]`."""
        return _across_heads(self.row, self.col, queries, key)


def _across_heads(row: Tensor, col: Tensor, queries: int, key: Tensor) -> Edges:
    if col.dim() == 1:
        return Edges(row, col)
    count = heads(col[..., None])
    head = torch.arange(count, device=col.device).view(*col.shape[:-1], 1)
    key_start = head // max(count // max(heads(key), 1), 1) * key.shape[-2]
    return Edges((row + head * queries).flatten(), (col + key_start).where(col >= 0, -1).flatten())


def score_given(
    job: Selection, name: str, edge_index: Tensor, n: int, rows: Tensor | None, backend: str
) -> Given:
    """Checks and scores the edges of the argument `name`. The job has `rows` of n queries."""
    (*lead, s, _), m = job.query.shape, job.key.shape[-2]
    checks.check_edge_index(edge_index, name, job.query.device)
    col = checked_index(edge_index[0], f"{name}[0]", 0, m, False)
    row = checked_index(edge_index[1], f"{name}[1]", 0, n, False)
    if rows is not None:
        row = rows.new_full((n,), -1).index_copy(0, rows, torch.arange(s, device=row.device))[row]
    codes = (row * m + col).clamp(min=-1)
    codes = (codes if s else codes[:0]).sort().values
    width = torch.sym_max(m, 1)
    row = codes.clamp(min=0) // width
    col = codes.clamp(min=0) - row * width

    eligible = (codes != torch.nn.functional.pad(codes, (1, 0), value=-1)[:-1]).expand(*lead, -1)
    own = row if job.spans is None else job.spans[0].index_select(0, row)
    if job.spans is not None:
        first, last = job.spans[1:].index_select(1, row)
        eligible = eligible & (col >= first) & (col < last)
    if job.exclude_self:
        eligible = eligible & (col != own)
    if job.groups is not None:
        eligible = eligible & (
            job.groups.index_select(0, row) != job.groups.index_select(0, col + s)
        )
    bias = None
    if job.mask is not None:
        at = (
            x if size > 1 else x * 0
            for x, size in zip((own, col), job.mask.shape[-2:], strict=True)
        )
        entries = job.mask[(..., *at)]
        bias = entries if entries.is_floating_point() else None
        eligible = eligible & (entries if bias is None else entries != -inf)
    col = col.where(eligible, -1)
    return Given(row, col, _values(job, row, col, bias, backend), codes)


def _values(job: Selection, row: Tensor, col: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    dtype, padding = accumulator(job.query.dtype), col < 0
    flat_row, flat_col = _across_heads(row, col, job.query.shape[-2], job.key)
    if job.sparse is not None:
        ranks = edge_products(*job.sparse, row, col, backend)
    elif job.pair == "none":
        ranks = job.query.new_zeros(flat_col.shape, dtype=dtype)
    else:
        query, key = job.query.flatten(0, -2), job.key.flatten(0, -2)
        ranks = edge_pairs(job.pair, query, key, job.weight, flat_row, flat_col, backend)
    if job.key_bias is not None:
        ranks = ranks + job.key_bias.flatten().index_select(0, flat_col.clamp(min=0))
    ranks = ranks.view(col.shape)

    # Each edge is now a query with one key.
    query_bias, row_scale = (
        None if x is None else x.index_select(-1, row) for x in (job.query_bias, job.row_scale)
    )
    if bias is not None:
        scale = job.scale if row_scale is None else row_scale
        ranks = scale * ranks.masked_fill(padding, 0) + cast(bias, dtype)
    single = job._replace(query_bias=query_bias, row_scale=row_scale)
    return final_scores(single, ranks[..., None], padding[..., None], bias is not None).squeeze(-1)

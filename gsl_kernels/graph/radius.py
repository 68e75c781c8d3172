"""The thresholded l2 graph of a point cloud, whose edges a k-d tree finds."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..backends import cpu
from ..backends.csr import offsets
from ..formula.nodes import Node
from ..formula.sweep import Grid
from . import listing
from .base import Graph
from .implicit import ImplicitGraph
from .listing import Term
from .stored import StoredGraph
from .streamed import PAIRS_PER_EDGE, StreamedGraph, is_traced

MAX_DIM = 15
"""With more features a tree seldom skips enough to repay building it."""
FEW_POINTS = 256
"""Nor does it for fewer queries than this, or for fewer keys in a graph, except to list them."""
MOST_WORK = 0.7
"""The tiles are quicker if a search scores more than this share of the keys, plus a few."""
STORED_SHARE = 0.06
"""Up to this share of the pairs, edges that are listed once beat the tiles."""
STORED_PER_POINT = 64
"""Past the fixed budget a cloud may store this many edges a point, as `topk` does for k = 64."""
PART_PER_POINT = 16
"""A streamed graph lists at least this many edges a point at once, to repay building the tree."""


def searched(
    term: Term, grid: Grid, level: Node, heads: int, exclude_self: bool, store: bool | None
) -> Graph | None:
    """The graph of a thresholded score, if that is l2 on the CPU and a search beats the tiles.

    Args:
        level: The threshold, as a number or a leaf with one for each row.
        heads: The blocks that leading dimensions made.
        exclude_self: As in `threshold_graph`.
        store: As in `threshold_graph`.
    """
    if term.value.op != "l2" or not grid.like.is_cpu or grid.backend not in ("auto", "cpu"):
        return None
    (n, m), (query, key) = grid.shape, term.value.data
    if is_traced(query, key, *level.data) or key.shape[1] > MAX_DIM:
        return None
    if any(unpack_dual(x).tangent is not None for x in (query, key)):  # the tiles refuse it by name
        return None
    pairs = n * m if grid.reach is None else int((grid.reach[1] - grid.reach[0]).sum())
    if store:
        pays = pairs > 0 and (pairs >= FEW_POINTS * m or n >= m)
    else:
        pays = pairs >= FEW_POINTS * max(n, m, 1)
    if not pays:
        return None
    rows = torch.arange(n, device=key.device)
    own_key = rows if heads == 1 else rows + rows // (n // heads) * ((m - n) // heads)
    reach = rows.new_tensor([[0], [m]]).expand(2, n) if grid.reach is None else grid.reach
    spans = torch.cat((own_key[None], reach))
    levels = level.data[0] if level.data else grid.like.new_tensor(level.number).expand(n)
    job = cpu.Within(query, key, levels, spans, exclude_self)

    budget = max(listing.STORED_EDGES, STORED_PER_POINT * max(n, m))
    room = {True: pairs, None: int(STORED_SHARE * pairs), False: 0}[store]
    found = cpu.within(job, min(room, budget), MOST_WORK * pairs / n + FEW_POINTS)
    if found is None:
        return None
    counts, entries = found
    if entries is not None and store is not False:
        return listing.stored(term, grid, *entries)
    ptr = offsets(counts)
    list_rows, edges = partial(_list_rows, term, grid, job, ptr), int(ptr[-1])
    if store:
        return list_rows(0, n)
    if edges * PAIRS_PER_EDGE > pairs:
        return None
    step = max(listing.STORED_EDGES, PART_PER_POINT * max(n, m))
    starts = torch.searchsorted(ptr, ptr.new_tensor(range(0, edges or 1, step))).tolist()
    parts = tuple(partial(list_rows, *rows) for rows in pairwise(sorted({*starts, n})))
    learns = query.requires_grad or key.requires_grad
    implicit = ImplicitGraph((term,), grid)
    return StreamedGraph(parts, edges, implicit, learns, whole=partial(list_rows, 0, n))


def _list_rows(
    term: Term, grid: Grid, job: cpu.Within, ptr: Tensor, start: int, stop: int
) -> StoredGraph:
    """The edges of the rows from `start` to `stop`. `ptr` is the running count of edges."""
    rows = slice(start, stop)
    job = job._replace(query=job.query[rows], level=job.level[rows], spans=job.spans[:, rows])
    found: Any = cpu.within(job, int(ptr[stop] - ptr[start]), first_row=start)
    return listing.stored(term, grid, *found[1])

"""Each row's largest entries of an implicit graph, in memory that is linear in n + m.

Those of a thresholded score are its best keys, which `select` finds. For any other formula a sweep
writes out a band of rows at a time, and `select` reads the band as its mask.
"""

from collections.abc import Iterator
from functools import reduce
from math import inf

import torch
from torch import Tensor

from ..backends import cpu, resolve
from ..backends.contracts import Selection
from ..backends.csr import sparse_sides
from ..backends.opcodes import PAIRS
from ..formula import matrix
from ..formula import nodes as f
from ..formula.nodes import Node
from ..formula.sweep import Grid, sweep
from ..primitives.indices import stack_spans
from ..primitives.registration import refuse_export
from ..primitives.select import run_selection
from .listing import Term, list_entries, on_edges

Entries = tuple[Tensor, Tensor, Tensor]

BAND = 2**21
"""The entries of a band: few enough to stay in the processor's cache."""
MIN_ROWS = 64
"""A band has at least this many rows, so that the threads' lanes are full."""


def _bands(widths: Tensor, m: int) -> Iterator[tuple[int, int, int]]:
    """Ranges of rows, each with the width of its widest."""
    n, start = len(widths), 0
    size = max(BAND, MIN_ROWS * max(n, m))  # each band also costs time linear in n + m
    while start < n:
        widest = widths[start:].cummax(0).values
        rows = int((widest * torch.arange(1, n - start + 1, device=widths.device) <= size).sum())
        rows -= rows % MIN_ROWS if start + rows < n else 0
        yield start, start + rows, int(widest[rows - 1])
        start += rows


def _factors(node: Node) -> list[Node]:
    """The nodes whose product is `node`, down to a depth that a score's own formula reaches."""
    factors = [node]
    for _ in range(2):
        factors = [arg for x in factors for arg in (x.args if x.op == "mul" else (x,))]
    return factors


def _listed(col: Tensor, values: Tensor, start: int = 0) -> Entries:
    """From tables of the rows from `start` on, in which a negative column is none."""
    col, order = col.sort()
    row, place = (col >= 0).nonzero(as_tuple=True)
    return row + start, col[row, place], values.gather(1, order)[row, place]


def _by_score(term: Term, grid: Grid, k: int) -> Entries | None:
    """The entries, if the term is a pair above a level for each row, within ranges of columns.

    Only on the CPU back end do `select` and the tiles give a pair the same bits.
    """
    (keep, pair), reach = term, grid.reach
    if pair.op not in PAIRS or grid.caches or resolve(grid.backend, grid.like.device) is not cpu:
        return None
    ranges = [x for x in _factors(keep) if x.op == "within"]
    cuts = [x for x in _factors(keep) if x.op != "within"]
    if any(
        x.op != "above" or x.args[0] is not pair or x.args[1].op not in ("number", "row")
        for x in cuts
    ):
        return None
    if 0 in grid.shape or (reach is not None and bool((reach[0].diff() < 0).any())):
        return None
    rows = torch.arange(grid.shape[0])
    if pair.op == "sparse_dot":
        sides = sparse_sides(pair.data, pair.number)
        job = Selection("none", sides[0].featureless(), sides[1].featureless(), sparse=sides)
    else:
        job = Selection(pair.op, *pair.data)
    spans = None if reach is None else stack_spans(rows, *reach)
    values, col, _ = run_selection(job._replace(spans=spans, k=k + len(ranges)), grid.backend)

    edges = rows.repeat_interleave(col.shape[1]), col.flatten().clamp_min(0), values.flatten()
    above, inside = (
        on_edges(reduce(f.mul, masks, f.ONE), grid, *edges).reshape(col.shape) != 0
        for masks in (cuts, ranges)
    )
    above &= col >= 0
    kept = above & inside
    if col.shape[1] < grid.shape[1] and bool((above[:, -1] & (kept.sum(1) < k)).any()):
        return None  # the ranges left out more than each row's own column
    return _listed(col.masked_fill(~kept | (kept.cumsum(1) > k), -1), values)


@torch.no_grad()
def largest_entries(term: Term, grid: Grid, k: int) -> Entries:
    """Rows, columns and values of each row's `k` largest entries, by row and then by column."""
    refuse_export("listing the edges of an implicit graph")
    (n, m), reach = grid.shape, grid.reach
    k = min(k, max(m if reach is None or not n else int((reach[1] - reach[0]).max()), 1))
    return _by_score(term, grid, k) or _by_bands(term, grid, k)


def _by_bands(term: Term, grid: Grid, k: int) -> Entries:
    (n, m), (keep, value) = grid.shape, term
    number = torch.arange(n + 1, device=grid.like.device)
    row, zeros = number[:-1], torch.zeros_like(number[:-1])
    reach = torch.stack((zeros, zeros + m)) if grid.reach is None else grid.reach
    first, widths = reach[0], (reach[1] - reach[0]).clamp_min(0)
    rank = f.add(f.mul(keep, value), f.mul(f.add(f.ONE, keep, -1), f.number(-inf)))

    found, missing = [(row[:0], row[:0], grid.like.new_empty(0))], zeros.clone()
    for start, stop, width in _bands(widths, m):
        if not width:
            continue
        rows, size = slice(start, stop), stop - start
        outputs = matrix.listing(rank, grid, (number - start).clamp_(0, size) * width)
        reached = grid._replace(reach=reach * ((row >= start) & (row < stop)))
        band, counts = sweep([outputs, Node("count", (keep,))], reached)
        spans = None if grid.reach is None else torch.stack((row[:size], zeros[rows], widths[rows]))
        sides = band.new_empty(size, 0), band.new_empty(width, 0)
        job = Selection("none", *sides, mask=band.view(size, width), spans=spans, k=k)
        values, col, _ = run_selection(job, grid.backend)
        missing[rows] = counts[rows].clamp_max(k) - (col >= 0).sum(1)
        found.append(_listed(col.where(col < 0, col + first[rows, None]), values, start))
    row, col, values = map(torch.cat, zip(*found, strict=True))
    if not bool(missing.any()):
        return row, col, values

    # A mask of -inf excludes a key, so entries of that weight are still to be found.
    lowest = f.mul(keep, f.add(f.ONE, f.above(value, f.number(-inf)), -1))
    rest = list_entries(Term(lowest, value), grid, missing)
    row, col, values = map(torch.cat, zip((row, col, values), rest, strict=True))
    order = (row * m + col).argsort()
    return row[order], col[order], values[order]

"""Each row's largest entries of an implicit graph, in memory that is linear in n + m.

A sweep writes out a band of rows, and `select` reads the band as its mask.
"""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from ..backends.contracts import Selection
from ..formula import matrix
from ..formula import nodes as f
from ..formula.nodes import Node
from ..formula.sweep import Grid, sweep
from ..primitives.registration import refuse_export
from ..primitives.select import run_selection
from .listing import Term, list_entries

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


@torch.no_grad()
def largest_entries(term: Term, grid: Grid, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, columns and values of each row's `k` largest entries, by row and then by column."""
    refuse_export("listing the edges of an implicit graph")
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
        col, order = col.sort()
        own, place = (col >= 0).nonzero(as_tuple=True)
        missing[rows] = counts[rows].clamp_max(min(k, m)) - (col >= 0).sum(1)
        col, values = col + first[rows, None], values.gather(1, order)
        found.append((own + start, col[own, place], values[own, place]))
    row, col, values = map(torch.cat, zip(*found, strict=True))
    if not bool(missing.any()):
        return row, col, values

    # A mask of -inf excludes a key, so entries of that weight are still to be found.
    lowest = f.mul(keep, f.add(f.ONE, f.above(value, f.number(-inf)), -1))
    rest = list_entries(Term(lowest, value), grid, missing)
    row, col, values = map(torch.cat, zip((row, col, values), rest, strict=True))
    order = (row * m + col).argsort()
    return row[order], col[order], values[order]

"""A list of edges that nearly fills its rows' ranges of columns, as a formula that reads them."""

import torch
from torch import Tensor

from ..backends.csr import offsets
from ..formula import nodes as f
from ..formula.matrix import MAX_CACHED
from ..formula.nodes import Node
from ..formula.sweep import Grid

MIN_EDGES = 2**15
"""Fewer edges are multiplied in less time than a sweep takes to start."""
PAIRS_PER_EDGE = 3
"""An edge costs at least as much as this many pairs of a tile."""
_STRIP = 64


def _visited_pairs(grid: Grid) -> int:
    """About how many pairs a sweep visits: each strip of rows covers all of their ranges."""
    assert grid.reach is not None
    strips = torch.nn.functional.pad(grid.reach, (0, -grid.shape[0] % _STRIP)).view(2, -1, _STRIP)
    first, last = strips.unbind()
    empty = first >= last
    widths = last.masked_fill(empty, 0).amax(1) - first.masked_fill(empty, grid.shape[1]).amin(1)
    return _STRIP * int(widths.clamp_min(0).sum())


def as_tiles(row: Tensor, col: Tensor, weight: Tensor, grid: Grid) -> tuple[Node, Grid] | None:
    """The formula of some constant edges and its grid, if tiles multiply quicker than they do."""
    n, m = grid.shape
    if len(row) < MIN_EDGES:
        return None
    last = row.new_zeros(n).scatter_reduce_(0, row, col + 1, "amax")
    first = last.scatter_reduce(0, row, col, "amin")
    grid = grid._replace(reach=torch.stack((first, last))).take(torch.arange(n, device=row.device))
    if max(map(_visited_pairs, (grid, grid.T))) > min(PAIRS_PER_EDGE * len(row), MAX_CACHED):
        return None
    ptr, cols = offsets(last - first), torch.arange(m, device=row.device)
    starts = ptr[:-1] - first
    values = weight.new_zeros(int(ptr[-1]))
    values.scatter_add_(0, starts.index_select(0, row).add_(col), weight)
    return f.mul(f.within(cols, first, last - first), f.leaf("matrix", values, starts, cols)), grid

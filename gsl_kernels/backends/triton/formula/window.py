"""Which pairs a Triton program works on: a *band* of rows, one *window* of columns at a time."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..csr import Extent, extent, search
from ..launch import Index


class Band(NamedTuple):
    """A program's rows. Those past the last repeat it, and reach no column."""

    rows: Any
    first: Any
    last: Any
    low: Any
    """The first column of the program's first window; a multiple of the window's width."""
    high: Any
    stride: Any


class Window(NamedTuple):
    """One tile of a band. Columns past the last repeat it."""

    rows: Any
    cols: Any
    start: Any
    """The first column."""
    live: Any
    """`[rows, cols]`: the pairs that count. Also the shape of the tile."""
    active: Any
    """The rows that have such a pair."""
    zero: Any
    """A scalar of the formula's dtype."""
    stage: Any
    """The program's own memory for one tile."""


@triton.jit
def band_of(reach: tl.tensor, n: Index, m: Index, ROWS: tl.constexpr, COLS: tl.constexpr) -> Band:
    """The programs along axis 1 of the grid take turns at the same rows' windows."""
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(own, n - 1)
    if reach is None:
        first, last = tl.zeros_like(rows), tl.zeros_like(rows) + m
    else:
        first = tl.maximum(tl.load(reach + rows), 0)
        last = tl.minimum(tl.load(reach + n + rows), m)
    reaching = (own < n) & (first < last)
    first, last = tl.where(reaching, first, m), tl.where(reaching, last, 0)
    low = (tl.min(first) // COLS + tl.program_id(1)) * COLS
    return Band(rows, first, last, low, tl.max(last), tl.num_programs(1) * COLS)


@triton.jit
def window_of(band: Band, start: Index, m: Index, stage: tl.tensor, COLS: tl.constexpr) -> Window:
    start += tl.zeros((), tl.int64)
    places = tl.arange(0, COLS)
    first, last = (band.first - start).to(tl.int32), (band.last - start).to(tl.int32)
    live = (places[None, :] >= first[:, None]) & (places[None, :] < last[:, None])
    active = (first < COLS) & (last > 0)
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    stage += program * (band.rows.shape[0] * COLS)
    cols = tl.minimum(start + places, m - 1)
    return Window(band.rows, cols, start, live, active, tl.zeros((), stage.dtype.element_ty), stage)


@triton.jit
def edges_in(window: Window, ptr: tl.tensor, col: tl.tensor) -> Extent:
    """The edges that lie in the window."""
    edges = extent(ptr, window.rows, window.active)
    first = search(col, edges, window.start)
    last = search(col, edges, window.start + window.cols.shape[0])
    return Extent(first, last, tl.max(last - first))

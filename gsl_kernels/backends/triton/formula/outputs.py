"""The opcodes that add a tile's share to a result.

Each takes the window, the step's args, the result, then its operands.

Shares are added atomically, so that any number of results, of any width, hold no registers between
tiles. Unless programs share rows, all the shares of an element come from one thread, in order.
"""

import triton
import triton.language as tl

from ..best import entry
from ..csr import Panel, Rows, extent, panel_lines
from ..edges import edge_terms
from ..pairs import load_features
from .entries import mul
from .window import Window, edges_in


@triton.jit
def _add_row_sums(out: tl.tensor, tile: tl.tensor, wanted: tl.tensor) -> None:
    tl.atomic_add(out, tl.sum(tile, 1).to(out.dtype.element_ty), mask=wanted, sem="relaxed")


@triton.jit
def total(window: Window, a: tl.tensor, b: tl.tensor, out: tl.tensor) -> None:
    _add_row_sums(out + window.rows, tl.where(window.live, mul(window, a, b), 0), window.active)


@triton.jit
def count(window: Window, a: tl.tensor, out: tl.tensor) -> None:
    _add_row_sums(out + window.rows, (window.live & (a != 0)).to(tl.int32), window.active)


@triton.jit
def _stage(window: Window, a: tl.tensor) -> None:
    """Puts a tile in memory, by column: no thread can index another's registers."""
    ROWS: tl.constexpr = a.shape[0]
    at = tl.arange(0, ROWS)[:, None] + ROWS * tl.arange(0, a.shape[1])[None, :]
    tl.debug_barrier()
    tl.store(window.stage + at, a)
    tl.debug_barrier()


@triton.jit
def _staged_sum(
    window: Window,
    x: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    d: tl.tensor,
    TERM: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """`[rows, DEPTH]`: features from `start` of the terms, weighted by the staged tile."""
    ROWS: tl.constexpr = window.rows.shape[0]
    last = tl.max(window.cols)
    targets = own + window.rows[:, None] * d
    sums = tl.zeros((ROWS, LANES, DEPTH), window.zero.dtype)
    for done in range(0, (last - window.start + 1).to(tl.int32), LANES):
        places = done + tl.arange(0, LANES)[None, :]
        a = tl.load(window.stage + tl.arange(0, ROWS)[:, None] + ROWS * places)
        sources = x + tl.minimum(window.start + places, last) * d
        sums += edge_terms(a, a != 0, sources, targets, start, d, TERM, DEPTH)
    return tl.sum(sums, 1)


@triton.jit
def product(
    window: Window,
    a: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    own: tl.tensor,
    d: tl.tensor,
    TERM: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    a = tl.where(window.live, a, 0)
    MATRIX: tl.constexpr = TERM == "copy" and a.dtype == tl.float32
    if not MATRIX:
        _stage(window, a)
    for start in range(0, d, DEPTH):
        if MATRIX:
            values = load_features(x + window.cols * d, start, d, DEPTH, tl.float32)
            sums = tl.dot(a, values, input_precision="ieee")
            if tl.max((sums != sums).to(tl.int32)) != 0:  # perhaps 0·∞, which must count as 0
                _stage(window, a)
                sums = _staged_sum(window, x, own, start, d, TERM, DEPTH, LANES)
        else:
            sums = _staged_sum(window, x, own, start, d, TERM, DEPTH, LANES)
        features = start + tl.arange(0, DEPTH)[None, :]
        wanted = window.active[:, None] & (features < d)
        tl.atomic_add(out + window.rows[:, None] * d + features, sums, mask=wanted, sem="relaxed")


@triton.jit
def sparse_copy(window: Window, a: tl.tensor, out: tl.tensor, query: Rows, panel: Panel) -> None:
    COLS: tl.constexpr = window.cols.shape[0]
    a = tl.where(window.live, a, 0)
    first, last, longest = extent(query.ptr, window.rows, window.active)
    for place in range(longest):
        live = first + place < last
        feature = tl.load(query.col + first + place, mask=live, other=0)
        keys = panel_lines(panel, window.start // COLS, feature, live, COLS)
        _add_row_sums(out + first + place, mul(window, a, keys), live)


@triton.jit
def sample(
    window: Window, a: tl.tensor, out: tl.tensor, ptr: tl.tensor, cols: tl.tensor, order: tl.tensor
) -> None:
    a = tl.where(window.live, a, 0)
    first, last, longest = edges_in(window, ptr, cols)
    for done in range(longest):
        at, live = (first + done)[:, None], (first + done < last)[:, None]
        place = (tl.load(cols + at, mask=live, other=0) - window.start).to(tl.int32)
        tl.store(out + tl.load(order + at, mask=live, other=0), entry(a, place), mask=live)


@triton.jit
def values(
    window: Window, a: tl.tensor, b: tl.tensor, out: tl.tensor, ptr: tl.tensor, cursor: tl.tensor
) -> None:
    """`cursor` is where each row's next entry goes. Programs must not share rows."""
    keep = window.live & (a != 0)
    ones = keep.to(tl.int32)
    first = tl.load(cursor + window.rows)
    at = first[:, None] + (tl.cumsum(ones, 1) - ones)
    tl.store(out + at, b, mask=keep & (at < tl.load(ptr + window.rows + 1)[:, None]))
    tl.debug_barrier()
    tl.store(cursor + window.rows, first + tl.sum(ones, 1), mask=window.active)
    tl.debug_barrier()


@triton.jit
def columns(
    window: Window, a: tl.tensor, out: tl.tensor, ptr: tl.tensor, cursor: tl.tensor
) -> None:
    values(window, a, window.cols[None, :], out, ptr, cursor)

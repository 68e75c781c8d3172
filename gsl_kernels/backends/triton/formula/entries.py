"""The opcodes that give a tile, or a row, column or entry that broadcasts to one.

Each is named after its opcode, and takes the window, the step's args, then its operands.
"""

import triton
import triton.language as tl

from ..csr import Panel, Rows, panel_products
from ..pairs import add_pairs, multiply_rows
from .window import Window, edges_in


@triton.jit
def number(window: Window, value: tl.tensor) -> tl.tensor:
    return tl.full((1, 1), value, window.zero.dtype)


@triton.jit
def row(window: Window, v: tl.tensor) -> tl.tensor:
    return tl.load(v + window.rows[:, None])


@triton.jit
def col(window: Window, v: tl.tensor) -> tl.tensor:
    return tl.load(v + window.cols[None, :])


@triton.jit
def pair(
    window: Window,
    query: tl.tensor,
    key: tl.tensor,
    weight: tl.tensor,
    d: tl.tensor,
    PAIR: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(window.live.shape, window.zero.dtype)
    queries, keys = query + window.rows * d, key + window.cols * d
    return add_pairs(total, queries, keys, weight, d, PAIR, DEPTH, EVEN)


@triton.jit
def dot(
    window: Window,
    query: tl.tensor,
    columns: tl.tensor,
    pitch: tl.tensor,
    d: tl.tensor,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """`pair` as a matrix product. `columns` is the keys transposed, and padded to whole tiles."""
    COLS: tl.constexpr = window.cols.shape[0]
    keys = columns + window.start // COLS * COLS + tl.arange(0, COLS)
    return multiply_rows(query + window.rows * d, keys, pitch.to(tl.int64), d, DEPTH, EVEN)


@triton.jit
def sparse_dot(window: Window, query: Rows, panel: Panel) -> tl.tensor:
    COLS: tl.constexpr = window.cols.shape[0]
    return panel_products(query, window.rows, panel, window.start // COLS, COLS)


@triton.jit
def edges(
    window: Window, weight: tl.tensor, ptr: tl.tensor, cols: tl.tensor, order: tl.tensor
) -> tl.tensor:
    first, last, longest = edges_in(window, ptr, cols)
    total = tl.zeros(window.live.shape, window.zero.dtype)
    places = tl.arange(0, window.cols.shape[0])[None, :]
    for done in range(longest):
        at, live = first + done, first + done < last
        place = (tl.load(cols + at, mask=live, other=0) - window.start).to(tl.int32)
        value = tl.load(weight + tl.load(order + at, mask=live, other=0), mask=live, other=0.0)
        total += tl.where(places == place[:, None], value[:, None], 0)
    return total


@triton.jit
def matrix(
    window: Window, flat: tl.tensor, rows: tl.tensor, cols: tl.tensor, size: tl.tensor
) -> tl.tensor:
    at = row(window, rows) + col(window, cols)
    inside = (at >= 0) & (at < tl.full((), size, tl.int64))
    value = tl.load(flat + at, mask=inside, other=0)
    if flat.dtype.element_ty == tl.int1:
        value = value != 0
    return value.to(window.zero.dtype)


@triton.jit
def add(window: Window, a: tl.tensor, b: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return a + number(window, factor) * b


@triton.jit
def mul(window: Window, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a == 0) | (b == 0), 0, a * b)


@triton.jit
def exp(window: Window, a: tl.tensor) -> tl.tensor:
    return tl.exp(a)


@triton.jit
def above(window: Window, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a <= b, window.zero, 1)


@triton.jit
def kept(window: Window, a: tl.tensor, b: tl.tensor, level: tl.tensor) -> tl.tensor:
    x = a.to(tl.uint32) + b.to(tl.uint32)
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return tl.where((x ^ (x >> 16)) >= tl.full((), level, tl.int64).to(tl.uint32), 1, window.zero)


@triton.jit
def within(window: Window, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.where(a.to(tl.uint32) - b.to(tl.uint32) < c.to(tl.uint32), 1, window.zero)

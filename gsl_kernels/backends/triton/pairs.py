"""Exact pair scores. A score's bits depend on its two rows alone, never on its place in a tile.

A kernel takes `DEPTH` features in a step. `EVEN` says that they divide `d`, which saves masks.
"""

import triton
import triton.language as tl

from .launch import INTERPRETED


@triton.jit
def load_features(
    rows: tl.tensor,
    start: tl.tensor,
    d: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    EVEN: tl.constexpr = False,
) -> tl.tensor:
    """`[..., DEPTH]`: features from `start` of the rows that `rows` points to; 0 past `d`."""
    features = start + tl.arange(0, DEPTH)
    pointers = tl.expand_dims(rows, -1) + features
    x = tl.load(pointers) if EVEN else tl.load(pointers, mask=features < d, other=0.0)
    return x.to(DTYPE)


@triton.jit
def store_features(
    rows: tl.tensor, x: tl.tensor, live: tl.tensor, start: tl.tensor, d: tl.tensor
) -> None:
    """Writes `[rows, depth]` features from `start`, rounded to the nearest of the rows' dtype."""
    if INTERPRETED and rows.dtype.element_ty == tl.bfloat16:  # the interpreter would truncate
        bits = x.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True)
        x = tl.where(x == x, nearest, x)
    features = start + tl.arange(0, x.shape[1])[None, :]
    tl.store(rows[:, None] + features, x, mask=live[:, None] & (features < d))


@triton.jit
def add_pairs(
    total: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    weight: tl.tensor,
    d: tl.tensor,
    PAIR: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """`total + pair(query, key)`, for pointers to rows that broadcast to the shape of `total`.

    Given two vectors of pointers and a matrix `total`, it pairs every query with every key.
    """
    if PAIR != "none":
        if len(keys.shape) < len(total.shape):
            queries, keys = queries[:, None], keys[None, :]
        parts = tl.expand_dims(tl.zeros_like(total), -1) + tl.zeros((DEPTH,), total.dtype)
        for start in range(0, d, DEPTH):
            a = load_features(queries, start, d, DEPTH, total.dtype, EVEN)
            b = load_features(keys, start, d, DEPTH, total.dtype, EVEN)
            if PAIR == "l2":
                a, b = a - b, a - b
            if PAIR == "l1":
                features = start + tl.arange(0, DEPTH)
                a, b = tl.abs(a - b), tl.load(weight + features, mask=features < d, other=0.0)
            parts = tl.fma(tl.broadcast(a, parts)[0], tl.broadcast(b, parts)[0], parts)
        total = total - tl.sum(parts, -1) if PAIR == "l2" else total + tl.sum(parts, -1)
    return total


@triton.jit
def multiply_rows(
    queries: tl.tensor,
    columns: tl.tensor,
    pitch: tl.tensor,
    d: tl.tensor,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """`[queries, keys]`: float32 inner products, with the keys as columns of a `[d, pitch]` matrix.

    Triton stages both tiles in shared memory as they lie. With a key's features side by side,
    sixteen lanes of a warp would read the same four banks.
    """
    total = tl.zeros((queries.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, d, DEPTH):
        a = load_features(queries, start, d, DEPTH, tl.float32, EVEN)
        b = tl.load(columns[None, :] + (start + tl.arange(0, DEPTH))[:, None] * pitch)
        if INTERPRETED:  # NumPy's order of summation depends on the place: round it away
            wide = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64)
            total = (total + wide).to(tl.float32)
        else:
            total = tl.dot(a, b, total, input_precision="ieee")  # not TF32
    return total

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
    ALL_PAIRS: tl.constexpr = len(keys.shape) < len(total.shape)
    if ALL_PAIRS and PAIR == "dot" and total.dtype == tl.float32 and DEPTH >= 16:
        for start in range(0, d, DEPTH):
            a = load_features(queries, start, d, DEPTH, tl.float32, EVEN)
            b = load_features(keys, start, d, DEPTH, tl.float32, EVEN)
            if INTERPRETED:  # NumPy's order of summation depends on the place: round it away
                wide = tl.dot(a.to(tl.float64), tl.trans(b).to(tl.float64), out_dtype=tl.float64)
                total = (total + wide).to(tl.float32)
            else:
                total = tl.dot(a, tl.trans(b), total, input_precision="ieee")  # not TF32
    elif PAIR != "none":
        if ALL_PAIRS:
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

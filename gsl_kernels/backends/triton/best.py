"""Keeps each query's best keys as a sorted list in registers, and writes them as results.

An entry is an *order* and a key's index. The order is an integer that sorts as the rank does,
with NaN on top and an empty entry below -inf.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .job import Job, Queries, Tensors, locate, scale_of
from .launch import Index, Size, kernel

NO_KEY = tl.constexpr(2**31 - 1)


class Lists(NamedTuple):
    """Unsorted entries in memory, `[slots, capacity]`, which `merge` turns into results."""

    orders: Any
    cols: Any

    @classmethod
    def new(cls, job: Job, slots: int, capacity: int) -> "Lists":
        order = torch.int64 if job.tensors.scores.dtype == torch.float64 else torch.int32
        return cls(job.scratch(order, slots, capacity), job.scratch(torch.int32, slots, capacity))


@triton.jit
def empty_order(DTYPE: tl.constexpr) -> tl.tensor:
    """For ranks, or orders, of this dtype."""
    if DTYPE.primitive_bitwidth == 64:
        order = tl.full((), -(2**63), tl.int64)
    else:
        order = tl.full((), -(2**31), tl.int32)
    return order


@triton.jit
def to_order(rank: tl.tensor) -> tl.tensor:
    empty = empty_order(rank.dtype)
    bits = rank.to(empty.dtype, bitcast=True)
    magnitude = bits & ~empty  # which makes the two zeros tie
    return tl.where(rank != rank, ~empty, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def from_order(order: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    return tl.where(order < 0, -order | empty_order(FLOAT), order).to(FLOAT, bitcast=True)


@triton.jit
def beats(order: tl.tensor, col: tl.tensor, other: tl.tensor, other_col: tl.tensor) -> tl.tensor:
    return (order > other) | ((order == other) & (col < other_col))


@triton.jit
def entry(x: tl.tensor, place: tl.tensor) -> tl.tensor:
    """`[rows, 1]`: one column of a tile."""
    return tl.sum(tl.where(tl.arange(0, x.shape[1]) == place, x, 0), 1, keep_dims=True)


@triton.jit
def insert(
    best: tl.tensor, best_cols: tl.tensor, orders: tl.tensor, cols: tl.tensor, k: Size
) -> tuple[tl.tensor, tl.tensor]:
    """Merges a tile of entries into the lists, of which the first `k` places count."""
    empty = empty_order(best.dtype)
    hit = beats(orders, cols, entry(best, k - 1), entry(best_cols, k - 1)) & (orders != empty)
    orders = tl.where(hit, orders, empty)
    places = tl.broadcast_to(tl.arange(0, best.shape[1])[None, :], best.shape)
    before = tl.maximum(places - 1, 0)
    # Inserting the best hit first needs at most k steps, in whatever order the keys come.
    for _ in range(tl.minimum(tl.max(tl.sum(hit.to(tl.int32), 1)), k)):
        top = tl.max(orders, 1, keep_dims=True)
        top_col = tl.min(tl.where(orders == top, cols, NO_KEY), 1, keep_dims=True)
        orders = tl.where(cols == top_col, empty, orders)
        left, left_cols = tl.gather(best, before, 1), tl.gather(best_cols, before, 1)
        stays = beats(best, best_cols, top, top_col)
        lands = (places == 0) | beats(left, left_cols, top, top_col)
        best = tl.where(stays, best, tl.where(lands, top, left))
        best_cols = tl.where(stays, best_cols, tl.where(lands, top_col, left_cols))
    return best, best_cols


@triton.jit
def store_results(
    job: Tensors,
    queries: Queries,
    active: tl.tensor,
    best: tl.tensor,
    best_cols: tl.tensor,
    done: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    slope: tl.tensor,
) -> None:
    """Writes the lists from place `done` of the active queries' results."""
    FLOAT: tl.constexpr = job.scores.dtype.element_ty
    places = done + tl.arange(0, best.shape[1])[None, :]
    real = (best != empty_order(FLOAT)) & (places < k)
    z = from_order(best, FLOAT)
    factor = scale_of(job, queries, scale)
    bias = tl.zeros((best.shape[0], 1), FLOAT)
    if job.query_bias is not None:
        bias = tl.load(job.query_bias + queries.at)[:, None]
    if job.mask is None:  # noqa: SIM114 (Triton evaluates both sides of `or`)
        z = factor * (z + bias)
    elif job.mask.dtype.element_ty == tl.int1:
        z = factor * (z + bias)
    else:
        z += factor * bias
    leak = tl.full((), slope, FLOAT)
    values = tl.where(z < 0, tl.where(leak == 0, 0, leak * z), z)
    values = tl.where(real, values, -float("inf"))

    at, wanted = queries.at[:, None] * k + places, active[:, None] & (places < k)
    tl.store(job.scores + at, values, mask=wanted)
    tl.store(job.indices + at, tl.where(real, best_cols, -1), mask=wanted)
    if job.weights is not None:
        top = entry(values, 0)
        powers = tl.exp(values - top)
        weights = powers / tl.sum(powers, 1, keep_dims=True)
        tl.store(job.weights + at, tl.where(real & (top != -float("inf")), weights, 0), mask=wanted)


@kernel
def merge_kernel(
    job: Tensors,
    lists: Lists,
    counts: tl.tensor,
    capacity: Size,
    filled: Size,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    k: Size,
    scale: tl.float64,
    slope: tl.float64,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    queries = locate(None, start, padded, s, m, ROWS)
    length = tl.zeros((ROWS,), tl.int32) + filled
    if counts is not None:
        count = tl.load(counts + queries.local)
        length = tl.where(count > capacity, filled, count)
    length = tl.where(queries.live, length, 0)

    empty = empty_order(job.scores.dtype.element_ty)
    best, best_cols = tl.zeros((ROWS, KEPT), empty.dtype) + empty, tl.zeros((ROWS, KEPT), tl.int32)
    for first in range(0, tl.max(length), COLS):
        places = first + tl.arange(0, COLS)[None, :]
        at, held = queries.local[:, None] * capacity + places, places < length[:, None]
        orders = tl.load(lists.orders + at, mask=held, other=empty)
        cols = tl.load(lists.cols + at, mask=held, other=0)
        best, best_cols = insert(best, best_cols, orders, cols, k)
    store_results(job, queries, queries.live, best, best_cols, 0, k, scale, slope)


def merge(job: Job, chunk: range, lists: Lists, filled: int, counts: Any = None) -> None:
    """Sorts each query's list into its results.

    A list holds `counts` entries, or `filled` where that is None or above the capacity.
    """
    args = {"lists": lists, "counts": counts, "capacity": lists.cols.shape[1], "filled": filled}
    job.launch(merge_kernel, chunk, job.tuning.merge, **args)

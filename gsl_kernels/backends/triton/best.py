"""Keeps each query's best keys as a sorted list in registers, and writes them as results.

An entry is an *order* and a key's index. The order is an integer that sorts as the rank does,
with NaN on top and an empty entry below -inf.
"""

import triton
import triton.language as tl

from .edges import sum_runs
from .job import Queries, Tensors, scale_of
from .launch import Size
from .masks import Mask, read_mask
from .pairs import store_features

NO_KEY = tl.constexpr(2**31 - 1)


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
def orders_of(
    job: Tensors,
    mask: Mask,
    queries: Queries,
    pairs: tl.tensor,
    cols: tl.tensor,
    keys: tl.tensor,
    allowed: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """The orders of a tile of pair scores; empty where not `allowed`, or masked.

    `cols` numbers the keys within their head, and `keys` over all heads. A greater pair score never
    gives a lesser order, so bounds on the one give bounds on the other.
    """
    ranks = pairs
    if job.key_bias is not None:
        ranks += tl.load(job.key_bias + keys)
    if mask is not None:
        allowed, bias = read_mask(mask, queries.head, queries.origin[:, None], cols, allowed)
        if mask.entries.dtype.element_ty != tl.int1:
            ranks = scale_of(job, queries, scale) * ranks + bias.to(ranks.dtype)
    return tl.where(allowed, to_order(ranks), empty_order(ranks.dtype))


@triton.jit
def kth_largest(orders: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Of each row, by bisection."""
    BITS: tl.constexpr = orders.dtype.primitive_bitwidth
    found = tl.zeros((orders.shape[0],), orders.dtype) + empty_order(orders.dtype)
    for bit in range(BITS):
        trial = found + (tl.full((), 1, orders.dtype) << (BITS - 1 - bit))
        found = tl.where(tl.sum((orders >= trial[:, None]).to(tl.int32), 1) >= k, trial, found)
    return found


@triton.jit
def empty_lists(
    ROWS: tl.constexpr, KEPT: tl.constexpr, FLOAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    empty = empty_order(FLOAT)
    return tl.zeros((ROWS, KEPT), empty.dtype) + empty, tl.zeros((ROWS, KEPT), tl.int32)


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
    mask: Mask,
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
    if mask is None:  # noqa: SIM114 (Triton evaluates both sides of `or`)
        z = factor * (z + bias)
    elif mask.entries.dtype.element_ty == tl.int1:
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


@triton.jit
def store_output(
    job: Tensors,
    queries: Queries,
    active: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    value_group: tl.tensor,
    value_d: tl.tensor,
    PLACES: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
) -> None:
    """After `store_results`, writes attention's output if the job has one."""
    if job.out is not None:
        tl.debug_barrier()  # the results come back from the cache, in the layout that sums need
        rows = job.value + queries.head // value_group * m * value_d
        first, length = queries.at * k, tl.where(active, k, 0)
        for start in range(0, value_d, VALUE_DEPTH):
            total = sum_runs(
                job.weights,
                job.indices,
                first,
                length,
                rows,
                rows,
                m,
                start,
                value_d,
                "copy",
                PLACES,
                VALUE_DEPTH,
            )
            store_features(job.out + queries.at * value_d, total, active, start, value_d)

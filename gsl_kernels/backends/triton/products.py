"""The product route: cuBLAS makes a bounded tile of inner products, and one kernel sifts it.

It serves what the fp16 screen cannot: float64, a k above 128, and few rows of many features. The
tile only bounds the scores, since cuBLAS may round equal rows differently and l2 cancels in it.
For each query, `sift_kernel`

1. takes a threshold from bins of lower bounds, which at least k eligible keys reach;
2. lists the keys whose upper bounds reach it;
3. scores those exactly, and keeps the best k.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dtypes import cast
from ..weights import final_scores
from .best import (
    empty_lists,
    empty_order,
    from_order,
    insert,
    kth_largest,
    orders_of,
    store_output,
    store_results,
    to_order,
)
from .finish import score_listed
from .job import MAX_KEPT, Job, Queries, Tensors, eligible, key_range, locate
from .launch import Index, Kernel, Size, cdiv, power_of_two
from .masks import Mask


class Products(NamedTuple):
    tile: Any  # [queries of the chunk, m]; later their candidates' ranks
    cols: Any  # the same shape: their candidates
    query_norms: Any  # [heads, s]
    key_norms: Any  # [key heads, m]


class Rounding(NamedTuple):
    """A pair score is within `relative·size + absolute` of its estimate. See `_bound`."""

    relative: Any
    absolute: Any


@triton.jit
def _bound(
    job: Tensors,
    mask: Mask,
    products: Products,
    rounding: Rounding,
    queries: Queries,
    rows: tl.tensor,
    cols: tl.tensor,
    m: Size,
    group: Index,
    exclude_self: Size,
    scale: tl.tensor,
    PAIR: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    """Upper bounds on the orders of some keys, or with a `SIGN` of -1 lower ones."""
    allowed = eligible(queries, cols, exclude_self) & queries.live[:, None]
    keys = queries.head // group * m + tl.minimum(cols, m - 1)
    estimate = tl.load(products.tile + rows + cols, mask=allowed, other=0.0)
    a, b = tl.load(products.query_norms + queries.at)[:, None], tl.load(products.key_norms + keys)
    if PAIR == "l2":
        estimate, size = 2 * estimate - a * a - b * b, (a + b) * (a + b)
    else:
        lost = tl.sqrt(rounding.absolute)  # to squares that underflow
        size = (a + lost) * (b + lost)
    pairs = estimate + SIGN * (size * rounding.relative + rounding.absolute)
    pairs += pairs * 0  # an overflow bounds nothing, and NaN ranks first
    orders = orders_of(job, mask, queries, pairs, cols, keys, allowed, scale)
    if SIGN < 0:
        empty = empty_order(orders.dtype)
        orders = tl.where(orders == ~empty, empty, orders)
    return orders


@triton.jit
def _listed_orders(ranks: tl.tensor, places: tl.tensor, count: tl.tensor) -> tl.tensor:
    orders = to_order(tl.load(ranks + places, mask=places < count, other=0.0))
    return tl.where(places < count, orders, empty_order(orders.dtype))


@triton.jit
def _count_from(
    ranks: tl.tensor, count: tl.tensor, least: tl.tensor, BINS: tl.constexpr
) -> tl.tensor:
    """`[rows, 1]`: how many of the listed ranks have an order of at least `least`."""
    found = tl.zeros((count.shape[0], BINS), tl.int32)
    for first in range(0, tl.max(count), BINS):
        places = first + tl.arange(0, BINS)[None, :]
        found += ((_listed_orders(ranks, places, count) >= least) & (places < count)).to(tl.int32)
    return tl.sum(found, 1, keep_dims=True)


@triton.jit
def _store_unsorted(
    job: Tensors,
    queries: Queries,
    ranks: tl.tensor,
    cols: tl.tensor,
    count: tl.tensor,
    k: Size,
    BINS: tl.constexpr,
) -> None:
    """Writes the best k of each list, still in the order of their keys, and then padding."""
    empty = empty_order(ranks.dtype.element_ty)
    BITS: tl.constexpr = empty.dtype.primitive_bitwidth
    kth = tl.zeros(count.shape, empty.dtype) + empty
    for bit in range(BITS):
        trial = kth + (tl.full((), 1, empty.dtype) << (BITS - 1 - bit))
        kth = tl.where(_count_from(ranks, count, trial, BINS) >= k, trial, kth)
    ties = k - tl.where(kth == ~empty, 0, _count_from(ranks, count, kth + 1, BINS))
    results, done = queries.at[:, None] * k, tl.zeros_like(count)
    for first in range(0, tl.max(count), BINS):
        places = first + tl.arange(0, BINS)[None, :]
        orders = _listed_orders(ranks, places, count)
        tied = ((orders == kth) & (places < count)).to(tl.int32)
        kept = (orders > kth) | ((tied != 0) & (tl.cumsum(tied, 1) <= ties))
        at = results + done + tl.cumsum(kept.to(tl.int32), 1) - 1
        tl.store(job.scores + at, from_order(orders, ranks.dtype.element_ty), mask=kept)
        tl.store(job.indices + at, tl.load(cols + places, mask=kept, other=0), mask=kept)
        ties -= tl.sum(tied, 1, keep_dims=True)
        done += tl.sum(kept.to(tl.int32), 1, keep_dims=True)
    for first in range(tl.min(done), k, BINS):
        places = first + tl.arange(0, BINS)[None, :]
        padding = queries.live[:, None] & (places >= done) & (places < k)
        tl.store(job.scores + results + places, -float("inf"), mask=padding)
        tl.store(job.indices + results + places, -1, mask=padding)


@Kernel
def sift_kernel(
    job: Tensors,
    mask: Mask,
    products: Products,
    first_query: Index,
    parts: Size,
    relative: tl.float64,
    absolute: tl.float64,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    d: tl.tensor,
    k: Size,
    group: Index,
    value_group: Index,
    value_d: tl.tensor,
    exclude_self: Size,
    scale: tl.float64,
    slope: tl.float64,
    PAIR: tl.constexpr,
    KEPT: tl.constexpr,
    SORTS: tl.constexpr,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    PLACES: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
) -> None:
    FLOAT: tl.constexpr = job.scores.dtype.element_ty
    queries, empty = locate(job.spans, start, padded, s, m, ROWS), empty_order(FLOAT)
    rounding = Rounding(tl.full((), relative, FLOAT), tl.full((), absolute, FLOAT))
    rows, bins = (queries.at - first_query)[:, None] * m, tl.arange(0, BINS)[None, :]
    low, high = key_range(queries, queries.live, m)
    # If k needs more bins than fit, each of several parts of the keys vouches for its share.
    threshold = tl.zeros((ROWS,), empty.dtype) + ~empty
    for part in range(parts):
        largest = tl.zeros((ROWS, BINS), empty.dtype) + empty
        for step in range(part, tl.cdiv(high - low, BINS), parts):
            lower = _bound(
                *(job, mask, products, rounding, queries, rows, low + step * BINS + bins),
                *(m, group, exclude_self, scale),
                PAIR,
                -1,
            )
            largest = tl.maximum(largest, lower)
        threshold = tl.minimum(threshold, kth_largest(largest, tl.cdiv(k, parts)))

    count = tl.zeros((ROWS, 1), tl.int32)
    for first in range(low, high, BINS):
        upper = _bound(
            *(job, mask, products, rounding, queries, rows, first + bins),
            *(m, group, exclude_self, scale),
            PAIR,
            1,
        )
        hit = ((upper >= threshold[:, None]) & (upper != empty)).to(tl.int32)
        to = products.cols + rows + count + tl.cumsum(hit, 1) - 1
        tl.store(to, tl.broadcast_to(first + bins, hit.shape), mask=hit != 0)
        count += tl.sum(hit, 1, keep_dims=True)
    tl.debug_barrier()

    best, best_cols = empty_lists(ROWS, KEPT, FLOAT)
    for first in range(0, tl.max(count), COLS):
        places = first + tl.arange(0, COLS)[None, :]
        cols = tl.load(products.cols + rows + places, mask=places < count, other=0)
        orders = score_listed(
            job, mask, queries, cols, places < count, m, d, group, scale, PAIR, DEPTH, EVEN
        )
        if SORTS:
            best, best_cols = insert(best, best_cols, orders, cols, k)
        else:
            tl.store(products.tile + rows + places, from_order(orders, FLOAT), mask=places < count)
    if SORTS:
        store_results(job, mask, queries, queries.live, best, best_cols, 0, k, scale, slope)
        store_output(job, queries, queries.live, m, k, value_group, value_d, PLACES, VALUE_DEPTH)
    else:
        tl.debug_barrier()
        _store_unsorted(job, queries, products.tile + rows, products.cols + rows, count, k, BINS)


def _rounding(dtype: torch.dtype, d: int) -> Rounding:
    """Twice what the product, the norms and the exact score can lose together."""
    info = torch.finfo(dtype)
    relative = (2 * d + 16) * info.eps
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        relative = 2 * relative + 2.0**-8
    return Rounding(relative, 8 * d * info.tiny)


def _chunks(job: Job, query: Tensor, key: Tensor, size: int) -> Iterator[tuple[Any, ...]]:
    """Slots, the first one's flat row, and both sides of their product: `size` queries at most."""
    group, s, padded = job.args["group"], job.s, job.args["padded"]
    if key_heads := size // (group * s):
        for head in range(0, job.key_heads, key_heads):
            stop = min(head + key_heads, job.key_heads)
            slots = range(head * group * padded, stop * group * padded)
            yield slots, head * group * s, query[head:stop], key[head:stop]
        return
    for head in range(job.heads):
        own, keys = query.view(-1, 1, s, job.d)[head], key[head // group, None]
        for i in range(0, s, size):
            slots = range(head * padded + i, head * padded + min(i + size, padded))
            yield slots, head * s + i, own[:, i : i + size], keys


def sift_products(job: Job) -> None:
    dtype, tile = job.tensors.scores.dtype, job.tuning.sift.narrowed(job.d)
    job.tile_by(tile.rows)
    query, key = (cast(x, dtype).view(job.key_heads, -1, job.d) for x in job.tensors[:2])
    size = max(job.tuning.workspace // (job.m * (dtype.itemsize + 4) * tile.rows), 1) * tile.rows
    pairs = min(size, job.heads * job.s) * job.m
    norms = (torch.linalg.vector_norm(x, dim=-1) for x in (query, key))
    products = Products(job.scratch(dtype, pairs), job.scratch(torch.int32, pairs), *norms)
    bins = min(max(power_of_two(4 * job.k), 512), 4096 // dtype.itemsize)
    job.args |= _rounding(dtype, job.d)._asdict()
    job.args |= {"products": products, "BINS": bins, "parts": cdiv(2 * job.k, bins)}
    for slots, first, queries, keys in _chunks(job, query, key, size):
        shape = *queries.shape[:2], job.m
        out = products.tile[: shape[0] * shape[1] * job.m].view(shape)
        torch.bmm(queries, keys.mT, out=out)  # with `out`, autocast leaves it alone
        job.launch(sift_kernel, slots, tile, first_query=first, SORTS=job.k <= MAX_KEPT)
    if job.k > MAX_KEPT:
        ranks, order = job.tensors.scores.sort(descending=True, stable=True)
        indices, mask = job.tensors.indices.gather(-1, order), job.selection.mask
        scaled = mask is not None and mask.is_floating_point()
        scores = final_scores(job.selection, ranks, indices < 0, scaled)
        job.tensors = job.tensors._replace(scores=scores, indices=indices)

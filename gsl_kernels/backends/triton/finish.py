"""From a screen's marks to results, in one kernel: list the keys, score them, sort and attend."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .best import empty_lists, insert, orders_of, store_output, store_results
from .job import Job, Queries, Tensors, eligible, locate
from .launch import Index, Kernel, Size
from .masks import Mask
from .overflow import Queue, enqueue
from .pairs import add_pairs


class Hits(NamedTuple):
    """The marks that each of the programs which share a query's keys has made."""

    words: Any  # [slots, capacity, splits]: first key << 32 | a bit for each key from it on
    counts: Any  # [slots, splits], which go on counting past the capacity


@triton.jit
def score_listed(
    job: Tensors,
    mask: Mask,
    queries: Queries,
    cols: tl.tensor,
    allowed: tl.tensor,
    m: Size,
    d: tl.tensor,
    group: Index,
    scale: tl.tensor,
    PAIR: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """The exact orders of `[rows, cols]` keys, each row its own."""
    keys = queries.head // group * m + tl.where(allowed, cols, 0)
    query_rows = (job.query + queries.at * d)[:, None]
    pairs = tl.zeros(cols.shape, job.scores.dtype.element_ty)
    pairs = add_pairs(pairs, query_rows, job.key + keys * d, None, d, PAIR, DEPTH, EVEN)
    return orders_of(job, mask, queries, pairs, cols, keys, allowed, scale)


@triton.jit
def _count_bits(x: tl.tensor) -> tl.tensor:
    x -= x >> 1 & 0x55555555
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _nth_marked(
    first_cols: tl.tensor, bits: tl.tensor, before: tl.tensor, nth: tl.tensor
) -> tl.tensor:
    """The keys of the `nth` marks of each row's words, given how many marks are before each."""
    word = tl.zeros_like(nth)
    for level in tl.static_range(1, 10):
        if bits.shape[1] >> level:
            trial = word + (bits.shape[1] >> level)
            word = tl.where(tl.gather(before, trial, 1) <= nth, trial, word)
    nth -= tl.gather(before, word, 1)
    cols, bits = tl.gather(first_cols, word, 1), tl.gather(bits, word, 1)
    for level in tl.static_range(5):
        below = _count_bits(bits & ((1 << (16 >> level)) - 1))
        passed = below <= nth
        cols += tl.where(passed, 16 >> level, 0)
        bits = tl.where(passed, bits >> (16 >> level), bits)
        nth -= tl.where(passed, below, 0)
    return cols


@Kernel.compiled_with({"maxnreg": 168})  # twelve warps fit, and ptxas does not spill to fit more
def finish_kernel(
    job: Tensors,
    mask: Mask,
    hits: Hits,
    queue: Queue,
    capacity: Size,
    hit_splits: Size,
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
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    PLACES: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
) -> None:
    queries = locate(job.spans, start, padded, s, m, ROWS)
    counts = hits.counts + queries.local[:, None] * hit_splits
    longest = tl.zeros((ROWS,), tl.int32)
    for first in range(0, hit_splits, COLS):
        splits = tl.minimum(first + tl.arange(0, COLS)[None, :], hit_splits - 1)
        longest = tl.maximum(longest, tl.max(tl.load(counts + splits), 1))
    enqueue(queue, queries, queries.live & (longest > capacity), start, padded)
    active = queries.live & (longest <= capacity)

    lists = hits.words + queries.local[:, None] * capacity * hit_splits
    best, best_cols = empty_lists(ROWS, KEPT, tl.float32)
    for first in range(0, tl.max(tl.where(active, longest, 0)) * hit_splits, 2 * COLS):
        places = first + tl.arange(0, 2 * COLS)[None, :]
        held = active[:, None] & (places // hit_splits < tl.load(counts + places % hit_splits))
        words = tl.load(lists + places, mask=held, other=0)
        first_cols, bits = (words >> 32).to(tl.int32), words.to(tl.uint32)
        marks = _count_bits(bits)
        before, total = tl.cumsum(marks, 1) - marks, tl.sum(marks, 1, keep_dims=True)
        for done in range(0, tl.max(total), COLS):
            nth = tl.broadcast_to(done + tl.arange(0, COLS)[None, :], (ROWS, COLS))
            cols = _nth_marked(first_cols, bits, before, nth)
            allowed = (nth < total) & eligible(queries, cols, exclude_self)
            orders = score_listed(
                job, mask, queries, cols, allowed, m, d, group, scale, PAIR, DEPTH, EVEN
            )
            best, best_cols = insert(best, best_cols, orders, cols, k)
    store_results(job, mask, queries, active, best, best_cols, 0, k, scale, slope)
    store_output(job, queries, active, m, k, value_group, value_d, PLACES, VALUE_DEPTH)


def finish(job: Job, chunk: range, hits: Hits, queue: Queue) -> None:
    """Writes the results of the queries whose marks fit their lists, and queues the others."""
    tile, (_, capacity, splits) = job.tuning.finish.narrowed(job.d), hits.words.shape
    job.launch(
        finish_kernel, chunk, tile, hits=hits, queue=queue, capacity=capacity, hit_splits=splits
    )

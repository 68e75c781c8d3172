"""The two-pass screen: tensor cores find candidates, and only those are scored exactly.

1. `bins_kernel` spreads a sample of the keys over bins, and keeps each bin's largest lower bound.
2. `threshold_kernel` takes the k-th largest. At least k eligible keys rank that high.
3. `hits_kernel` marks every key whose upper bound reaches it, so none of the best k is missed.
4. `expand_kernel` lists the marked keys, and `rescore_kernel` scores them.
5. A query with more than its list holds goes through the exact scan. That is always
   launched and mostly exits at once, so the host waits for nothing.
6. `merge_kernel` sorts each list into the results.
"""

from math import sqrt
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contracts import Selection
from .best import Lists, from_order, merge, to_order
from .job import MAX_KEPT, Job, Queries, Tensors, eligible, key_range, locate, within
from .launch import INTERPRETED, Index, Size, cdiv, kernel, power_of_two, round_up
from .operands import EXTRA, MAX_FEATURES, Operands, bytes_per_slot, prepare_keys, prepare_queries
from .pairs import add_pairs
from .scan import scan, tile_of
from .tuning import Tile


class Hits(NamedTuple):
    """What each program of `hits_kernel` found for each of its queries."""

    words: Any  # [slots, splits, capacity]: first key << 32 | a bit for each key from it on
    counts: Any  # [slots, splits], which go on counting past the capacity


@triton.jit
def _load_rows(
    base: tl.tensor, rows: tl.tensor, width: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    return tl.load(base + rows[:, None] * width + tl.arange(0, DEPTH)[None, :])


@triton.jit
def _bounds(
    operands: Operands,
    slots: tl.tensor,
    queries: tl.tensor,
    extras: tl.tensor,
    base: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """`[slots, keys]`, for the rows `base + keys` of the key operands.

    `queries` is the slots' first step of features, which may be the `WHOLE` of them.
    """
    DEPTH: tl.constexpr = queries.shape[1]
    key_extras = _load_rows(operands.key_extras + base * EXTRA, keys, EXTRA, EXTRA)
    if INTERPRETED:  # the interpreter multiplies bf16's bits as integers
        extras, key_extras = extras.to(tl.float32), key_extras.to(tl.float32)
    total = tl.dot(extras, tl.trans(key_extras))
    if WHOLE:
        b = _load_rows(operands.keys + base * DEPTH, keys, DEPTH, DEPTH)
        total = tl.dot(queries, tl.trans(b), total)
    else:
        for start in range(0, width, DEPTH):
            a = _load_rows(operands.queries + start, slots, width, DEPTH)
            b = _load_rows(operands.keys + base * width + start, keys, width, DEPTH)
            total = tl.dot(a, tl.trans(b), total)
    return total


@triton.jit
def _tiles(
    job: Tensors, queries: Queries, m: tl.tensor, keys_per_tile: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """This program's first tile, and one past the last that any of its queries sees."""
    if job.spans is None:
        low, high = 0, m
    else:
        low, high = key_range(queries, queries.live, m)
    return low // keys_per_tile + tl.program_id(1), tl.cdiv(high, keys_per_tile)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """A 16-bit hash of `x`."""
    x = x.to(tl.uint32) * 0x2C1B3C6D
    return (((x ^ (x >> 15)) * 0x297A2D39) >> 16).to(tl.int32)


@kernel
def bins_kernel(
    job: Tensors,
    operands: Operands,
    bins: tl.tensor,
    stride: Size,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    key_rows: Index,
    width: tl.tensor,
    group: Index,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    queries = locate(job.spans, start, padded, s, m, ROWS)
    features = _load_rows(operands.queries, queries.local, width, DEPTH)
    extras = _load_rows(operands.query_extras + EXTRA, queries.local, 2 * EXTRA, EXTRA)
    first_key, places = queries.head // group * key_rows, tl.arange(0, COLS)
    first_tile, last_tile = _tiles(job, queries, m, COLS * stride)
    largest = tl.full((ROWS, COLS), -float("inf"), tl.float32)
    for tile in range(first_tile, last_tile, tl.num_programs(1)):
        # One key from each run of `stride`. Which key, and its bin, must follow no pattern that
        # the data could share.
        runs = tile * COLS + ((places + _scramble(tl.cast(tile, tl.int32))) & (COLS - 1))
        cols = tl.minimum(runs * stride + ((_scramble(runs) * stride) >> 16), m)
        skipped = tile * COLS * stride
        base, keys = first_key + skipped, cols - skipped
        lower = _bounds(operands, queries.local, features, extras, base, keys, width, WHOLE)
        if job.spans is not None:
            lower = tl.where(within(queries, cols[None, :]), lower, -float("inf"))
        largest = tl.maximum(largest, lower)
    at = (queries.local * tl.num_programs(1) + tl.program_id(1)) * COLS
    tl.store(bins + at[:, None] + places[None, :], largest)


@kernel
def threshold_kernel(
    bins: tl.tensor,
    thresholds: tl.tensor,
    counts: tl.tensor,
    length: Size,
    k: Size,
    exclude_self: Size,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    largest = tl.full((ROWS, COLS), -float("inf"), tl.float32)
    for first in range(0, length, COLS):
        places = first + tl.arange(0, COLS)[None, :]
        at = slots[:, None] * length + places
        largest = tl.maximum(largest, tl.load(bins + at, mask=places < length, other=-float("inf")))
    # Bisect for the k-th largest, or the next, as one bin may hold the query's own row.
    orders = to_order(largest)
    found = tl.full((ROWS,), -(2**31), tl.int32)
    for bit in range(32):
        trial = found + (tl.full((), 1, tl.int32) << (31 - bit))
        enough = tl.sum((orders >= trial[:, None]).to(tl.int32), 1) >= k + exclude_self
        found = tl.where(enough, trial, found)
    tl.store(thresholds + slots, from_order(found, tl.float32))
    tl.store(counts + slots, 0)


@triton.jit
def _bits_below(count: tl.tensor) -> tl.tensor:
    count = tl.minimum(tl.maximum(count, 0), 32).to(tl.int64)
    return ((1 << count) - 1).to(tl.int32)


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns of `[rows, 4, n]`."""
    return tl.split(tl.reshape(x, (x.shape[0], 4, x.shape[2] // 2, 2)))


@triton.jit
def _pack(flags: tl.tensor) -> tl.tensor:
    """`[rows, 4]`: words whose bit 2a + b is column 8a + 2t + b, from 64 or 128 columns.

    Sixteen bits at a time are joined as floats, which have twice the integers' throughput.
    """
    ROWS: tl.constexpr = flags.shape[0]
    even, odd = tl.split(tl.reshape(flags.to(tl.float32), (ROWS, flags.shape[1] // 8, 4, 2)))
    x = tl.permute(tl.fma(odd, tl.full(odd.shape, 2, tl.float32), even), (0, 2, 1))
    for level in tl.static_range(1, 4):
        even, odd = _halves(x)
        x = tl.fma(odd, tl.full(odd.shape, 1 << (1 << level), tl.float32), even)
    x = x.to(tl.int32)
    if flags.shape[1] == 128:
        even, odd = _halves(x)
        x = odd << 16 | even
    return tl.reshape(x, (ROWS, 4))


@triton.jit
def _store_in_place(pointers: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    """`tl.store`, without first passing all three through shared memory to coalesce them."""
    if INTERPRETED:
        tl.store(pointers, words, mask=mask)
    else:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b64 [$1], $2; mov.b32 $0, 0; }",
            "=r,l,l,r",
            [pointers.to(tl.int64), words, mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@kernel
def hits_kernel(
    job: Tensors,
    operands: Operands,
    thresholds: tl.tensor,
    hits: Hits,
    capacity: Size,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    key_rows: Index,
    width: tl.tensor,
    group: Index,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # In a tensor-core tile, four threads share a row, and thread t has columns 8a + 2t + b. Keys
    # are loaded in the order that gives each thread consecutive ones, so it packs its comparisons
    # into a word without a shuffle. The program owns its lists, so it needs no atomics either.
    BITS: tl.constexpr = COLS // 4
    columns, threads = tl.arange(0, COLS), tl.arange(0, 4)[None, :]
    order = (columns >> 1 & 3) * BITS + (columns >> 3) * 2 + (columns & 1)

    queries = locate(job.spans, start, padded, s, m, ROWS)
    features = _load_rows(operands.queries, queries.local, width, DEPTH)
    extras = _load_rows(operands.query_extras, queries.local, 2 * EXTRA, EXTRA)
    threshold = tl.load(thresholds + queries.local, mask=queries.live, other=float("inf"))
    first_key = queries.head // group * key_rows
    first_tile, last_tile = _tiles(job, queries, m, COLS)
    own = queries.local * tl.num_programs(1) + tl.program_id(1)
    lists = hits.words + own[:, None] * capacity
    count = tl.zeros((ROWS, 1), tl.int32)
    for tile in range(first_tile, last_tile, tl.num_programs(1)):
        base = first_key + tile * COLS
        upper = _bounds(operands, queries.local, features, extras, base, order, width, WHOLE)
        bits = _pack(upper >= threshold[:, None])
        cols = tile * COLS + threads * BITS
        if job.spans is not None:
            bits &= _bits_below(queries.last[:, None] - cols)
            bits &= ~_bits_below(queries.first[:, None] - cols)
        # Nibble t of this sum counts the threads before t that have a hit, and nibble 4 all four.
        before = tl.sum(tl.where(bits != 0, 0x11110 << (4 * threads), 0), 1, keep_dims=True)
        place = count + (before >> (4 * threads) & 15)
        word = cols.to(tl.int64) << 32 | bits.to(tl.uint32).to(tl.int64)
        _store_in_place(lists + place, word, (bits != 0) & (place < capacity))
        count += before >> 16 & 15
    tl.store(hits.counts + own[:, None], count)


@kernel
def expand_kernel(
    job: Tensors,
    hits: Hits,
    lists: Lists,
    counts: tl.tensor,
    capacity: Size,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    exclude_self: Size,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    queries = locate(job.spans, start, padded, s, m, ROWS)
    own = queries.local * tl.num_programs(1) + tl.program_id(1)
    length = tl.load(hits.counts + own)
    tl.atomic_add(counts + queries.local, capacity + 1, mask=length > capacity, sem="relaxed")
    length = tl.where(length > capacity, 0, length)
    counters = tl.broadcast_to((counts + queries.local)[:, None], (ROWS, COLS))
    for first in range(0, tl.max(length), COLS):
        places = first + tl.arange(0, COLS)[None, :]
        at = own[:, None] * capacity + places
        words = tl.load(hits.words + at, mask=places < length[:, None], other=0)
        bits, first_cols = words & 0xFFFFFFFF, (words >> 32).to(tl.int32)
        while tl.max(bits) != 0:
            lowest = bits & -bits
            bits -= lowest
            cols = first_cols + (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            wanted = (lowest != 0) & eligible(queries, cols, exclude_self)
            # The list's order varies from run to run; what `merge` makes of it does not.
            place = tl.atomic_add(counters, 1, mask=wanted, sem="relaxed")
            to = lists.cols + queries.local[:, None] * capacity + place
            tl.store(to, cols, mask=wanted & (place < capacity))


@kernel
def rescore_kernel(
    job: Tensors,
    lists: Lists,
    counts: tl.tensor,
    capacity: Size,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    d: tl.tensor,
    group: Index,
    PAIR: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    queries = locate(None, start, padded, s, m, ROWS)
    length = tl.load(counts + queries.local)
    length = tl.where(length > capacity, 0, length)
    query_rows = (job.query + queries.at * d)[:, None]
    for first in range(0, tl.max(length), COLS):
        places = first + tl.arange(0, COLS)[None, :]
        at, held = queries.local[:, None] * capacity + places, places < length[:, None]
        keys = queries.head // group * m + tl.load(lists.cols + at, mask=held, other=0)
        ranks = tl.zeros((ROWS, COLS), tl.float32)
        ranks = add_pairs(ranks, query_rows, job.key + keys * d, None, d, PAIR, DEPTH, EVEN)
        if job.key_bias is not None:
            ranks += tl.load(job.key_bias + keys)
        tl.store(lists.orders + at, to_order(ranks), mask=held)


def can_screen(selection: Selection) -> bool:
    """Whether tensor cores can bound these ranks."""
    query = selection.query
    bounded = selection.pair in ("dot", "l2") and selection.mask is None
    fits = 0 < query.shape[-1] <= MAX_FEATURES and selection.k <= MAX_KEPT
    return bounded and fits and query.dtype != torch.float64


def _multiply(job: Job, function: Any, chunk: range, tile: Tile, splits: int) -> None:
    """Launches either pass. Queries stay in shared memory if one step holds them whole."""
    width = job.args["width"]
    whole = width <= tile.depth
    tile = tile._replace(depth=width) if whole else tile._replace(depth=64, stages=3)
    job.launch(function, chunk, tile, splits, WHOLE=whole)


class Screen:
    """The sizes and scratch memory that a job's chunks share."""

    def __init__(self, job: Job) -> None:
        self.job, tuning = job, job.tuning
        job.tile_by(max(tuning.bins.rows, tuning.hits.rows))
        wanted = job.k + job.selection.exclude_self
        # Sampling one key in r shortens the first pass r times, and leaves about k·r candidates.
        # The limits keep the lists of a whole wave within the workspace.
        cheapest = round(sqrt(job.m / (tuning.sample_cost * wanted)))
        self.stride = max(1, min(cheapest, 8, 192 // job.k))
        self.capacity = round_up(max(tuning.spare_candidates, 4 * job.k * self.stride), 16)
        self.bin_count = max(power_of_two(4 * job.k), 2 * tuning.bins.cols)
        self.bin_splits = max(job.splits(tuning.bins.rows), cdiv(4 * job.k, tuning.bins.cols))
        self.hit_splits = job.splits(tuning.hits.rows)
        bins = self.bin_splits * tuning.bins.cols
        own = 4 * bins + 8 * (self.capacity + 1) * (self.hit_splits + 1)
        self.size = size = job.chunk_size(own + bytes_per_slot(job))

        prepare_keys(job, size)
        words = job.scratch(torch.int64, size, self.hit_splits, self.capacity)
        self.lists = Lists.new(job, size, self.capacity)
        self.counts = job.scratch(torch.int32, size)
        job.args |= {
            "bins": job.scratch(torch.float32, size, bins),
            "length": bins,
            "thresholds": job.scratch(torch.float32, size),
            "hits": Hits(words, job.scratch(torch.int32, size, self.hit_splits)),
            "lists": self.lists,
            "counts": self.counts,
            "capacity": self.capacity,
            "stride": self.stride,
        }

    def find_candidates(self, chunk: range) -> Tensor:
        """Fills the lists, and returns how many candidates each query has, or more than fit."""
        job, tuning = self.job, self.job.tuning
        prepare_queries(job, chunk)
        _multiply(job, bins_kernel, chunk, tuning.bins, self.bin_splits)
        job.launch(threshold_kernel, chunk, tuning.threshold._replace(cols=self.bin_count))
        _multiply(job, hits_kernel, chunk, tuning.hits, self.hit_splits)
        job.launch(expand_kernel, chunk, tuning.expand, self.hit_splits)
        job.launch(rescore_kernel, chunk, tuning.rescore.narrowed(job.d))
        return self.counts


def screen_in_two_passes(job: Job) -> None:
    screen = Screen(job)
    # Few queries overflow their lists, so the exact scan shares each one's keys among many
    # programs. Programs with nothing to do cost time too, so there are at most 16 waves of them.
    affordable = 32 * job.tuning.processors * tile_of(job).rows // screen.size
    splits = max(1, min(screen.capacity // job.k, job.m // job.tuning.split_keys, affordable, 16))
    for chunk in job.chunks(screen.size):
        counts = screen.find_candidates(chunk)
        scan(job, chunk, screen.lists, splits, counts, screen.capacity)
        merge(job, chunk, screen.lists, splits * job.k, counts)

"""The two-pass screen: tensor cores find candidates, and only those are scored exactly.

1. `bins_kernel` spreads a sample of the keys over bins, keeps each bin's largest lower bound, and
   takes the k-th largest as the threshold. At least k eligible keys rank that high. Where programs
   share a query's keys, `threshold_kernel` takes it from all their bins.
2. `hits_kernel` marks every key whose upper bound reaches it, so none of the best k is missed.
3. `finish_kernel` scores the marked keys and writes the results.
4. A query with more marks than its list holds goes through the exact scan. That is always
   launched and mostly exits at once, so the host waits for nothing.
"""

from math import sqrt

import torch
import triton
import triton.language as tl

from ..contracts import Selection
from .best import from_order, kth_largest, to_order
from .finish import Hits, finish
from .job import MAX_KEPT, Job, Queries, key_range, locate, within
from .launch import INTERPRETED, Index, Kernel, Size, cdiv, power_of_two, round_up
from .masks import Mask, masks_keys_only, read_mask
from .operands import (
    EXTRA,
    MAX_FEATURES,
    Operands,
    bytes_per_slot,
    prepare_keys,
    prepare_queries,
    width_of,
)
from .overflow import ALIGNMENT, Queue
from .scan import Lists, scan, tile_of
from .tuning import Tile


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
def _masked(
    bounds: tl.tensor,
    mask: Mask,
    operands: Operands,
    queries: Queries,
    cols: tl.tensor,
    m: Size,
    SIGN: tl.constexpr,
) -> tl.tensor:
    """Upper bounds, or with a `SIGN` of -1 lower ones, under a mask; -inf where it forbids."""
    allowed, bias = read_mask(mask, queries.head, queries.origin[:, None], cols, cols < m)
    if mask.entries.dtype.element_ty != tl.int1:
        units = operands.units + 2 * queries.local[:, None]
        term = SIGN * tl.load(units + 1) * bias.to(tl.float32)
        # Rounded outwards, and clamped so that an overflow can neither hide a key nor vouch for it.
        term = tl.maximum(term, -(2.0**88) * tl.load(units), propagate_nan=tl.PropagateNan.ALL)
        term = tl.where(term == term, term + tl.abs(term) * 2.0**-20, float("inf"))
        bounds += SIGN * term
    return tl.where(allowed, bounds, -float("inf"))


@triton.jit
def _keys_seen(spans: tl.tensor, queries: Queries, m: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if spans is None:
        low, high = m - m, m
    else:
        low, high = key_range(queries, queries.live, m)
    return low, high


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """A 16-bit hash of `x`."""
    x = x.to(tl.uint32) * 0x2C1B3C6D
    return (((x ^ (x >> 15)) * 0x297A2D39) >> 16).to(tl.int32)


@triton.jit
def _store_threshold(out: tl.tensor, largest: tl.tensor, wanted: tl.tensor) -> None:
    """`wanted` is k, or k + 1 if a bin may hold a query's own row and must not count."""
    tl.store(out, from_order(kth_largest(to_order(largest), wanted), tl.float32))


@Kernel
def bins_kernel(
    spans: tl.tensor,
    pair_mask: Mask,
    operands: Operands,
    bins: tl.tensor,
    thresholds: tl.tensor,
    wanted: Size,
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
    queries = locate(spans, start, padded, s, m, ROWS)
    features = _load_rows(operands.queries, queries.local, width, DEPTH)
    extras = _load_rows(operands.query_extras + EXTRA, queries.local, 2 * EXTRA, EXTRA)
    first_key, places = queries.head // group * key_rows, tl.arange(0, COLS)
    low, high = _keys_seen(spans, queries, m)
    stride = tl.maximum(tl.minimum(stride, (high - low) // (16 * wanted)), 1)  # for short spans
    first_tile, last_tile = low // (COLS * stride) + tl.program_id(1), tl.cdiv(high, COLS * stride)
    largest = tl.full((ROWS, COLS), -float("inf"), tl.float32)
    for tile in range(first_tile, last_tile, tl.num_programs(1)):
        # One key from each run of `stride`. Which key, and its bin, must follow no pattern that
        # the data could share.
        runs = tile * COLS + ((places + _scramble(tl.cast(tile, tl.int32))) & (COLS - 1))
        cols = tl.minimum(runs * stride + ((_scramble(runs) * stride) >> 16), m)
        skipped = tile * COLS * stride
        base, keys = first_key + skipped, cols - skipped
        lower = _bounds(operands, queries.local, features, extras, base, keys, width, WHOLE)
        if spans is not None:
            lower = tl.where(within(queries, cols[None, :]), lower, -float("inf"))
        if pair_mask is not None:
            lower = _masked(lower, pair_mask, operands, queries, cols[None, :], m, -1)
        largest = tl.maximum(largest, lower)
    if bins is None:
        _store_threshold(thresholds + queries.local, largest, wanted)
    else:
        at = (queries.local * tl.num_programs(1) + tl.program_id(1)) * COLS
        tl.store(bins + at[:, None] + places[None, :], largest)


@Kernel
def threshold_kernel(
    bins: tl.tensor,
    thresholds: tl.tensor,
    length: Size,
    wanted: Size,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    largest = tl.full((ROWS, COLS), -float("inf"), tl.float32)
    for first in range(0, length, COLS):
        places = first + tl.arange(0, COLS)[None, :]
        at = slots[:, None] * length + places
        largest = tl.maximum(largest, tl.load(bins + at, mask=places < length, other=-float("inf")))
    _store_threshold(thresholds + slots, largest, wanted)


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


@Kernel
def hits_kernel(
    spans: tl.tensor,
    pair_mask: Mask,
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

    queries = locate(spans, start, padded, s, m, ROWS)
    features = _load_rows(operands.queries, queries.local, width, DEPTH)
    extras = _load_rows(operands.query_extras, queries.local, 2 * EXTRA, EXTRA)
    threshold = tl.load(thresholds + queries.local, mask=queries.live, other=float("inf"))
    floor = -(2.0**91) * tl.load(operands.units + 2 * queries.local)
    threshold = tl.maximum(threshold, floor)  # a row with few eligible keys marks no masked one
    first_key, splits = queries.head // group * key_rows, tl.num_programs(1)
    low, high = _keys_seen(spans, queries, m)
    lists = hits.words + queries.local[:, None] * capacity * splits + tl.program_id(1)
    count = tl.zeros((ROWS, 1), tl.int32)
    for tile in range(low // COLS + tl.program_id(1), tl.cdiv(high, COLS), splits):
        base = first_key + tile * COLS
        upper = _bounds(operands, queries.local, features, extras, base, order, width, WHOLE)
        if pair_mask is not None:
            keys = tile * COLS + order[None, :]
            upper = _masked(upper, pair_mask, operands, queries, keys, m, 1)
        bits = _pack(upper >= threshold[:, None])
        cols = tile * COLS + threads * BITS
        if spans is not None:
            bits &= _bits_below(queries.last[:, None] - cols)
            bits &= ~_bits_below(queries.first[:, None] - cols)
        # Nibble t of this sum counts the threads before t that have a hit, and nibble 4 all four.
        before = tl.sum(tl.where(bits != 0, 0x11110 << (4 * threads), 0), 1, keep_dims=True)
        place = count + (before >> (4 * threads) & 15)
        word = cols.to(tl.int64) << 32 | bits.to(tl.uint32).to(tl.int64)
        _store_in_place(lists + place * splits, word, (bits != 0) & (place < capacity))
        count += before >> 16 & 15
    tl.store(hits.counts + queries.local[:, None] * splits + tl.program_id(1), count)


def can_screen(selection: Selection) -> bool:
    """Whether tensor cores can bound these ranks."""
    query = selection.query
    fits = 0 < query.shape[-1] <= MAX_FEATURES and selection.k <= MAX_KEPT
    return selection.pair in ("dot", "l2") and fits and query.dtype != torch.float64


def _multiply(job: Job, kernel: Kernel, chunk: range, tile: Tile, splits: int) -> None:
    """Launches either pass. Queries stay in shared memory if one step holds them whole."""
    width = job.args["width"]
    whole = width <= tile.depth
    tile = tile._replace(depth=width) if whole else tile._replace(depth=64, stages=3)
    job.launch(kernel, chunk, tile, splits, WHOLE=whole)


class Screen:
    """The sizes and scratch memory that a job's chunks share."""

    def __init__(self, job: Job) -> None:
        self.job, tuning, mask = job, job.tuning, job.args["mask"]
        key_mask, pair_mask = (mask, None) if masks_keys_only(job.selection) else (None, mask)
        narrow = width_of(job.d) <= tuning.narrow_hits.depth
        self.bins, self.marks = tuning.bins, tuning.narrow_hits if narrow else tuning.hits
        if pair_mask is not None:
            self.bins = self.marks = tuning.masked
        job.tile_by(max(self.bins.rows, self.marks.rows))
        wanted = job.k + job.selection.exclude_self
        # Sampling one key in r shortens the first pass r times, and leaves about k·r candidates.
        # The limits keep the lists of a whole wave within the workspace.
        cheapest = round(sqrt(job.span / (tuning.sample_cost * wanted)))
        stride = max(1, min(cheapest, 8, 192 // job.k))
        capacity = round_up(max(tuning.spare_words, 4 * job.k * stride), 16)
        self.hit_splits, self.bin_splits = job.splits(self.marks.rows), 1
        # Alone, a program's bins leave about 1.15k candidates at four bins a key, and 1.4k at two.
        if 2 * job.k > self.bins.cols or 2 * job.slots < tuning.processors * self.bins.rows:
            self.bin_splits = max(job.splits(self.bins.rows), cdiv(4 * job.k, self.bins.cols))
        bins = self.bin_splits * self.bins.cols * (self.bin_splits > 1)
        own = 4 * bins + 8 * (capacity + job.k + 2) * self.hit_splits
        self.size = size = job.chunk_size(own + bytes_per_slot(job))

        prepare_keys(job, size, key_mask)
        words = job.scratch(torch.int64, size, capacity, self.hit_splits)
        self.hits = Hits(words, job.scratch(torch.int32, size, self.hit_splits))
        job.args |= {
            "pair_mask": pair_mask,
            "bins": job.scratch(torch.float32, size, bins) if bins else None,
            "length": bins,
            "thresholds": job.scratch(torch.float32, size),
            "hits": self.hits,
            "capacity": capacity,
            "wanted": wanted,
            "stride": stride,
        }

    def mark_candidates(self, chunk: range) -> None:
        """Fills `hits`."""
        job = self.job
        prepare_queries(job, chunk)
        _multiply(job, bins_kernel, chunk, self.bins, self.bin_splits)
        if self.bin_splits > 1:
            cols = max(power_of_two(4 * job.k), 2 * self.bins.cols)
            job.launch(threshold_kernel, chunk, job.tuning.threshold._replace(cols=cols))
        _multiply(job, hits_kernel, chunk, self.marks, self.hit_splits)


def screen_in_two_passes(job: Job) -> None:
    screen, tile = Screen(job), tile_of(job)
    segments = screen.size // ALIGNMENT.value
    programs = screen.size // tile.rows * screen.hit_splits
    counters = job.scratch(torch.int32, round_up(segments, 4) + programs)
    queue = Queue(job.scratch(torch.int32, screen.size), counters)
    lists = Lists.new(job, counters[-programs:], tile.rows)
    for chunk in job.chunks(screen.size):
        counters.zero_()
        screen.mark_candidates(chunk)
        finish(job, chunk, screen.hits, queue)
        scan(job, chunk, tile, screen.hit_splits, lists, queue)

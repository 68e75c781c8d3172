"""The exact scan: scores every pair in tiles, and merges each tile into the queries' lists.

It takes any pair, dtype, mask and k, and sparse features, in one launch and without tensor cores.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .best import (
    beats,
    empty_lists,
    empty_order,
    entry,
    insert,
    orders_of,
    store_output,
    store_results,
)
from .csr import Panel, Rows, panel_products
from .job import MAX_KEPT, Job, Queries, Tensors, eligible, key_range, locate
from .launch import ASSERTS, INTERPRETED, ROOMY, Index, Kernel, Size
from .masks import Mask
from .overflow import Queue, Share, dequeue
from .pairs import add_pairs
from .spans import check_ptr, graph_of, rows_of_graph
from .tuning import Tile


class Lists(NamedTuple):
    """Where programs that share a tile's keys leave their best, for the last of them to merge."""

    orders: Any  # [programs, rows, k]
    cols: Any
    arrivals: Any  # [programs], zeros at first

    @classmethod
    def new(cls, job: Job, arrivals: Tensor, rows: int) -> "Lists":
        order = torch.int64 if job.tensors.scores.dtype == torch.float64 else torch.int32
        size = arrivals.shape[0] * rows * job.k
        return cls(job.scratch(order, size), job.scratch(torch.int32, size), arrivals)


@triton.jit
def _join(
    lists: Lists,
    share: Share,
    best: tl.tensor,
    best_cols: tl.tensor,
    k: tl.tensor,
    COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """How many programs of the share have yet to finish, and if none, the best keys of all."""
    ROWS: tl.constexpr = best.shape[0]
    starts = (share.first * ROWS + tl.arange(0, ROWS)[:, None] * share.splits) * k
    kept = tl.arange(0, best.shape[1])[None, :]
    tl.store(lists.orders + starts + share.split * k + kept, best, mask=kept < k)
    tl.store(lists.cols + starts + share.split * k + kept, best_cols, mask=kept < k)
    tl.debug_barrier()
    awaited = share.splits - 1 - tl.atomic_add(lists.arrivals + share.first, 1, sem="acq_rel")
    tl.debug_barrier()
    others, empty = tl.where(awaited == 0, (share.splits - 1) * k, 0), empty_order(best.dtype)
    for done in range(0, others, COLS):
        places = done + tl.arange(0, COLS)[None, :]
        at, held = starts + places + tl.where(places < share.split * k, 0, k), places < others
        orders = tl.load(lists.orders + at, mask=held, other=empty, cache_modifier=".cg")
        cols = tl.load(lists.cols + at, mask=held, other=0, cache_modifier=".cg")
        best, best_cols = insert(best, best_cols, orders, cols, k)
    return awaited, best, best_cols


@Kernel.compiled_with(ROOMY | ASSERTS)
def scan_kernel(
    job: Tensors,
    mask: Mask,
    csr: Rows,
    panel: Panel,
    lists: Lists,
    queue: Queue,
    flags: tl.tensor,
    ptr: tl.tensor,
    bounds: Index,
    most_splits: Size,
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
    ROUNDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    PLACES: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
) -> None:
    FLOAT: tl.constexpr = job.scores.dtype.element_ty
    if queue is None:
        queries = locate(job.spans, start, padded, s, m, ROWS)
        first_program = tl.program_id(0).to(tl.int64) * tl.num_programs(1)
        share = Share(first_program, tl.program_id(1), tl.num_programs(1))
    else:
        queries, share = dequeue(queue, job.spans, most_splits, start, padded, s, m, ROWS)
    if ptr is not None:
        check_ptr(ptr, bounds, m, ROWS)
        first, last = rows_of_graph(ptr, bounds, graph_of(ptr, bounds, queries.origin), m)
        local, live, head, at, origin, row, _, _ = queries
        queries = Queries(local, live, head, at, origin, row, first.to(tl.int32), last.to(tl.int32))
    active = queries.live
    if flags is not None:
        active &= tl.load(flags + queries.local) != 0
    if tl.max(active.to(tl.int32)) == 0:
        return
    low, high = key_range(queries, active, m)
    if csr is not None:  # each tile is one block of the panel
        low = low // COLS * COLS
    tiles = tl.cdiv(tl.maximum(high - low, 0), COLS) - share.split
    tiles = tl.maximum(tl.cdiv(tiles, share.splits), 0)
    # Tiles are visited in √tiles strided laps. In order, keys sorted from worst to best would all
    # enter the lists; this way, only the first lap and the last tile of each other lap do.
    laps = tl.sqrt(tiles + 0.5).to(tl.int32)
    first_key = queries.head // group * m
    query_rows = job.query + queries.at * d

    empty = empty_order(FLOAT)
    # With ROUNDS, each round finds the next KEPT keys below the last round's worst: its ceiling.
    ceiling = tl.zeros((ROWS, 1), empty.dtype) + ~empty
    ceiling_col = tl.full((ROWS, 1), -1, tl.int32)
    for done in range(0, k if ROUNDS else 1, KEPT):
        wanted = tl.minimum(k - done, KEPT)
        best, best_cols = empty_lists(ROWS, KEPT, FLOAT)
        for lap in range(laps):
            for tile in range(lap, tiles, laps):
                first_col = low + (tile * share.splits + share.split) * COLS
                cols = first_col + tl.arange(0, COLS)[None, :]
                keys = first_key + tl.minimum(first_col + tl.arange(0, COLS), m - 1)
                pairs = tl.zeros((ROWS, COLS), FLOAT)
                key_rows = job.key + keys * d
                pairs = add_pairs(pairs, query_rows, key_rows, job.weight, d, PAIR, DEPTH, EVEN)
                if csr is not None:
                    pairs = panel_products(csr, queries.at, panel, first_col // COLS, COLS)
                allowed = eligible(queries, cols, exclude_self) & active[:, None]
                orders = orders_of(job, mask, queries, pairs, cols, keys[None, :], allowed, scale)
                if ROUNDS:
                    orders = tl.where(beats(ceiling, ceiling_col, orders, cols), orders, empty)
                best, best_cols = insert(best, best_cols, orders, cols, wanted)
        if ROUNDS:
            ceiling, ceiling_col = entry(best, KEPT - 1), entry(best_cols, KEPT - 1)
        if lists is not None:
            awaited, best, best_cols = _join(lists, share, best, best_cols, k, COLS)
            active &= tl.zeros((ROWS,), tl.int32) == awaited
        store_results(job, mask, queries, active, best, best_cols, done, k, scale, slope)
    if tl.max(active.to(tl.int32)) != 0:
        store_output(job, queries, active, m, k, value_group, value_d, PLACES, VALUE_DEPTH)


def tile_of(job: Job) -> Tile:
    """The scan's tile, made smaller where the job needs more registers."""
    if job.selection.sparse:
        tile = job.tuning.scan_csr
    elif job.s * job.span <= 4 * job.m:  # as in decoding, queries have no keys in common to reuse
        return job.tuning.scan_single.narrowed(job.d)
    else:
        tile = job.tuning.scan_short if job.span <= 64 else job.tuning.scan
    if INTERPRETED:
        return tile
    # Doubles, masks and long lists each need more registers.
    if job.tensors.scores.itemsize > 4 or job.selection.mask is not None or job.k > 16:
        tile = tile._replace(rows=max(tile.rows // (4 if job.k > 64 else 2), 1))
    # A thread takes a step's features in one load only if Triton knows the rows to be aligned.
    return tile._replace(depth=1) if job.d % 16 else tile


def scan(
    job: Job,
    chunk: range,
    tile: Tile,
    splits: int = 1,
    lists: Lists | None = None,
    queue: Queue | None = None,
    flags: Tensor | None = None,
) -> None:
    """Writes the results of a chunk's queries: all, those in a `queue`, or those with `flags`.

    A queue, or `splits` above 1, needs `lists`.
    """
    ptr = job.selection.ptr
    job.launch(
        *(scan_kernel, chunk, tile, splits),
        lists=lists,
        queue=queue,
        flags=flags,
        ptr=None if ptr is None else ptr.contiguous(),
        bounds=0 if ptr is None else ptr.shape[0],
        most_splits=max(1, min(job.m // job.tuning.split_keys, 128)),
        ROUNDS=job.k > MAX_KEPT,
    )


def scan_exactly(job: Job) -> None:
    tile = tile_of(job)
    job.tile_by(tile.rows)
    splits, lists = 1 if job.k > MAX_KEPT else job.splits(tile.rows), None
    if splits > 1:
        programs = job.slots // tile.rows * splits
        lists = Lists.new(job, job.scratch(torch.int32, programs).zero_(), tile.rows)
    scan(job, range(job.slots), tile, splits, lists)

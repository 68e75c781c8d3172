"""The exact scan: scores every pair in tiles, and merges each tile into the queries' lists.

It takes any pair, dtype, mask and k, and sparse features, and uses no tensor cores.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .best import Lists, beats, empty_order, entry, insert, merge, store_results, to_order
from .csr import Panel, Rows, panel_products
from .job import MAX_KEPT, Job, Tensors, eligible, key_range, locate, scale_of
from .launch import INTERPRETED, Index, Size, kernel
from .pairs import add_pairs
from .tuning import Tile


@triton.jit
def _apply_mask(
    ranks: tl.tensor, allowed: tl.tensor, entries: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    mask = tl.load(entries, mask=allowed, other=0)
    if entries.dtype.element_ty == tl.int1:
        allowed &= mask != 0
    else:
        if mask.dtype != tl.float64:
            mask = mask.to(tl.float32)
        allowed &= mask != -float("inf")
        ranks = scale * ranks + mask.to(ranks.dtype)
    return ranks, allowed


@kernel
def scan_kernel(
    job: Tensors,
    csr: Rows,
    panel: Panel,
    lists: tl.tensor,
    capacity: Size,
    counts: tl.tensor,
    limit: Size,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    d: tl.tensor,
    k: Size,
    group: Index,
    exclude_self: Size,
    mask_row_stride: Index,
    mask_key_stride: Index,
    scale: tl.float64,
    slope: tl.float64,
    PAIR: tl.constexpr,
    KEPT: tl.constexpr,
    ROUNDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    FLOAT: tl.constexpr = job.scores.dtype.element_ty
    queries = locate(job.spans, start, padded, s, m, ROWS)
    active = queries.live
    if counts is not None:
        active &= tl.load(counts + queries.local) > limit
        if tl.max(active.to(tl.int32)) == 0:
            return
    low, high = key_range(queries, active, m)
    if csr is not None:  # each tile is one block of the panel
        low = low // COLS * COLS
    split, splits = tl.program_id(1), tl.num_programs(1)
    tiles = tl.maximum(tl.cdiv(tl.cdiv(tl.maximum(high - low, 0), COLS) - split, splits), 0)
    # Tiles are visited in √tiles strided laps. In order, keys sorted from worst to best would all
    # enter the lists; this way, only the first lap and the last tile of each other lap do.
    laps = tl.sqrt(tiles + 0.5).to(tl.int32)
    first_key = queries.head // group * m
    query_rows = job.query + queries.at * d
    if job.mask is not None:
        row = queries.at - queries.head * s
        if job.spans is not None:
            row = tl.load(job.spans + row)
        mask_rows = job.mask + tl.load(job.mask_offsets + queries.head) + row * mask_row_stride

    empty = empty_order(FLOAT)
    # With ROUNDS, each round finds the next KEPT keys below the last round's worst: its ceiling.
    ceiling = tl.zeros((ROWS, 1), empty.dtype) + ~empty
    ceiling_col = tl.full((ROWS, 1), -1, tl.int32)
    for done in range(0, k if ROUNDS else 1, KEPT):
        wanted = tl.minimum(k - done, KEPT)
        best = tl.zeros((ROWS, KEPT), empty.dtype) + empty
        best_cols = tl.zeros((ROWS, KEPT), tl.int32)
        for lap in range(laps):
            for tile in range(lap, tiles, laps):
                first_col = low + (tile * splits + split) * COLS
                cols = first_col + tl.arange(0, COLS)
                keys = first_key + tl.minimum(cols, m - 1)
                ranks = tl.zeros((ROWS, COLS), FLOAT)
                key_rows = job.key + keys * d
                ranks = add_pairs(ranks, query_rows, key_rows, job.weight, d, PAIR, DEPTH, EVEN)
                if csr is not None:
                    ranks = panel_products(csr, queries.at, panel, first_col // COLS, COLS)
                if job.key_bias is not None:
                    ranks += tl.load(job.key_bias + keys)[None, :]
                allowed = eligible(queries, cols[None, :], exclude_self) & active[:, None]
                if job.mask is not None:
                    entries = mask_rows[:, None] + cols[None, :].to(tl.int64) * mask_key_stride
                    factor = scale_of(job, queries, scale)
                    ranks, allowed = _apply_mask(ranks, allowed, entries, factor)
                orders = to_order(ranks)
                if ROUNDS:
                    allowed &= beats(ceiling, ceiling_col, orders, cols[None, :])
                orders = tl.where(allowed, orders, empty)
                best, best_cols = insert(best, best_cols, orders, cols[None, :], wanted)
        if ROUNDS:
            ceiling, ceiling_col = entry(best, KEPT - 1), entry(best_cols, KEPT - 1)
        if lists is None:
            store_results(job, queries, active, best, best_cols, done, k, scale, slope)
        else:
            places = tl.arange(0, KEPT)[None, :]
            at = queries.local[:, None] * capacity + split * k + places
            tl.store(lists.orders + at, best, mask=active[:, None] & (places < k))
            tl.store(lists.cols + at, best_cols, mask=active[:, None] & (places < k))


def tile_of(job: Job) -> Tile:
    """The scan's tile, made smaller where the job needs more registers."""
    single = job.tensors.scores.dtype == torch.float32
    products = single and job.args["PAIR"] == "dot"
    tile = job.tuning.scan_dot if products else job.tuning.scan
    tile = tile if job.args["panel"] is None else job.tuning.scan_csr
    if INTERPRETED:
        return tile
    # Doubles, masks and long lists each need more registers. A product needs 16 rows.
    if not single or job.tensors.mask is not None or job.k > (32 if products else 16):
        tile = tile._replace(rows=tile.rows // 2)
    if products:
        return tile._replace(cols=tile.cols // 2) if job.k > 64 else tile
    # A thread takes a step's features in one load only if Triton knows the rows to be aligned.
    return tile._replace(depth=1) if job.d % 16 else tile


def scan(
    job: Job,
    chunk: range,
    lists: Lists | None = None,
    splits: int = 1,
    counts: Tensor | None = None,
    limit: int = 0,
) -> None:
    """Scans for the queries whose count is above `limit`, or for all of them.

    Writes the results, or with `lists`, the best k of each of `splits` shares of the keys.
    """
    capacity = 0 if lists is None else lists.cols.shape[1]
    args: dict[str, Any] = {"lists": lists, "capacity": capacity, "counts": counts, "limit": limit}
    args["maxnreg"] = 255  # or ptxas spills a few registers to fit one more block
    job.launch(scan_kernel, chunk, tile_of(job), splits, ROUNDS=job.k > MAX_KEPT, **args)


def scan_exactly(job: Job) -> None:
    rows = tile_of(job).rows
    job.tile_by(max(rows, job.tuning.merge.rows))
    splits, everything = job.splits(rows), range(job.slots)
    ragged = job.tensors.spans is not None and 2 * job.s >= job.m  # mostly short spans
    if splits == 1 or ragged or job.k > MAX_KEPT:
        scan(job, everything)
        return
    lists = Lists.new(job, job.slots, splits * job.k)
    scan(job, everything, lists, splits)
    merge(job, everything, lists, splits * job.k)

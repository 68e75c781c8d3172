"""The queue of queries that a screen leaves to the exact scan.

Slots are cut into *segments*, none of which crosses a head. A segment's queries queue at its start,
and the scan's programs for the whole segment share them out. So a lone query has its keys split
among many programs, and a full queue is scanned in whole tiles, with no word from the host.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .job import Queries, queries_at
from .launch import Index, Size

_SEGMENT = tl.constexpr(4096)

ALIGNMENT = tl.constexpr(64)
"""Chunks and heads start at multiples of this many slots."""


class Queue(NamedTuple):
    slots: Any  # [slots]
    lengths: Any  # [slots / ALIGNMENT], zeros at first: of the segment that starts there


class Share(NamedTuple):
    """A program is number `split` of the `splits` from `first` on, which share a tile's keys."""

    first: Any
    split: Any
    splits: Any


@triton.jit
def _segment(start: Index, padded: Index, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The head of this program's tile, and its segment's range of slots in the chunk."""
    slot = start + tl.program_id(0).to(tl.int64) * ROWS
    head = slot // padded
    low = head * padded + (slot - head * padded) // _SEGMENT * _SEGMENT
    high = tl.minimum(low + _SEGMENT, (head + 1) * padded)
    size = tl.num_programs(0).to(tl.int64) * ROWS
    return head, tl.maximum(low - start, 0), tl.minimum(high - start, size)


@triton.jit
def enqueue(queue: Queue, queries: Queries, wanted: tl.tensor, start: Index, padded: Index) -> None:
    """The order varies from run to run. No query's result depends on it."""
    _, low, _ = _segment(start, padded, wanted.shape[0])
    lengths = queue.lengths + low // ALIGNMENT + tl.zeros_like(queries.local)
    place = tl.atomic_add(lengths, 1, mask=wanted, sem="relaxed")
    tl.store(queue.slots + low + place, queries.local, mask=wanted)


@triton.jit
def dequeue(
    queue: Queue,
    spans: tl.tensor,
    most_splits: Size,
    start: Index,
    padded: Index,
    s: Index,
    m: Size,
    ROWS: tl.constexpr,
) -> tuple[Queries, Share]:
    """This program's queries, of which none may be live, and its share of their keys."""
    head, low, high = _segment(start, padded, ROWS)
    length = tl.load(queue.lengths + low // ALIGNMENT)
    first, count = low // ROWS * tl.num_programs(1), (high - low) // ROWS * tl.num_programs(1)
    own = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1) - first
    splits = tl.minimum(count // tl.maximum(tl.cdiv(length, ROWS), 1), most_splits)
    places = own // splits * ROWS + tl.arange(0, ROWS)
    local = tl.load(queue.slots + low + places, mask=places < length, other=0)
    i = tl.where(places < length, start + local - head * padded, 0)
    share = Share(first + own // splits * splits, (own % splits).to(tl.int32), splits.to(tl.int32))
    return queries_at(spans, local, places < length, head, i, s, m), share

"""Each query's range of keys, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contracts import Selection, SpansJob, note_mean_span
from .csr import Extent, search
from .job import contiguous
from .launch import ASSERTS, Index, Kernel, cdiv
from .tuning import tuning_for


@triton.jit
def check_ptr(ptr: tl.tensor, length: Index, rows: Index, ROWS: tl.constexpr) -> None:
    """The programs share out the entries."""
    for first in range(tl.program_id(0) * ROWS, length, tl.num_programs(0) * ROWS):
        at = tl.minimum(first + tl.arange(0, ROWS), length - 1)
        bound, last = tl.load(ptr + at).to(tl.int64), at == length - 1
        following = tl.load(ptr + at + 1, mask=~last, other=0)
        valid = tl.where(last, bound == rows, bound <= following) & ((at > 0) | (bound == 0))
        tl.device_assert(valid, "ptr and key_ptr must be sorted and run from 0 to their rows")


@triton.jit
def _below(values: tl.tensor, length: Index, target: tl.tensor) -> tl.tensor:
    """How many of the sorted values are below each target."""
    return search(values, Extent(tl.zeros_like(target), length, length), target)


@triton.jit
def graph_of(ptr: tl.tensor, length: Index, rows: tl.tensor) -> tl.tensor:
    return _below(ptr + 1, length - 1, rows + 1)


@triton.jit
def rows_of_graph(
    ptr: tl.tensor, length: Index, graph: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A range within the rows, whatever `ptr` holds."""
    first = tl.load(ptr + tl.minimum(tl.maximum(graph, 0), length - 1)).to(tl.int64)
    last = tl.load(ptr + tl.minimum(tl.maximum(graph + 1, 0), length - 1)).to(tl.int64)
    first = tl.minimum(tl.maximum(first, 0), rows)
    return first, tl.minimum(tl.maximum(last, first), rows)


@Kernel.compiled_with(ASSERTS)
def spans_kernel(
    out: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    ptr: tl.tensor,
    key_batch: tl.tensor,
    key_ptr: tl.tensor,
    s: Index,
    n: Index,
    m: Index,
    bounds: Index,
    key_bounds: Index,
    causal_offset: Index,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(at, s - 1)
    if rows is not None:
        row = tl.load(rows + row)
    first, last = tl.zeros_like(row), tl.zeros_like(row) + m
    if batch is not None:
        graph = tl.load(batch + row).to(tl.int64)
    if ptr is not None:
        check_ptr(ptr, bounds, n, ROWS)
        graph = graph_of(ptr, bounds, row)
    if key_batch is not None:
        first, last = _below(key_batch, m, graph), _below(key_batch, m, graph + 1)
    if key_ptr is not None:
        check_ptr(key_ptr, key_bounds, m, ROWS)
        first, last = rows_of_graph(key_ptr, key_bounds, graph, m)
    if CAUSAL:
        last = tl.minimum(last, row + 1 + causal_offset)
    tl.store(out + at, row, mask=at < s)
    tl.store(out + s + at, first, mask=at < s)
    tl.store(out + s + s + at, tl.maximum(first, last), mask=at < s)


def key_spans(job: SpansJob) -> Tensor:
    s, tile = job.n if job.rows is None else job.rows.shape[0], tuning_for(job.device).spans
    out = torch.empty((3, s), dtype=torch.int64, device=job.device)
    names = "rows", "batch", "ptr", "key_batch", "key_ptr"
    bounds, key_bounds = (0 if x is None else x.shape[0] for x in (job.ptr, job.key_ptr))
    args = {
        **dict(zip(names, contiguous(*(getattr(job, name) for name in names)), strict=True)),
        **{"out": out, "s": s, "n": job.n, "m": job.m, "bounds": bounds, "key_bounds": key_bounds},
        **{"causal_offset": job.causal_offset, "CAUSAL": job.causal, **tile.options()},
    }
    spans_kernel.launch((cdiv(s, tile.rows), 1), job.device, args)
    keys = job.m // max(bounds - 1, key_bounds - 1, 1)  # as if the graphs were of one size
    if job.causal:
        keys = max(min(keys, job.causal_offset + min(job.n, keys) // 2), 0)
    return note_mean_span(out, keys)


def with_spans(selection: Selection) -> Selection:
    """The same selection, with spans in place of its `ptr`."""
    if (ptr := selection.ptr) is None:
        return selection
    n = selection.key.shape[-2]
    spans = key_spans(SpansJob(ptr.device, n, n, ptr=ptr, key_ptr=ptr))
    return selection._replace(spans=spans, ptr=None)

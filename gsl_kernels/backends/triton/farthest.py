"""Farthest point sampling in one launch: a program for each cloud, which it reads once a sample."""

from math import inf

import triton.language as tl

from ..contracts import FarthestJob
from .launch import Index, Kernel, Size

BLOCK = 1024
"""Points that a program updates at once."""


@Kernel
def farthest_kernel(
    columns: tl.tensor,
    distances: tl.tensor,
    ptr: tl.tensor,
    out_ptr: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    n: Index,
    d: Size,
    ROWS: tl.constexpr,
) -> None:
    """`columns` is `[d, n]`. `distances` are squared, to the nearest sample, and -1 at a sample."""
    cloud = tl.program_id(0)
    first, last = tl.load(ptr + cloud), tl.load(ptr + cloud + 1)
    begin, end = tl.load(out_ptr + cloud), tl.load(out_ptr + cloud + 1)
    latest = tl.load(start + cloud)
    tl.store(out + begin, latest)
    for place in range(begin + 1, end):
        most = tl.full((ROWS,), -1, distances.dtype.element_ty)
        farthest = tl.zeros((ROWS,), tl.int64)
        for block in range(first, last, ROWS):
            rows = block + tl.arange(0, ROWS).to(tl.int64)
            inside, total = rows < last, tl.zeros_like(most)
            for t in range(d):
                column = columns + t * n
                gap = tl.load(column + rows, mask=inside, other=0) - tl.load(column + latest)
                total = tl.fma(gap, gap, total)
            nearest = tl.minimum(tl.load(distances + rows, mask=inside, other=-1), total)
            nearest = tl.where(rows == latest, -1, nearest)
            tl.store(distances + rows, nearest, mask=inside)
            farthest = tl.where(nearest > most, rows, farthest)
            most = tl.maximum(most, nearest)
        latest = tl.min(tl.where(most == tl.max(most, 0), farthest, last), 0)
        tl.store(out + place, latest)
        tl.debug_barrier()  # another thread may read these distances next


def farthest_points(job: FarthestJob) -> None:
    n, d = job.points.shape
    arrays = {"columns": job.points.T.contiguous(), "distances": job.points.new_full((n,), inf)}
    sizes = {"n": n, "d": d, "ROWS": BLOCK, "num_warps": 8, "num_stages": 1}
    farthest_kernel.launch((len(job.start), 1), job.points.device, job._asdict() | arrays | sizes)

"""The CUDA C++ back end: the one-pass screen, and the sum over each query's kept rows.

Triton prepares the screen's operands, and serves every other case. Each dict names the fields of a
job in `csrc/cuda/api.h`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from math import prod
from typing import Any

import _gsl_kernels_cuda as native
import torch
from torch import Tensor

from . import triton
from .contracts import EdgeSumJob, Selected, Selection, heads
from .triton import edge_pairs, sparse_products, sweep
from .triton.job import Job
from .triton.operands import EXTRA, bytes_per_slot, prepare_keys, prepare_queries
from .triton.screen import can_screen

__all__ = ["edge_pairs", "sparse_products", "sweep"]  # Triton's, unchanged

# The kernels refuse a job that breaks these limits.
MAX_FEATURES = 128
MAX_KEPT = 64
_BLOCK_ROWS = 128


def describe() -> str:
    found = "" if torch.cuda.is_available() else " (no GPU found)"
    return f"CUDA C++ for {native.architectures}{found}"


def runs_on_host() -> bool:
    return native.emulated and triton.runs_on_host()


def _run(kernel: Callable[[Any], None], device: torch.device, fields: dict[str, Any]) -> None:
    on_gpu = device.type == "cuda"
    handle = torch.cuda.current_stream(device).cuda_stream if on_gpu else 0
    with torch.cuda.device(device) if on_gpu else nullcontext():
        kernel(fields | {"stream": {"device": device.index or 0, "handle": handle}})


def select(selection: Selection) -> Selected:
    fits = selection.query.shape[-1] <= MAX_FEATURES and selection.k <= MAX_KEPT
    if selection.sparse or not (fits and can_screen(selection)):
        return triton.select(selection)
    job = Job(selection)
    screen_in_one_pass(job)
    return job.results()


def screen_in_one_pass(job: Job) -> None:
    job.tile_by(_BLOCK_ROWS)
    splits = job.splits(_BLOCK_ROWS)
    size = job.chunk_size(8 * splits * job.k + bytes_per_slot(job))
    operands = prepare_keys(job, size)
    # These have the same names in Triton's kernels.
    sizes = ("s", "m", "d", "k", "group", "padded", "key_rows", "width")
    arrays = ("query", "key", "query_bias", "key_bias", "row_scale", "spans", "indices", "weights")
    fields = {name: job.args[name] for name in (*sizes, "exclude_self", "scale", "slope")}
    fields |= {name: getattr(job.tensors, name) for name in arrays}
    fields |= {
        "dtype": job.tensors.query.dtype,
        "pair": job.selection.pair,
        "extras": EXTRA.value,
        "splits": splits,
        "half_keys": operands.keys,
        "key_extras": operands.key_extras,
        "half_queries": operands.queries,
        "query_extras": operands.query_extras,
        "partial": job.scratch(torch.int64, size, splits, job.k) if splits > 1 else None,
        "values": job.tensors.scores,
    }
    for chunk in job.chunks(size):
        prepare_queries(job, chunk)
        _run(native.screen, job.device, fields | {"start": chunk.start, "slots": len(chunk)})


def edge_sum(job: EdgeSumJob) -> Tensor:
    weight, source, col = job.weight, job.source, job.edges.col
    gathers = job.term == "copy" and job.edges.row is None and not job.transpose
    if not gathers or torch.float64 in (weight.dtype, source.dtype):
        return triton.edge_sum(job)
    out, rows, (m, d) = weight.new_empty(job.shape), prod(job.shape[:-1]), source.shape[-2:]
    sizes = {"rows": rows, "rows_per_head": rows // heads(source), "k": col.shape[-1], "m": m}
    arrays = {"weight": weight.contiguous(), "col": col.contiguous(), "source": source.contiguous()}
    _run(native.edge_sum, out.device, {"dtype": source.dtype, "d": d, "out": out} | sizes | arrays)
    return out

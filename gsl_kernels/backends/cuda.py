"""Launchers of the CUDA C++ kernels. Each tuple lists the fields of a job in `csrc/cuda/api.h`.

They cover the one-pass select and the aggregation. Triton prepares the select's operands, and
serves every other case.
"""

import struct
from collections.abc import Callable
from contextlib import nullcontext
from math import prod

import _gsl_kernels_cuda as native
import torch
from torch import Tensor

from . import triton
from .contracts import Edges, Selection
from .cpu import DTYPES, PAIRS
from .triton import edge_pairs, operands, screen, sparse_products, sweep, tuning
from .triton.job import Job

__all__ = [
    "describe",
    "edge_pairs",
    "edge_sum",
    "runs_on_host",
    "select",
    "sparse_products",
    "sweep",
]

MAX_FEATURES = 128
MAX_KEPT = 64
_BLOCK_ROWS = 128


def describe() -> str:
    found = "" if torch.cuda.is_available() else " (no GPU found)"
    return f"CUDA C++ for {native.architectures}{found}"


def runs_on_host() -> bool:
    return native.emulated and triton.runs_on_host()


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _run(kernel: Callable[[bytes], None], device: torch.device, *fields: int | float) -> None:
    on_gpu = device.type == "cuda"
    stream = (device.index, torch.cuda.current_stream(device).cuda_stream) if on_gpu else (0, 0)
    layout = "".join("d" if isinstance(field, float) else "Q" for field in fields)
    with torch.cuda.device(device) if on_gpu else nullcontext():
        kernel(struct.pack(f"qQ{layout}", *stream, *fields))


def select(selection: Selection) -> tuple[Tensor, Tensor, Tensor | None]:
    fits = selection.query.shape[-1] <= MAX_FEATURES and selection.k <= MAX_KEPT
    if selection.sparse or not (fits and screen.applies(selection)):
        return triton.select(selection)
    job = Job(selection, tuning.current(selection.query.device))
    job.tile_by(_BLOCK_ROWS)
    splits = job.splits(_BLOCK_ROWS)
    size = job.chunk_size(8 * splits * job.k + operands.bytes_per_slot(job))
    half, given = operands.prepare_keys(job, size), job.tensors
    partial = job.scratch(torch.int64, size, splits, job.k) if splits > 1 else None
    sizes = ("s", "m", "d", "k", "group", "exclude_self", "padded", "key_rows", "width")
    tensors = (
        *(given.query, given.key, given.query_bias, given.key_bias, given.row_scale, given.spans),
        *(half.keys, half.key_extras, half.queries, half.query_extras),
        *(partial, given.scores, given.indices, given.weights),
    )
    for chunk in job.chunks(size):
        operands.prepare_queries(job, chunk)
        _run(
            native.select,
            job.device,
            *(DTYPES[given.query.dtype], PAIRS[selection.pair]),
            *(*(job.args[name] for name in sizes), *chunk, splits),
            *(float(selection.scale), float(selection.slope), *map(address, tensors)),
        )
    return job.results()


def edge_sum(
    term: str,
    weight: Tensor,
    source: Tensor,
    target: Tensor | None,
    edges: Edges,
    transpose: bool,
    shape: list[int],
) -> Tensor:
    gathers = term == "copy" and edges.row is None and not transpose
    if not gathers or torch.float64 in (weight.dtype, source.dtype):
        return triton.edge_sum(term, weight, source, target, edges, transpose, shape)
    out, rows = weight.new_empty(shape), prod(shape[:-1])
    tensors = (weight.contiguous(), edges.col.contiguous(), source.contiguous(), out)
    _run(
        native.aggregate,
        out.device,
        *(DTYPES[source.dtype], rows, edges.col.shape[-1], shape[-1]),
        *(rows // prod(source.shape[:-2]), source.shape[-2], *map(address, tensors)),
    )
    return out

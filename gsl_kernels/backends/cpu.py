"""Launchers of the C++ kernels.

Each tuple lists the fields of a job in `csrc/cpu/api.h`, with a tensor or None for a pointer.
"""

import os
from array import array
from math import prod

import _gsl_kernels as native
import torch
from torch import Tensor

from .contracts import Edges, Selection, SweepJob, mask_layout
from .cpu_program import step_table
from .csr import CSR
from .dtypes import accumulator, cast
from .opcodes import MAX_ARRAYS

# The enums of csrc/common/score.h.
PAIRS = {"dot": 0, "l2": 1, "l1": 2, "none": 3}
TERMS = {"copy": 0, "difference": 1, "sign": 2, "distance": 3}
DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3, torch.bool: 4}


def instruction_sets() -> list[str]:
    """Those that this CPU can run, the fastest last."""
    return native.instruction_sets()


def use_instruction_set(name: str) -> None:
    """Switches the whole process to one of `instruction_sets()`."""
    if name not in instruction_sets():
        raise ValueError(f"the instruction set must be one of {instruction_sets()}, got {name!r}")
    native.use_instruction_set(name)


if os.environ.get("GSL_KERNELS_ISA"):
    use_instruction_set(os.environ["GSL_KERNELS_ISA"])


def describe() -> str:
    threads = torch.get_num_threads() if native.threaded else "1 (built without OpenMP)"
    others = ", ".join(instruction_sets())
    return f"C++ on {native.instruction_set()} (this CPU runs {others}); threads: {threads}"


def plain(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """`x` as the kernels read it."""
    return None if x is None else cast(x, dtype).contiguous()


def select(job: Selection) -> tuple[Tensor, Tensor, Tensor | None]:
    # On a graph of 30 nodes each call here costs about as much as the kernel, so there are few.
    dtype, (*lead, s, d), (*key_lead, m, _) = (
        accumulator(job.query.dtype),
        job.query.shape,
        job.key.shape,
    )
    query = cast(job.query, dtype).contiguous()
    key = query if job.key is job.query else cast(job.key, dtype).contiguous()
    optional = (job.weight, job.query_bias, job.key_bias, job.row_scale)
    mask: tuple[object, ...] = (None, None, 0, 0, 0)
    if job.mask is not None:
        offsets, *strides = mask_layout(job.mask, query)
        mask = (job.mask, offsets, DTYPES[job.mask.dtype], *strides)
    values = query.new_empty(*lead, s, job.k)
    indices = torch.empty_like(values, dtype=torch.int64)
    weights = torch.empty_like(values) if job.softmax else None
    fields = (
        *(DTYPES[dtype], PAIRS[job.pair], prod(lead), prod(key_lead), s, m, d, job.k, query, key),
        *[x if x is None else plain(x, dtype) for x in optional],
        *(plain(job.spans, torch.int64), *mask, float(job.scale), float(job.slope)),
        *(job.exclude_self, values, indices, weights),
    )
    if sparse := job.sparse:
        arrays = [x.contiguous() for side in sparse for x in side[:3]]
        fields = (*fields, *arrays, sparse[0].width)
    (native.select_sparse if sparse else native.select)(fields, torch.get_num_threads())
    return values, indices, weights


def _edge_sizes(edges: Edges, query: torch.Size, key: torch.Size) -> tuple[int, ...]:
    return edges.col.numel(), query[:-1].numel(), key[:-1].numel(), key[:-2].numel()


def edge_pairs(
    pair: str, query: Tensor, key: Tensor, weight: Tensor | None, edges: Edges
) -> Tensor:
    dtype = accumulator(query.dtype)
    index = [plain(x, torch.int64) for x in edges]
    inputs = [plain(x, dtype) for x in (query, key, weight)]
    out = query.new_empty(edges.col.shape, dtype=dtype)
    fields = (
        *(DTYPES[dtype], PAIRS[pair], *index),
        *_edge_sizes(edges, query.shape, key.shape),
        *(query.shape[-1], *inputs, out),
    )
    native.edge_pairs(fields, torch.get_num_threads())
    return out


def edge_sum(
    term: str,
    weight: Tensor,
    source: Tensor,
    target: Tensor | None,
    edges: Edges,
    transpose: bool,
    shape: list[int],
) -> Tensor:
    index = [plain(x, torch.int64) for x in edges]
    inputs = [plain(x, weight.dtype) for x in (weight, source, target)]
    out = weight.new_empty(*shape)
    sides = (source.shape, out.shape) if transpose else (out.shape, source.shape)
    fields = (
        *(DTYPES[weight.dtype], TERMS[term], *index, *_edge_sizes(edges, *sides)),
        *(shape[-1], transpose, *inputs, out),
    )
    native.edge_sum(fields, torch.get_num_threads())
    return out


def unit_rows(x: Tensor, out: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    fields = (DTYPES[x.dtype], length.numel(), x.shape[-1], x, out, length)
    native.unit_rows(fields, torch.get_num_threads())
    return out, length


def sparse_products(
    query: CSR, key: CSR, row: Tensor, col: Tensor, weight: Tensor | None
) -> Tensor:
    dtype = query.values.dtype
    index = [plain(x, torch.int64) for x in (row, col)]
    inputs = [*(x.contiguous() for x in (*query[:3], *key[:3])), plain(weight, dtype)]
    out = query.values.new_zeros(len(col if weight is None else query.col))
    fields = (
        *(DTYPES[dtype], *index, len(col), query.shape[0], key.shape[0], 1),
        *(*inputs, out),
    )
    native.sparse_products(fields, torch.get_num_threads())
    return out


def sweep(job: SweepJob) -> None:
    widths = (x.shape[1] if x.dim() == 2 else -(x.dtype == torch.bool) for x in job.tensors)
    steps, tiles = step_table(job.program, tuple(widths))
    sizes = torch.frombuffer(array("q", [*(x.numel() for x in job.tensors), 0]), dtype=torch.int64)
    arrays = [*job.tensors, *job.outputs]
    fields = (
        *(DTYPES[job.dtype], *job.shape, job.reach),
        *(steps, len(job.program), tiles, sizes),
        *(*arrays, *[0] * (MAX_ARRAYS - len(arrays))),
    )
    native.sweep(fields, torch.get_num_threads())

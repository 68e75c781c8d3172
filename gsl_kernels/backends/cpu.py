"""The CPU back end: launchers of the C++ kernels.

Each dict names the fields of a job in `csrc/cpu/api.h`, with a tensor or None for a pointer. The
extension refuses a field that is missing, unknown or of the wrong type.
"""

import os
from collections.abc import Sequence
from math import prod
from typing import Any

import _gsl_kernels as native
import torch
from torch import Tensor

from .contracts import Edges, EdgeSumJob, Selected, Selection, SweepJob, mask_layout
from .cpu_points import Within as Within
from .cpu_points import farthest_points as farthest_points
from .cpu_points import nearest_within as nearest_within
from .cpu_points import within as within
from .cpu_program import step_table
from .csr import CSR
from .dtypes import accumulator, cast


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, the fastest last."""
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


def _array(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """`x` as the kernels read it: contiguous, and of `dtype`."""
    return None if x is None else (x if x.dtype is dtype else x.to(dtype)).contiguous()


def _csr(x: CSR) -> dict[str, Any]:
    values, ptr, col = (part.contiguous() for part in x.tensors)
    return {"values": values, "ptr": ptr, "col": col, "width": x.width}


def _mask(mask: Tensor, query: Tensor) -> dict[str, Any]:
    layout = zip(("offsets", "row_stride", "key_stride"), mask_layout(mask, query), strict=True)
    return dict(layout, data=mask, dtype=mask.dtype)


def _edges(edges: Edges, query: Sequence[int], key: Sequence[int]) -> dict[str, Any]:
    """`query` and `key` are the shapes of the two sides."""
    row, col = _array(edges.row, torch.int64), _array(edges.col, torch.int64)
    query, key = tuple(query), tuple(key)  # slicing a torch.Size is several times slower
    sizes = {"rows": prod(query[:-1]), "cols": prod(key[:-1]), "key_heads": prod(key[:-2])}
    return {"row": row, "col": col, "count": edges.col.numel(), **sizes}


def select(job: Selection) -> Selected:
    fields = select_fields(job)
    native.select(fields, torch.get_num_threads())
    return fields["values"], fields["indices"], fields["weights"]


def attention_output(job: Selection, value: Tensor) -> Tensor:
    """The kept rows of `value`, summed under their softmax. The edges are never stored."""
    fields = select_fields(job, value)
    native.select(fields, torch.get_num_threads())
    return fields["out"]


def select_fields(job: Selection, value: Tensor | None = None) -> dict[str, Any]:
    """The kernel's job, with its results still to be filled."""
    # On a graph of 30 nodes each torch call here costs about as much as the kernel: keep them few.
    dtype = accumulator(job.query.dtype)
    (*heads, queries, dim), (*key_heads, keys, _) = job.query.shape, job.key.shape
    query = cast(job.query, dtype).contiguous()
    values = indices = weights = out = None
    if value is None:
        values = query.new_empty(*heads, queries, job.k)
        indices = torch.empty_like(values, dtype=torch.int64)
        weights = torch.empty_like(values) if job.softmax else None
    else:
        out = query.new_empty(*heads, queries, value.shape[-1])
    sparse_query, sparse_key = map(_csr, job.sparse) if job.sparse else (None, None)
    return {
        "dtype": dtype,
        "pair": job.pair,
        "heads": prod(heads),
        "key_heads": prod(key_heads),
        "queries": queries,
        "keys": keys,
        "dim": dim,
        "k": job.k,
        "query": query,
        "key": query if job.key is job.query else _array(job.key, dtype),
        "weight": _array(job.weight, dtype),
        "query_bias": _array(job.query_bias, dtype),
        "key_bias": _array(job.key_bias, dtype),
        "row_scale": _array(job.row_scale, dtype),
        "spans": _array(job.spans, torch.int64),
        "groups": job.groups,
        "mask": None if job.mask is None else _mask(job.mask, query),
        "sparse_query": sparse_query,
        "sparse_key": sparse_key,
        "scale": job.scale,
        "slope": job.slope,
        "exclude_self": job.exclude_self,
        "values": values,
        "weights": weights,
        "indices": indices,
        "value": _array(value, dtype),
        "value_dim": 0 if value is None else value.shape[-1],
        "out": out,
        "routes": None,
    }


def edge_pairs(
    pair: str, query: Tensor, key: Tensor, weight: Tensor | None, edges: Edges
) -> Tensor:
    dtype, shape = accumulator(query.dtype), query.shape
    out = query.new_empty(edges.col.shape, dtype=dtype)
    fields = {
        "dtype": dtype,
        "pair": pair,
        "edges": _edges(edges, shape, key.shape),
        "dim": shape[-1],
        "query": _array(query, dtype),
        "key": _array(key, dtype),
        "weight": _array(weight, dtype),
        "out": out,
    }
    native.edge_pairs(fields, torch.get_num_threads())
    return out


def edge_sum(job: EdgeSumJob) -> Tensor:
    dtype, out = job.weight.dtype, job.weight.new_empty(*job.shape)
    fields = {
        "dtype": dtype,
        "term": job.term,
        "edges": _edges(job.edges, *job.sides()),
        "dim": job.shape[-1],
        "transpose": job.transpose,
        "weight": job.weight.contiguous(),
        "source": _array(job.source, dtype),
        "target": _array(job.target, dtype),
        "out": out,
    }
    native.edge_sum(fields, torch.get_num_threads())
    return out


def unit_rows(x: Tensor, out: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Fills `out` with the rows of `x` scaled to length 1, and `length` with their lengths."""
    sizes = {"dtype": x.dtype, "rows": length.numel(), "dim": x.shape[-1]}
    arrays = {"x": x.contiguous(), "out": out, "length": length}
    native.unit_rows(sizes | arrays, torch.get_num_threads())
    return out, length


def sparse_products(
    query: CSR, key: CSR, row: Tensor, col: Tensor, weight: Tensor | None
) -> Tensor:
    dtype, edges = query.values.dtype, _edges(Edges(row, col), query.shape, key.shape)
    out = query.values.new_zeros(len(col if weight is None else query.col))
    arrays = {"query": _csr(query), "key": _csr(key), "weight": _array(weight, dtype), "out": out}
    native.sparse_products({"dtype": dtype, "edges": edges, **arrays}, torch.get_num_threads())
    return out


def sweep(job: SweepJob) -> None:
    inputs = ((x.shape[1] if x.dim() == 2 else 0, x.dtype == torch.bool) for x in job.tensors)
    steps, tiles = step_table(job.program, tuple(inputs))
    grid = {"dtype": job.dtype, "rows": job.shape[0], "cols": job.shape[1], "reach": job.reach}
    program = {"steps": steps, "count": len(job.program), "tiles": tiles}
    arrays = {"arrays": [*job.tensors, *job.outputs], "sizes": [x.numel() for x in job.tensors]}
    native.sweep(grid | program | arrays, torch.get_num_threads())

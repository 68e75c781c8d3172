"""Sparse features: torch's layouts as three checked vectors, and inner products on edges."""

from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..backends import resolve
from ..backends.csr import CSR, sparse_sides
from ..backends.dtypes import accumulator, cast
from .registration import Gradients, operator, refuse_export

MAX_WIDTH = 2**31 - 1


def is_sparse(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided and not x.is_nested


def check_sparse(name: str, x: Tensor) -> None:
    """For sparse features, and for dense ones beside them."""
    if x.layout not in (torch.strided, torch.sparse_csr, torch.sparse_csc, torch.sparse_coo):
        raise TypeError(f"{name} must be dense, CSR, CSC or COO, got {x.layout}")
    if x.dim() != 2 or (is_sparse(x) and x.dense_dim()) or x.shape[1] > MAX_WIDTH:
        raise ValueError(
            f"with sparse features, {name} must be a matrix of at most {MAX_WIDTH} columns, and "
            f"not partly dense, got shape {list(x.shape)}"
        )


def _entries(name: str, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, columns and values. Torch does not check a sparse tensor's indices by default."""
    if x.layout == torch.sparse_coo:
        x = x.coalesce()
        return x.indices()[0], x.indices()[1], x.values()
    by_row = x.layout == torch.sparse_csr
    ptr, minor = (
        (x.crow_indices(), x.col_indices()) if by_row else (x.ccol_indices(), x.row_indices())
    )
    counts = ptr.diff().long()
    ends = (int(ptr[0]), int(ptr[-1]), len(x.values())) if len(ptr) else None
    if ends != (0, len(minor), len(minor)) or bool((counts < 0).any()):
        raise ValueError(f"{name} must have sorted offsets from 0 to its {len(minor)} entries")
    major = torch.repeat_interleave(counts, output_size=len(minor))
    return (major, minor.long(), x.values()) if by_row else (minor.long(), major, x.values())


def as_sparse(name: str, x: Tensor) -> CSR:
    """A sparse matrix, or every entry of a dense one, with values in at least float32."""
    refuse_export(f"a sparse {name}")
    (n, width), dtype = x.shape, accumulator(x.dtype)
    starts = torch.arange(n + 1, device=x.device) * width
    if not is_sparse(x):
        col = torch.arange(width, device=x.device).repeat(n)
        return CSR(cast(x, dtype).flatten(), starts, col, width)
    row, col, values = _entries(name, x)
    values = cast(values, dtype)
    for index, size in ((row, n), (col, width)) if len(col) else ():
        low, high = map(int, index.aminmax())
        if low < 0 or high >= size:
            found = low if low < 0 else high
            raise IndexError(f"{name} must hold indices from 0 to {size - 1}, got {found}")
    if not values.requires_grad and not values.all():  # zeros, as dropout leaves, only cost time
        stay = values.nonzero().squeeze(1)
        row, col, values = (part.index_select(0, stay) for part in (row, col, values))
    entries = torch.add(col, row, alpha=width)
    if bool((entries[1:] <= entries[:-1]).any()):
        entries, slot = entries.unique(return_inverse=True)
        col, values = entries % width, values.new_zeros(len(entries)).index_add(0, slot, values)
    return CSR(values, torch.searchsorted(entries, starts), col.clone(), width)


def unit_entries(x: CSR, values: Tensor) -> Tensor:
    """`unit_rows` for each column of `values`, which is `[entries of x, heads]`."""
    row = x.rows()
    reduce = partial(torch.segment_reduce, offsets=x.ptr, unsafe=True)
    largest = reduce(values.detach().abs(), "max", initial=0)
    values = values / largest.masked_fill(largest == 0, inf).index_select(0, row)
    squares = reduce(values * values, "sum")
    return values * squares.clamp_min(0.25).rsqrt().index_select(0, row)


def _like_products(query: Tensor, *args: Any) -> Tensor:
    col, weight = args[7:9]
    return query.new_empty(col.shape if weight is None else query.shape)


def _gradient(call: Any, grad: Tensor) -> Gradients:
    query = CSR(call.query, call.query_ptr, call.query_col, call.width)
    key = CSR(call.key, call.key_ptr, call.key_col, call.width)
    row, col, weight, backend = call.row, call.col, call.weight, call.backend
    found: Gradients = {}
    if weight is None:
        weight = grad
        if "query" in call.needs:
            found["query"] = edge_products(query, key, row, col, backend, weight)
    else:  # a second derivative
        query = query._replace(values=grad)
        if "weight" in call.needs:
            found["weight"] = edge_products(query, key, row, col, backend)
    if "key" in call.needs:
        found["key"] = edge_products(key, query, col, row, backend, weight)
    return found


@operator(_like_products, gradient=_gradient, saves={"known": lambda call, output: None})
def sparse_products(
    query: Tensor,
    query_ptr: Tensor,
    query_col: Tensor,
    key: Tensor,
    key_ptr: Tensor,
    key_col: Tensor,
    width: int,
    row: Tensor,
    col: Tensor,
    weight: Tensor | None,
    backend: str,
    known: Tensor | None = None,
) -> Tensor:
    if known is not None:
        return known.clone()
    kernels = resolve(backend, query.device)
    if not len(col):
        return query.new_zeros(col.shape if weight is None else query.shape)
    sides = sparse_sides((query, query_ptr, query_col, key, key_ptr, key_col), width)
    return kernels.sparse_products(*sides, row, col, weight)


def edge_products(
    query: CSR,
    key: CSR,
    row: Tensor,
    col: Tensor,
    backend: str,
    weight: Tensor | None = None,
    known: Tensor | None = None,
) -> Tensor:
    """`query[row]·key[col]` for each edge; a negative index is padding, and gives 0.

    With `weight`, the gradient of their weighted sum in the values of `query` instead.
    A result that is `known` is not computed again, and only gets its gradient.
    """
    tensors = *query.tensors, *key.tensors
    return sparse_products(*tensors, query.width, row, col, weight, backend, known)

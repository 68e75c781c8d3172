"""Sparse features: torch's layouts as three checked vectors, and inner products on edges."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from ._checks import FLOATS, accumulator, autocast_dtype, cast, check_features
from ._library import operator
from ._products import run
from .backends import resolve

MAX_WIDTH = 2**31 - 1


def is_sparse(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided and not x.is_nested


class Sparse(NamedTuple):
    """A CSR matrix whose int64 columns are in range, distinct and ascending in each row."""

    values: Tensor
    ptr: Tensor
    col: Tensor
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ptr) - 1, self.width

    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.ptr.diff(), output_size=len(self.col))

    def index_select(self, dim: int, index: Tensor) -> Sparse:
        """Some rows, as `Tensor.index_select(0, index)` gives them."""
        assert dim in (0, -2)
        ptr, _, at = spread(self.ptr, index)
        return Sparse(self.values.index_select(0, at), ptr, self.col[at], self.width)

    def to_dense(self) -> Tensor:
        return self.values.new_zeros(self.shape).index_put_((self.rows(), self.col), self.values)

    def squared_norms(self) -> Tensor:
        return self.values.new_zeros(self.shape[0]).index_add(0, self.rows(), self.values.square())


def offsets(counts: Tensor) -> Tensor:
    """0, then the running sums of `counts`."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def spread(ptr: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the entries of the rows in `index`: their own ptr, their owners, and their places."""
    start = ptr[index]
    counts = ptr[index + 1] - start
    own, owner = offsets(counts), torch.repeat_interleave(counts)
    return own, owner, torch.arange(len(owner), device=ptr.device) + (start - own[:-1])[owner]


def check_sparse(name: str, x: Tensor, device: torch.device | None = None) -> None:
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must have one of the dtypes {FLOATS}, got {x.dtype}")
    if x.layout not in (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo):
        raise TypeError(f"{name} must be dense, CSR, CSC or COO, got {x.layout}")
    if x.dim() != 2 or x.dense_dim() or x.shape[1] > MAX_WIDTH:
        raise ValueError(
            f"a sparse {name} must have two sparse dimensions, and at most {MAX_WIDTH} columns, "
            f"got shape {list(x.shape)}"
        )
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device}, like the other inputs, got {x.device}")


def check_sparse_operands(query: Tensor, key: Tensor) -> None:
    """For a query and a key of which at least one is sparse."""
    for name, x in (("query", query), ("key", key)):
        check_sparse(name, x) if is_sparse(x) else check_features(name, x)
        if x.dim() != 2:
            raise ValueError(f"{name} must be a matrix beside sparse features, got {list(x.shape)}")
    if key.device != query.device:
        raise ValueError(f"key must be on {query.device}, like the other inputs, got {key.device}")
    if key.dtype != query.dtype and not (autocast_dtype(key) and autocast_dtype(query)):
        raise TypeError(f"key must have the dtype of query, {query.dtype}, got {key.dtype}")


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


def as_sparse(name: str, x: Tensor) -> Sparse:
    """A sparse matrix, or every entry of a dense one, with values in at least float32."""
    (n, width), dtype = x.shape, accumulator(x.dtype)
    starts = torch.arange(n + 1, device=x.device) * width
    if not is_sparse(x):
        col = torch.arange(width, device=x.device).repeat(n)
        return Sparse(cast(x, dtype).flatten(), starts, col, width)
    row, col, values = _entries(name, x)
    values = cast(values, dtype)
    for index, size in ((row, n), (col, width)) if len(col) else ():
        low, high = map(int, index.aminmax())
        if low < 0 or high >= size:
            found = low if low < 0 else high
            raise IndexError(f"{name} must hold indices from 0 to {size - 1}, got {found}")
    entries = torch.add(col, row, alpha=width)
    if bool((entries[1:] <= entries[:-1]).any()):
        entries, slot = entries.unique(return_inverse=True)
        col, values = entries % width, values.new_zeros(len(entries)).index_add(0, slot, values)
    return Sparse(values, torch.searchsorted(entries, starts), col.clone(), width)


def _like_products(*args: Any) -> Tensor:
    values, *_, col, weight, _backend = args
    return values.new_empty(col.shape if weight is None else values.shape)


@operator(_like_products)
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
) -> Tensor:
    kernels = resolve(backend, query.device)
    if not len(col):
        return query.new_zeros(col.shape if weight is None else query.shape)
    sides = Sparse(query, query_ptr, query_col, width), Sparse(key, key_ptr, key_col, width)
    return kernels.sparse_products(*sides, row, col, weight)


def edge_products(
    query: Sparse,
    key: Sparse,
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
    return run(_Products, *query[:3], *key[:3], query.width, row, col, weight, backend, known)


class _Products(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return sparse_products(*args[:-1]) if args[-1] is None else args[-1].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.width, ctx.backend = inputs[6], inputs[10]
        ctx.save_for_backward(*inputs[:6], *inputs[7:10])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *sides, row, col, weight = ctx.saved_tensors
        query, key = Sparse._make((*sides[:3], ctx.width)), Sparse._make((*sides[3:], ctx.width))
        needs, grads = ctx.needs_input_grad, list[Tensor | None]([None] * 12)
        if weight is None:
            weight = grad
            if needs[0]:
                grads[0] = edge_products(query, key, row, col, ctx.backend, weight)
        else:
            query = query._replace(values=grad)
            if needs[9]:
                grads[9] = edge_products(query, key, row, col, ctx.backend)
        if needs[3]:
            grads[3] = edge_products(key, query, col, row, ctx.backend, weight)
        return tuple(grads)

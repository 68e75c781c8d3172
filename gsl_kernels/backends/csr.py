"""Sparse features as the back ends take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class CSR(NamedTuple):
    """A CSR matrix whose int64 columns are in range, distinct and ascending in each row."""

    values: Tensor
    ptr: Tensor
    col: Tensor
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ptr) - 1, self.width

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.values, self.ptr, self.col

    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.ptr.diff(), output_size=len(self.col))

    def index_select(self, dim: int, index: Tensor) -> CSR:
        """Some rows, as `Tensor.index_select(0, index)` gives them."""
        assert dim in (0, -2)
        ptr, _, at = spread(self.ptr, index)
        return CSR(self.values.index_select(0, at), ptr, self.col[at], self.width)

    def featureless(self) -> Tensor:
        """`[rows, 0]`: stands in for the matrix where only its rows, dtype and device matter."""
        return self.values.new_empty(self.shape[0], 0)

    def squared_norms(self) -> Tensor:
        return self.values.new_zeros(self.shape[0]).index_add(0, self.rows(), self.values.square())


def offsets(counts: Tensor) -> Tensor:
    """0, then the running sums of `counts`."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def spread(ptr: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lists the entries of the rows in `index`.

    Returns the `ptr` of that list, each entry's position in `index`, and its place in the matrix.
    """
    start = ptr[index]
    counts = ptr[index + 1] - start
    own, owner = offsets(counts), torch.repeat_interleave(counts)
    return own, owner, torch.arange(len(owner), device=ptr.device) + (start - own[:-1])[owner]


def sparse_sides(tensors: Sequence[Tensor], width: float) -> tuple[CSR, CSR]:
    """A query and a key from their six tensors, as ops and formulas hold them."""
    return CSR._make((*tensors[:3], int(width))), CSR._make((*tensors[3:], int(width)))

"""What IDGL asks of its features, at a cost that follows the non-zeros of CSR ones."""

import torch
from torch import Tensor

import gsl_kernels as gk

from ..data.features import is_sparse, to_csr

Moments = tuple[Tensor, Tensor | gk.Graph]


def without_zeros(x: Tensor) -> Tensor:
    """`x`, less the entries that dropout has left in a CSR matrix as zeros."""
    if not is_sparse(x) or bool((keep := x.values() != 0).all()):
        return x
    starts = torch.nn.functional.pad(keep.cumsum(0), (1, 0))[x.crow_indices()]
    parts = starts, x.col_indices()[keep].long(), x.values()[keep]
    return torch.sparse_csr_tensor(*parts, x.shape, check_invariants=False)


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    if is_sparse(x):
        return to_csr(x.to_sparse().index_select(0, rows))
    return x.index_select(0, rows)


def moments(x: Tensor) -> Moments:
    """The squared norm of each row, and the transpose as something that takes `@`.

    Dense rows are centred first: that keeps their distances, and no offset has to cancel.
    """
    if not is_sparse(x):
        x = x - x.mean(0)
        return x.square().sum(1), x.T
    entries = x.to_sparse()
    columns = gk.Graph.from_edge_index(
        entries.indices(), entries.values(), (x.shape[1], x.shape[0])
    )
    squares = entries.values().square()
    return squares.new_zeros(x.shape[0]).index_add(0, entries.indices()[0], squares), columns

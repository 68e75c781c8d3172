"""The operations that models need on node features, for a dense or a sparse (CSR) tensor.

In this package, "sparse" always means torch's storage layout, never a tensor's content.
"""

import warnings

import torch
from torch import Tensor, nn

import gsl_kernels as gk

CSR_MIN_WIDTH = 256
CSR_MAX_DENSITY = 0.15
"""Features this wide or wider, with at most this share of non-zeros, are faster as CSR."""


def is_sparse(x: Tensor) -> bool:
    """Whether `x` has one of torch's sparse layouts."""
    return x.layout != torch.strided


def to_dense(x: Tensor) -> Tensor:
    """`x` as an ordinary tensor."""
    return x.to_dense() if is_sparse(x) else x


def to_csr(x: Tensor) -> Tensor:
    """The matrix `x` in the CSR layout."""
    if x.layout == torch.sparse_csr:
        return x
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return x.to_sparse().coalesce().to_sparse_csr()


def stored_values(x: Tensor) -> Tensor:
    """The entries that `x` stores: all of them, if it is dense."""
    return to_csr(x).values() if is_sparse(x) else x


def to_faster_layout(x: Tensor) -> Tensor:
    """`x` as CSR if it is wide and mostly zero, and otherwise dense, however it came."""
    if x.dim() != 2 or x.shape[1] < CSR_MIN_WIDTH:
        return to_dense(x)
    mostly_zero = int(stored_values(x).count_nonzero()) <= CSR_MAX_DENSITY * x.numel()
    return to_csr(x) if mostly_zero else to_dense(x)


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """The CSR matrix that has its entries where `x` does, with other `values`."""
    return torch.sparse_csr_tensor(
        x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False
    )


def _row_of_entries(x: Tensor) -> Tensor:
    return torch.repeat_interleave(x.crow_indices().diff(), output_size=len(x.values())).long()


def dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """`F.dropout`, at a cost that follows the non-zeros of a sparse `x`."""
    if not training or p == 0:
        return x
    if is_sparse(x):
        x = to_csr(x)
        return with_values(x, dropout(x.values(), p))
    # On the CPU, uniform numbers are several times cheaper than torch's Bernoulli ones.
    if not x.is_cpu or p == 1:
        return nn.functional.dropout(x, p)
    return x * torch.rand(x.shape).ge_(p).to(x.dtype).mul_(1 / (1 - p))


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, at a cost that follows the non-zeros of a sparse `x`."""
    if not is_sparse(x):
        return x @ weight
    x = to_csr(x)
    entries = torch.stack((x.col_indices().long(), _row_of_entries(x)))
    return gk.Graph.from_edge_index(entries, x.values(), (x.shape[0], x.shape[1])) @ weight


def unit_norm(x: Tensor, p: int) -> Tensor:
    """Each row of a dense or CSR matrix over its Lp norm. A zero row stays zero."""
    if not is_sparse(x):
        return nn.functional.normalize(x, p=p, dim=1)
    values, row = x.values(), _row_of_entries(x)
    norm = values.new_zeros(x.shape[0]).index_add(0, row, values.abs() ** p) ** (1 / p)
    return with_values(x, values / norm.clamp_min(1e-12)[row])

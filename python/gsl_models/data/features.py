"""Node features, dense or sparse (CSR), behind the few operations that models need."""

import warnings

import torch
from torch import Tensor, nn

import gsl_kernels as gk

SPARSE_DENSITY = 0.15
SPARSE_WIDTH = 256
"""Features at least this wide and at most that dense are faster to use as CSR."""


def is_sparse(x: Tensor) -> bool:
    return x.layout != torch.strided


def to_dense(x: Tensor) -> Tensor:
    return x.to_dense() if is_sparse(x) else x


def to_csr(x: Tensor) -> Tensor:
    if x.layout == torch.sparse_csr:
        return x
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return x.to_sparse().coalesce().to_sparse_csr()


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """The CSR matrix with the pattern of `x` and other values."""
    return torch.sparse_csr_tensor(
        x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False
    )


def _row_of_entries(x: Tensor) -> Tensor:
    return torch.repeat_interleave(x.crow_indices().diff(), output_size=len(x.values())).long()


def is_bag_of_words(x: Tensor) -> bool:
    """Whether `x` is wide and mostly zero."""
    if is_sparse(x):
        return True
    if not x.is_floating_point() or x.dim() != 2 or x.shape[1] < SPARSE_WIDTH:
        return False
    return int(x.count_nonzero()) <= SPARSE_DENSITY * x.numel()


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


class Scaler(nn.Module):
    """Scales features as `fit` decided, and is saved with the model. It starts as the identity."""

    shift: Tensor
    factor: Tensor
    MODES = ("none", "rows", "standard")

    def __init__(self, features: int) -> None:
        super().__init__()
        self.mode = "none"
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("factor", torch.ones(features))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.MODES.index(self.mode))

    def set_extra_state(self, state: Tensor) -> None:
        self.mode = self.MODES[int(state)]

    def fit(self, x: Tensor, mode: str) -> None:
        """ "rows" divides each row by its L1 norm, and "standard" z-scores each column."""
        self.mode = mode
        if mode == "standard":
            std, mean = torch.std_mean(to_dense(x), 0, correction=0)
            self.shift.copy_(mean)
            self.factor.copy_(torch.where(std > 0, 1 / std, 0))

    def forward(self, x: Tensor) -> Tensor:
        if self.mode == "standard":
            return (to_dense(x) - self.shift) * self.factor
        return x if self.mode == "none" else unit_norm(x, 1)

    def extra_repr(self) -> str:
        return self.mode

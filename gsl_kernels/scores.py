"""Score functions. Each lowers itself, in torch code, to the one form that the kernels know:

    f(scale·(pair(q_i, k_j) + u_i + v_j) + mask),    f(z) = z if z > 0 else slope·z

so its parameters get gradients from autograd, and no kernel knows a model.
"""

from math import sqrt

import torch
from torch import Tensor, nn

from .backends.csr import CSR
from .backends.dtypes import accumulator, cast
from .primitives.checks import check_count, check_fraction
from .primitives.edges import row_dots
from .primitives.score import Lowered, Score, inner_product
from .primitives.sparse import unit_entries
from .primitives.unit_rows import unit_heads, unit_rows, unit_rows_formula

__all__ = [
    "Additive",
    "GATv2",
    "Lowered",
    "Score",
    "WeightedCosine",
    "WeightedL1",
    "row_dot",
    "unit_rows",
]


def row_dot(x: Tensor, vector: Tensor) -> Tensor:
    """`x @ vector`, summed in one order for all rows, so that equal rows tie exactly.

    Args:
        x: `[..., n, d]`.
        vector: `[d]`.

    Returns:
        `[..., n]`, in at least float32.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> gk.scores.row_dot(torch.ones(2, 3), torch.arange(3.0))
        tensor([3., 3.])
    """
    return row_dots(x, cast(vector, accumulator(x.dtype))[None]).squeeze(-1)


class Additive(Score):
    """DGSLN's and GAT's `LeakyReLU(aᵀq_i + bᵀk_j)`.

    It rises with `bᵀk_j` whatever the query, so all rows of a graph pick the same keys, and
    selection takes linear time unless there is a mask. `GATv2` is its pairwise repair.

    Args:
        dim: The number of features of queries and keys.
        negative_slope: That of the LeakyReLU, from 0 to 1.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.randn(100, 8)
        >>> gk.topk(x, x, 5, gk.scores.Additive(8)).values.shape
        torch.Size([100, 5])
    """

    def __init__(self, dim: int, negative_slope: float = 0.2) -> None:
        super().__init__(dim)
        check_fraction("negative_slope", negative_slope)
        self.slope = float(negative_slope)
        self.query_weight = nn.Parameter(torch.empty(dim))
        self.key_weight = nn.Parameter(torch.empty(dim))
        self.reset_parameters()

    def lower(self, query: Tensor, key: Tensor) -> Lowered:
        if key is query:
            both = torch.stack((self.query_weight, self.key_weight))  # one pass over the features
            u, v = row_dots(query, cast(both, accumulator(query.dtype))).unbind(-1)
        else:
            u, v = row_dot(query, self.query_weight), row_dot(key, self.key_weight)
        return Lowered("none", query.detach()[..., :0], key.detach()[..., :0], None, u, v)

    def dense(self, query: Tensor, key: Tensor) -> Tensor:
        return (query * self.query_weight).sum(-1) + (key * self.key_weight).sum(-1)


class WeightedCosine(Score):
    """IDGL's mean over `heads` of `cos(w_h ⊙ q_i, w_h ⊙ k_j)`. It also takes sparse features.

    Args:
        dim: The number of features of queries and keys.
        heads: The number of learned vectors `w_h`.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.randn(100, 8)
        >>> gk.topk(x, x, 5, gk.scores.WeightedCosine(8, heads=4)).values.shape
        torch.Size([100, 5])
    """

    def __init__(self, dim: int, heads: int = 1) -> None:
        super().__init__(dim)
        self.heads = check_count("heads", heads, 1)
        self.weight = nn.Parameter(torch.empty(heads, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)

    def _embed(self, x: Tensor) -> Tensor:
        return unit_heads(x, self.weight)

    def _embed_sparse(self, x: CSR) -> CSR:
        # A column's heads lie side by side, which keeps each row's columns ascending.
        weight = cast(self.weight, x.values.dtype).T.contiguous().index_select(0, x.col)
        values = unit_entries(x, x.values[:, None] * weight) / sqrt(self.heads)
        col = torch.add(
            torch.arange(self.heads, device=x.col.device), x.col[:, None], alpha=self.heads
        )
        return CSR(values.flatten(), x.ptr * self.heads, col.flatten(), x.width * self.heads)

    def lower(self, query: Tensor, key: Tensor) -> Lowered:
        return inner_product(self._embed, query, key)

    def dense(self, query: Tensor, key: Tensor) -> Tensor:
        unit = unit_rows_formula
        cosines = [(unit(query * w) * unit(key * w)).sum(-1) for w in self.weight]
        return torch.stack(cosines).mean(0)

    def extra_repr(self) -> str:
        return f"{self.dim}, heads={self.heads}"


class WeightedL1(Score):
    """GLCN's `ReLU(aᵀ|q_i - k_j|)`.

    Args:
        dim: The number of features of queries and keys.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.randn(100, 8)
        >>> gk.topk(x, x, 5, gk.scores.WeightedL1(8)).values.shape
        torch.Size([100, 5])
    """

    slope = 0.0

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.weight = nn.Parameter(torch.empty(dim))
        self.reset_parameters()

    def lower(self, query: Tensor, key: Tensor) -> Lowered:
        return Lowered("l1", query, key, cast(self.weight, accumulator(query.dtype)))

    def dense(self, query: Tensor, key: Tensor) -> Tensor:
        return ((query - key).abs() * self.weight).sum(-1)


class GATv2(Score):
    """GATv2's `aᵀLeakyReLU(q_i + k_j)`.

    Args:
        dim: The number of features of queries and keys.
        negative_slope: That of the LeakyReLU, from 0 to 1.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.randn(100, 8)
        >>> gk.topk(x, x, 5, gk.scores.GATv2(8)).values.shape
        torch.Size([100, 5])
    """

    def __init__(self, dim: int, negative_slope: float = 0.2) -> None:
        super().__init__(dim)
        check_fraction("negative_slope", negative_slope)
        self.negative_slope = float(negative_slope)
        self.weight = nn.Parameter(torch.empty(dim))
        self.reset_parameters()

    def lower(self, query: Tensor, key: Tensor) -> Lowered:
        # LeakyReLU(z) = (1 + slope)/2 · z + (1 - slope)/2 · |z|
        weight = cast(self.weight, accumulator(query.dtype))
        linear, folded = (weight * ((1 + sign * self.negative_slope) / 2) for sign in (1, -1))
        u = row_dot(query, linear)
        return Lowered("l1", query, -key, folded, u, u if key is query else row_dot(key, linear))

    def dense(self, query: Tensor, key: Tensor) -> Tensor:
        return (nn.functional.leaky_relu(query + key, self.negative_slope) * self.weight).sum(-1)

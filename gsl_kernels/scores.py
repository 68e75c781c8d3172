"""Score functions. Each lowers itself, in torch code, to the one form that the kernels know:

    f(scale·(pair(q_i, k_j) + u_i + v_j) + mask),    f(z) = z if z > 0 else slope·z

so its parameters get gradients from autograd, and no kernel knows a model.
"""

from collections.abc import Callable
from functools import partial
from math import inf, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._checks import accumulator, cast, check_count, check_fraction
from ._products import row_dot, row_dots
from ._sparse import Sparse, as_sparse
from ._unit import unit_rows, unit_rows_formula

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


class Lowered(NamedTuple):
    """A score in the kernels' terms. Weights and biases are float32, or float64 for float64."""

    pair: str
    """"dot" (q·k), "l2" (-‖q - k‖²), "l1" (Σ weight·|q - k|) or "none" (0).

    Sparse features lower to "sparse_dot", with a `Sparse` for `query` and for `key`."""
    query: Tensor
    key: Tensor
    weight: Tensor | None = None
    query_bias: Tensor | None = None
    key_bias: Tensor | None = None


class Score(nn.Module):
    """Base class of the learnable scores on `dim` features. Subclasses implement `lower`."""

    slope: float = 1.0
    """The slope of f below zero."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = check_count("dim", dim, 1)

    def lower(self, query: Tensor, key: Tensor) -> Lowered:
        """`[..., n, dim]` and `[..., m, dim]` in the kernels' terms, each row on its own."""
        raise NotImplementedError

    def _embed_sparse(self, x: Sparse) -> Sparse:
        """Rows whose inner products are the scores."""
        raise _needs_dense(type(self).__name__)

    def dense(self, query: Tensor, key: Tensor) -> Tensor:
        """The defining formula before f, on `[..., n, 1, dim]` and `[..., 1, m, dim]`.

        Only `gsl_kernels.reference` calls it, to test `lower`.
        """
        raise NotImplementedError

    def reset_parameters(self) -> None:
        bound = sqrt(3 / self.dim)  # features of unit variance give scores of unit variance
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return str(self.dim)


def _unit_entries(x: Sparse, values: Tensor) -> Tensor:
    """`unit_rows` for each column of `values`, which is `[entries of x, heads]`."""
    row = x.rows()
    reduce = partial(torch.segment_reduce, offsets=x.ptr, unsafe=True)
    largest = reduce(values.detach().abs(), "max", initial=0)
    values = values / largest.masked_fill(largest == 0, inf).index_select(0, row)
    squares = reduce(values * values, "sum")
    return values * squares.clamp_min(0.25).rsqrt().index_select(0, row)


def _needs_dense(name: str) -> TypeError:
    return TypeError(
        f"the {name} score needs dense query and key; sparse ones take 'dot', 'cosine' or "
        "WeightedCosine"
    )


def _inner_product(embed: Callable[[Tensor], Tensor], query: Tensor, key: Tensor) -> Lowered:
    embedded = embed(query)
    return Lowered("dot", embedded, embedded if key is query else embed(key))


class Additive(Score):
    """DGSLN's and GAT's `LeakyReLU(aᵀq_i + bᵀk_j)`.

    It rises with `bᵀk_j` whatever the query, so all rows of a graph pick the same keys, and
    selection takes linear time unless there is a mask. `GATv2` is its pairwise repair.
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
            u, v = row_dots(query, torch.stack((self.query_weight, self.key_weight))).unbind(-1)
        else:
            u, v = row_dot(query, self.query_weight), row_dot(key, self.key_weight)
        return Lowered("none", query.detach()[..., :0], key.detach()[..., :0], None, u, v)

    def dense(self, query: Tensor, key: Tensor) -> Tensor:
        return (query * self.query_weight).sum(-1) + (key * self.key_weight).sum(-1)


class WeightedCosine(Score):
    """IDGL's mean over `heads` of `cos(w_h ⊙ q_i, w_h ⊙ k_j)`."""

    def __init__(self, dim: int, heads: int = 1) -> None:
        super().__init__(dim)
        self.heads = check_count("heads", heads, 1)
        self.weight = nn.Parameter(torch.empty(heads, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)

    def _embed(self, x: Tensor) -> Tensor:
        weighted = x.unsqueeze(-2) * cast(self.weight, accumulator(x.dtype))
        return unit_rows(weighted).flatten(-2) / sqrt(self.heads)

    def _embed_sparse(self, x: Sparse) -> Sparse:
        # A column's heads lie side by side, which keeps each row's columns ascending.
        weight = cast(self.weight, x.values.dtype).T.contiguous().index_select(0, x.col)
        values = _unit_entries(x, x.values[:, None] * weight) / sqrt(self.heads)
        col = torch.add(
            torch.arange(self.heads, device=x.col.device), x.col[:, None], alpha=self.heads
        )
        return Sparse(values.flatten(), x.ptr * self.heads, col.flatten(), x.width * self.heads)

    def lower(self, query: Tensor, key: Tensor) -> Lowered:
        return _inner_product(self._embed, query, key)

    def dense(self, query: Tensor, key: Tensor) -> Tensor:
        unit = unit_rows_formula
        cosines = [(unit(query * w) * unit(key * w)).sum(-1) for w in self.weight]
        return torch.stack(cosines).mean(0)

    def extra_repr(self) -> str:
        return f"{self.dim}, heads={self.heads}"


class WeightedL1(Score):
    """GLCN's `ReLU(aᵀ|q_i - k_j|)`."""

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
    """GATv2's `aᵀLeakyReLU(q_i + k_j)`."""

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


def check_score(score: object) -> None:
    if not isinstance(score, Score) and score not in ("dot", "cosine", "l2"):
        error = ValueError if isinstance(score, str) else TypeError
        raise error(f"score must be 'dot', 'cosine', 'l2' or a gk.scores module, got {score!r}")


def _check_fit(score: str | Score, dim: int, device: torch.device) -> None:
    check_score(score)
    if isinstance(score, str):
        return
    if dim != score.dim:
        raise ValueError(f"query must have the score's {score.dim} features, got {dim}")
    if any(parameter.device != device for parameter in score.parameters()):
        raise ValueError(f"score must be on {device}, like query: call score.to(device)")


def lower(score: str | Score, query: Tensor, key: Tensor) -> Lowered:
    """Lowers a score given by name or as a module."""
    _check_fit(score, query.shape[-1], query.device)
    if not isinstance(score, str):
        return score.lower(query, key)
    return (
        _inner_product(unit_rows, query, key) if score == "cosine" else Lowered(score, query, key)
    )


def lower_sparse(
    score: str | Score, query: Tensor, key: Tensor, rows: Tensor | None = None
) -> Lowered:
    """Lowers an inner-product score on sparse features, for all queries or those in `rows`."""
    _check_fit(score, query.shape[1], query.device)
    if score == "l2":
        raise _needs_dense("'l2'")

    def embed(x: Sparse) -> Sparse:
        if isinstance(score, Score):
            return score._embed_sparse(x)
        if score == "dot":
            return x
        return x._replace(values=_unit_entries(x, x.values[:, None]).flatten())

    queries = as_sparse("query", query)
    embedded = embed(queries if key is query or rows is None else queries.index_select(0, rows))
    keys: Any = embedded if key is query else embed(as_sparse("key", key))
    scored: Any = embedded.index_select(0, rows) if key is query and rows is not None else embedded
    return Lowered("sparse_dot", scored, keys)

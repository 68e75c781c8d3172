"""The one form of score that the kernels know, and the base class of scores that lower to it."""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends.csr import CSR
from .checks import check_count
from .sparse import as_sparse, unit_entries
from .unit_rows import unit_rows


class Lowered(NamedTuple):
    """A score in the kernels' terms: `pair(query[i], key[j]) + query_bias[i] + key_bias[j]`.

    Weights and biases are float32, or float64 for float64 features.

    Attributes:
        pair: "dot" (q·k), "l2" (-‖q - k‖²), "l1" (Σ weight·|q - k|) or "none" (0, with d = 0).
        query: `[..., n, d]`.
        key: `[..., m, d]`.
        weight: `[d]`, for "l1" only.
        query_bias: `[..., n]`.
        key_bias: `[..., m]`.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.randn(5, 3)
        >>> gk.scores.Lowered("dot", x, x, key_bias=-0.5 * x.square().sum(1)).key_bias.shape
        torch.Size([5])
    """

    pair: str
    query: Tensor
    key: Tensor
    weight: Tensor | None = None
    query_bias: Tensor | None = None
    key_bias: Tensor | None = None


class Score(nn.Module):
    """Base class of the learnable scores. Subclasses implement `lower`.

    Args:
        dim: The number of features of queries and keys.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> class Opposite(gk.scores.Score):
        ...     def lower(self, query, key):
        ...         return gk.scores.Lowered("dot", query, -key)
        >>> x = torch.tensor([[1.0], [2.0], [-3.0]])
        >>> gk.topk(x, x, 1, Opposite(1)).indices.flatten()
        tensor([2, 2, 1])
    """

    slope: float = 1.0
    """The slope below zero of the score's last step: 1 for none, and 0 for a ReLU."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = check_count("dim", dim, 1)

    def lower(self, query: Tensor, key: Tensor) -> Lowered:
        """`[..., n, dim]` and `[..., m, dim]` in the kernels' terms, each row on its own."""
        raise NotImplementedError

    def dense(self, query: Tensor, key: Tensor) -> Tensor:
        """The defining formula before the last step, on `[..., n, 1, dim]` and `[..., 1, m, dim]`.

        Returns `[..., n, m]`. Only `gsl_kernels.reference` calls it, to test `lower`.
        """
        raise NotImplementedError

    def _embed_sparse(self, x: CSR) -> CSR:
        """Rows whose inner products are the scores."""
        raise _needs_dense(type(self).__name__)

    def reset_parameters(self) -> None:
        """Draws parameters under which features of unit variance give scores of unit variance."""
        bound = sqrt(3 / self.dim)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return str(self.dim)


def _needs_dense(name: str) -> TypeError:
    return TypeError(
        f"the {name} score needs dense query and key; sparse ones take 'dot', 'cosine' or "
        "WeightedCosine"
    )


def inner_product(embed: Callable[[Tensor], Tensor], query: Tensor, key: Tensor) -> Lowered:
    """The score `embed(query)·embed(key)`."""
    embedded = embed(query)
    return Lowered("dot", embedded, embedded if key is query else embed(key))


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


def lower_score(score: str | Score, query: Tensor, key: Tensor) -> Lowered:
    """Lowers a score given by name or as a module."""
    _check_fit(score, query.shape[-1], query.device)
    if not isinstance(score, str):
        return score.lower(query, key)
    return inner_product(unit_rows, query, key) if score == "cosine" else Lowered(score, query, key)


def lower_sparse_score(
    score: str | Score, query: Tensor, key: Tensor, rows: Tensor | None
) -> tuple[CSR, CSR]:
    """Sparse rows whose inner products are the scores: all queries or those in `rows`, and keys."""
    _check_fit(score, query.shape[1], query.device)
    if score == "l2":
        raise _needs_dense("'l2'")

    def embed(x: CSR) -> CSR:
        if isinstance(score, Score):
            return score._embed_sparse(x)
        if score == "dot":
            return x
        return x._replace(values=unit_entries(x, x.values[:, None]).flatten())

    queries = as_sparse("query", query)
    if key is query:
        keys = embed(queries)
        return keys if rows is None else keys.index_select(0, rows), keys
    queries = queries if rows is None else queries.index_select(0, rows)
    return embed(queries), embed(as_sparse("key", key))

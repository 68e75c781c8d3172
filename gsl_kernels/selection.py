"""`topk` and `edge_scores`: each query's best keys, and their scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _checks as checks
from . import _weights
from ._indices import checked_index
from ._lowering import Scope, align_heads, check_operands, plan
from ._select import rescore, select
from .backends.base import heads
from .graph import Graph, StoredGraph
from .scores import Score


@dataclass(eq=False)
class TopK:
    """The result of `topk`. It unpacks as `values, indices`, like that of `torch.topk`."""

    values: Tensor
    """`[..., s, min(k, m)]`, best first, differentiable, at least float32; -inf in padding."""
    indices: Tensor
    """The rows of `key` that gave `values`; -1 in padding."""
    rows: Tensor | None
    """The s queries that were scored, or None if all were."""
    size: tuple[int, int]
    """The numbers of queries and keys, n and m."""
    backend: str = "auto"

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.values, self.indices))

    @property
    def mask(self) -> Tensor:
        """False in padding."""
        return self.indices >= 0

    def graph(self) -> Graph:
        """The n×m graph whose weights are the scores."""
        return self._graph(self.values, self.mask)

    def softmax(self) -> Graph:
        """The n×m graph whose rows are the softmax of the kept scores."""
        return self._graph(_weights.softmax(self.values), self.mask)

    def sparsemax(self) -> Graph:
        """The n×m graph whose rows are the sparsemax of the kept scores, less its zeros."""
        weights = _weights.sparsemax(self.values)
        return self._graph(weights, self._kept(weights, "sparsemax"))

    def _kept(self, weights: Tensor, normalize: str) -> Tensor:
        """A softmax weight that underflows stays an edge; a sparsemax zero is none."""
        return self.mask if normalize == "softmax" else self.mask & (weights != 0)

    def _graph(self, weights: Tensor, keep: Tensor) -> Graph:
        (n, m), blocks, col = self.size, heads(self.indices), self.indices
        row = (torch.arange(n, device=col.device) if self.rows is None else self.rows)[:, None]
        if col.dim() > 2:
            block = torch.arange(blocks, device=col.device).view(*col.shape[:-2], 1, 1)
            row, col = row + block * n, col + block * m
        edges = row.expand_as(col).flatten(), col.flatten(), weights.flatten()
        graph = StoredGraph(*edges, (blocks * n, blocks * m), True, self.backend)
        return graph.keep_edges(keep.flatten())


def topk(
    query: Tensor,
    key: Tensor,
    k: int,
    score: str | Score = "dot",
    scale: float | Tensor | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    ptr: Tensor | None = None,
    key_ptr: Tensor | None = None,
    rows: Tensor | None = None,
    exclude_self: bool = False,
    backend: str = "auto",
) -> TopK:
    """The `k` best keys of each query, exactly, without the n×m matrix of scores.

    Ties go to the lower index, and NaN ranks first.

    Args:
        query: `[..., n, d]`, or a sparse matrix for an inner-product score.
        key: `[..., m, d]`; leading dimensions broadcast with those of `query`.
        k: Keys to keep. A query with fewer eligible keys is padded.
        score: "dot", "cosine", "l2" (minus the squared distance) or a `gk.scores` module.
        scale: A positive factor on the score, 1 by default. A tensor may be learnable, and
            broadcasts to `[..., n, 1]`.
        attn_mask: Broadcasts to `[..., n, m]`. False and -inf exclude a key; other floats are
            added to the scaled score.
        is_causal: Query i sees only the keys j <= i.
        batch: `[n]`, the sorted graph id of each query. No edge crosses graphs.
        key_batch: `[m]`, the same for the keys; `batch` by default.
        ptr: `[graphs + 1]`, the first row of each graph and then n, in place of `batch`.
        key_ptr: The same in place of `key_batch`.
        rows: `[s]`, distinct queries in any order. Only these are scored, at O(s·m).
        exclude_self: Query i does not see key i.
        backend: "auto", or a name from `available_backends()`.
    """
    check_operands(query, key, allow_sparse=True)
    if key is not query:
        query, key = align_heads({"query": query, "key": key})
    scope = Scope(attn_mask, is_causal, batch, key_batch, ptr, key_ptr, rows, exclude_self)
    job, rows, order = plan(query, key, k, score, scale, scope, backend)
    values, indices, _ = select(job, backend)
    if rows is not None and order is not None:
        back = order.argsort()
        values, indices, rows = values[..., back, :], indices[..., back, :], rows[back]
    return TopK(values, indices, rows, (query.shape[-2], key.shape[-2]), backend)


def edge_scores(
    query: Tensor,
    key: Tensor,
    indices: Tensor,
    score: str | Score = "dot",
    scale: float | Tensor | None = None,
    *,
    rows: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """The scores of given neighbours, with gradients and without selecting again.

    `indices` is `[..., n, k]`, or `[..., s, k]` with `rows`, as `topk` returns it. The result
    has its shape, and -inf where it is -1. The other arguments are those of `topk`.
    """
    check_operands(query, key, allow_sparse=True)
    query, key = align_heads({"query": query, "key": key})
    job = plan(query, key, 1, score, scale, Scope(rows=rows), backend).job
    checks.check_tensor("indices", indices, checks.INTEGERS, query.device)
    if indices.shape[:-1] != job.query.shape[:-1]:
        wanted = ", ".join(str(size) for size in job.query.shape[:-1])
        raise ValueError(f"indices must have shape [{wanted}, k], got {list(indices.shape)}")
    return rescore(job, checked_index(indices, "indices", -1, key.shape[-2], False), backend)

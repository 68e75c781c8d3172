"""`topk` and `edge_scores`: each query's best keys, and their scores."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..backends.contracts import heads
from ..backends.weights import softmax, sparsemax
from ..graph import Graph, StoredGraph
from ..primitives.indices import checked_index
from ..primitives.lowering import Scope, align_operands, checked_keys, plan, with_recall
from ..primitives.registration import has_values
from ..primitives.select import RECALL_UNITS, rescore, run_with_recall
from ..primitives.small import select_small
from ..scores import Score


@dataclass(eq=False)
class TopK:
    """The result of `topk`. It unpacks as `values, indices`, like that of `torch.topk`.

    Attributes:
        values: `[..., s, min(k, m)]`, best first, differentiable, at least float32. Padding
            is -inf.
        indices: The rows of `key` that gave `values`; -1 in padding.
        rows: The s queries that were scored, or None if all n were.
        size: The numbers of queries and keys, n and m.
        backend: The back end of the graphs that it makes.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.tensor([[0.0], [1.0], [3.0]])
        >>> top = gk.topk(x, x, 1, "l2", exclude_self=True)
        >>> top.graph().to_dense()
        tensor([[ 0., -1.,  0.],
                [-1.,  0.,  0.],
                [ 0., -4.,  0.]])
        >>> top.softmax() @ x
        tensor([[1.],
                [0.],
                [1.]])
    """

    values: Tensor
    indices: Tensor
    rows: Tensor | None
    size: tuple[int, int]
    backend: str = "auto"
    _recall: Tensor | None = field(default=None, repr=False)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.values, self.indices))

    @property
    def mask(self) -> Tensor:
        """In the shape of `indices`: False in padding."""
        return self.indices >= 0

    @property
    def recall(self) -> float:
        """The share of the true neighbours found, measured on sampled rows; 1 if it was exact."""
        return 1.0 if self._recall is None else int(self._recall) / RECALL_UNITS

    def graph(self) -> Graph:
        """The n×m graph whose weights are the scores. Leading dimensions become diagonal blocks."""
        return self._graph(self.values.clone(), "softmax")

    def softmax(self) -> Graph:
        """The n×m graph whose rows are the softmax of the kept scores."""
        return self._graph(softmax(self.values), "softmax")

    def sparsemax(self) -> Graph:
        """The n×m graph whose rows are the sparsemax of the kept scores, less its zeros."""
        return self._graph(sparsemax(self.values), "sparsemax")

    def _graph(self, weights: Tensor, normalize: str) -> Graph:
        # The caller may edit these tensors, before or after: the graph gets checked copies.
        n, m = self.size
        indices = checked_index(self.indices, "indices", -1, m, False)
        rows = None if self.rows is None else checked_index(self.rows, "rows", 0, n, False)
        return neighbour_graph(TopK(weights, indices, rows, self.size, self.backend), normalize)


def neighbour_graph(top: TopK, normalize: str) -> StoredGraph:
    """The graph of `top`, whose values are weights, in the same memory.

    A softmax weight that underflows stays an edge, but a sparsemax zero is none.
    """
    (n, m), blocks, col = top.size, heads(top.indices), top.indices
    row = (torch.arange(n, device=col.device) if top.rows is None else top.rows)[:, None]
    if col.dim() > 2:
        block = torch.arange(blocks, device=col.device).view(*col.shape[:-2], 1, 1)
        row, col = row + block * n, col + block * m
    edges = row.expand_as(col).flatten(), col.flatten(), top.values.flatten()
    graph = StoredGraph(*edges, (blocks * n, blocks * m), 1, top.backend)
    if normalize == "sparsemax":
        return graph.keep_edges((top.mask & (top.values != 0)).flatten())
    if has_values(col) and (not col.numel() or int(top.indices.min()) >= 0):
        return graph
    return graph.keep_edges(top.mask.flatten())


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
    exclude_group: tuple[Tensor, Tensor] | None = None,
    recall: float | None = None,
    start: Tensor | None = None,
    backend: str = "auto",
) -> TopK:
    """The `k` best keys of each query, without the n×m matrix of scores.

    It is exact unless `recall` is given. Ties go to the lower index, and NaN ranks first.

    Args:
        query: `[..., n, d]`, or a sparse matrix for an inner-product score.
        key: `[..., m, d]`; leading dimensions broadcast with those of `query`.
        k: Keys to keep. A query with fewer eligible keys is padded.
        score: "dot", "cosine", "l2" (minus the squared distance) or a `gk.scores` module.
        scale: A positive factor on the score, 1 by default. A tensor may be learnable, and
            broadcasts to `[..., n, 1]`.
        attn_mask: Broadcasts to `[..., n, m]`. False and -inf exclude a key; other floats are
            added to the scaled score. `causal_lower_right` and `causal_upper_left` build no mask.
        is_causal: Query i sees only the keys j <= i.
        batch: `[n]`, the sorted graph id of each query. No edge crosses graphs.
        key_batch: `[m]`, the same for the keys; `batch` by default.
        ptr: `[graphs + 1]`, the first row of each graph and then n, in place of `batch`.
        key_ptr: The same in place of `key_batch`.
        rows: `[s]`, distinct queries in any order. Only these are scored, at O(s·m).
        exclude_self: Query i does not see key i. There must be as many queries as keys.
        exclude_group: Integer ids in any order, `[n]` for the queries and `[m]` for the keys. A
            query sees no key of its own id.
        recall: The share of the true neighbours that will do, on average over the queries, such as
            0.99. Large inputs on the CPU then take far less time. Scores and gradients stay exact.
        start: `[..., n, any]`, the `indices` of an earlier call on similar rows. It speeds up a
            search with `recall`, and never lowers its recall.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        The values and indices, each `[..., n, min(k, m)]`; s rows in place of n with `rows`.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.tensor([[0.0], [1.0], [3.0], [7.0]])
        >>> values, indices = gk.topk(x, x, 2, score="l2", exclude_self=True)
        >>> values[0], indices[0]
        (tensor([-1., -9.]), tensor([1, 2]))
    """
    scope = Scope(
        attn_mask, is_causal, batch, key_batch, ptr, key_ptr, rows, exclude_self, 0, exclude_group
    )
    exact = recall is None and start is None
    if exact and (found := select_small(query, key, k, score, scale, scope, backend)):
        return TopK(*found, backend)
    query, key = align_operands(query, key)
    _, rows, order = planned = plan(query, key, k, score, scale, scope, backend)
    values, indices, _, reached = run_with_recall(with_recall(planned, recall, start), backend)
    if rows is not None and order is not None:
        back = order.argsort()
        values, indices, rows = values[..., back, :], indices[..., back, :], rows[back]
    return TopK(values, indices, rows, (query.shape[-2], key.shape[-2]), backend, reached)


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

    The arguments not listed here are those of `topk`.

    Args:
        indices: `[..., n, k]`, or `[..., s, k]` with `rows`, as `topk` returns it.

    Returns:
        Scores in the shape of `indices`, and -inf where that is -1.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.tensor([[1.0], [2.0]])
        >>> gk.edge_scores(x, x, torch.tensor([[1, -1], [0, 1]]))
        tensor([[2., -inf],
                [2., 4.]])
    """
    query, key = align_operands(query, key)
    job = plan(query, key, 1, score, scale, Scope(rows=rows), backend).job
    return rescore(job, checked_keys(job, "indices", indices, "k"), backend)

"""`score_graph`: the scores of given edges, as a graph."""

from torch import Tensor

from ..backends.contracts import heads
from ..graph import Graph, StoredGraph
from ..primitives.given import Given, score_given
from ..primitives.lowering import Scope, align_operands, plan
from ..scores import Score


def given_graph(given: Given, n: int, m: int, rows: Tensor | None, backend: str) -> StoredGraph:
    """The graph whose weights are `given.values`. Heads become diagonal blocks of n×m."""
    blocks = heads(given.col[..., None])
    own = given._replace(row=given.row if rows is None else rows.index_select(0, given.row))
    row, col = own.across_heads(n, given.col.new_empty(blocks, m, 0))
    assert row is not None
    graph = StoredGraph(row, col, given.values.flatten(), (blocks * n, blocks * m), 1, backend)
    return graph.keep_edges(col >= 0)


def score_graph(
    query: Tensor,
    key: Tensor,
    edge_index: Tensor,
    score: str | Score = "dot",
    scale: float | Tensor | None = None,
    *,
    backend: str = "auto",
) -> Graph:
    """The graph whose weights are the scores of given edges, with no edges × d tensor.

    The arguments not listed here are those of `topk`.

    Args:
        edge_index: `[2, edges]`, in any order. Row 0 holds keys and row 1 queries, as in PyG. An
            edge that is listed twice counts once.

    Returns:
        An n×m graph. Leading dimensions become diagonal blocks, each with the same edges.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.tensor([[1.0], [2.0], [3.0]])
        >>> gk.score_graph(x, x, torch.tensor([[1, 2, 0], [0, 0, 2]])).to_dense()
        tensor([[0., 2., 3.],
                [0., 0., 0.],
                [3., 0., 0.]])
    """
    query, key = align_operands(query, key)
    job, n = plan(query, key, 1, score, scale, Scope(), backend).job, query.shape[-2]
    given = score_given(job, "edge_index", edge_index, n, None, backend)
    return given_graph(given, n, key.shape[-2], None, backend)

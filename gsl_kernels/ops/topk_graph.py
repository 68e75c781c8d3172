"""`topk_graph`: selection and normalisation in one call, with a choice of what ties do."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..backends.contracts import heads
from ..graph import Graph
from ..primitives.lowering import Scope, align_operands, plan, with_recall
from ..scores import Score
from .keep import check_keep, join
from .score_graph import given_graph
from .ties import check_rule, select_weights
from .topk import TopK, neighbour_graph


def topk_graph(
    query: Tensor,
    key: Tensor,
    k: int,
    score: str | Score = "dot",
    scale: float | Tensor | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    normalize: str = "softmax",
    ties: str = "first",
    batch: Tensor | None = None,
    key_batch: Tensor | None = None,
    ptr: Tensor | None = None,
    key_ptr: Tensor | None = None,
    rows: Tensor | None = None,
    exclude_self: bool = False,
    exclude_group: tuple[Tensor, Tensor] | None = None,
    keep: Tensor | None = None,
    recall: float | None = None,
    backend: str = "auto",
) -> Graph:
    """The graph of each query's normalised weights on its best keys.

    With `ties="first"` it is `topk(...).softmax()` or `.sparsemax()`. With `ties="all"` it also
    has every key that ties with a row's k-th, and stays implicit where those are many.
    The other arguments are those of `topk`.

    Args:
        normalize: "softmax" or "sparsemax", over each row's kept keys.
        ties: "first" or "all".
        keep: `[2, edges]`: given edges that join the best k in one softmax, as in `topk_attention`.

    Returns:
        An n×m graph whose rows sum to 1, or are empty. Leading dimensions become diagonal blocks.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> x = torch.tensor([[1.0], [1.0], [-1.0]])
        >>> gk.topk_graph(x, x, 1, ties="all").to_dense()
        tensor([[0.5000, 0.5000, 0.0000],
                [0.5000, 0.5000, 0.0000],
                [0.0000, 0.0000, 1.0000]])
    """
    query, key = align_operands(query, key)
    check_rule(normalize, ties)
    scope = Scope(
        attn_mask, is_causal, batch, key_batch, ptr, key_ptr, rows, exclude_self, 0, exclude_group
    )
    planned = plan(query, key, k, score, scale, scope, backend, normalize == "softmax")
    job, rows = with_recall(planned, recall), planned.rows
    n, m = query.shape[-2], key.shape[-2]
    if keep is not None:
        check_keep(normalize, ties)
        weights, indices, given, factor = join(job, keep, n, rows, backend)
        given = given._replace(values=given.values * factor.index_select(-1, given.row))
        weights = weights * factor[..., None]
        best = neighbour_graph(TopK(weights, indices, rows, (n, m), backend), normalize)
        return replace(best.joined(given_graph(given, n, m, rows, backend)), repeats=1)
    weights, indices, tied = select_weights(job, normalize, ties, backend, lasting=True)
    s = indices.shape[-2]
    top = TopK(weights, indices, rows, (n, m), backend)
    if tied is None:
        return neighbour_graph(top, normalize)
    places = tied.rows if rows is None else tied.rows // s * n + rows[tied.rows % s]
    graph: Any = tied.graph.scale(1 / tied.graph.degree())
    graph = graph.placed(places, heads(indices) * n)
    if len(places) == heads(indices) * s:
        return graph
    top.indices = indices.flatten(0, -2).index_fill(0, tied.rows, -1).view_as(indices)
    return graph + neighbour_graph(top, normalize)

"""`knn`, `knn_graph` and `nearest`, with PyG's signatures and edge directions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..primitives import checks
from ..primitives.indices import check_batch
from ..primitives.registration import can_wait_for, operator
from .clouds import Clouds, as_batch, as_clouds, as_points, finite_clouds, is_query_first
from .topk import topk


def _like_edges(
    query: Tensor, key: Tensor, k: int, batch: Tensor | None, _: Any, exclude_self: bool, *__: Any
) -> Tensor:
    n, m = query.shape[0], key.shape[0]
    if query.is_meta:
        return query.new_empty((2, n * min(k, max(m - exclude_self, 0))), dtype=torch.int64)
    # Layers such as batch norm cannot be traced unless they know that there are several edges.
    several = n > 1 and m > 1 and (batch is None or not exclude_self)
    count = torch.library.get_ctx().new_dynamic_size(min=2 if several else 0)
    return query.new_empty((2, count), dtype=torch.int64)


@operator(_like_edges)
def knn_edges(
    query: Tensor,
    key: Tensor,
    k: int,
    batch: Tensor | None,
    key_batch: Tensor | None,
    exclude_self: bool,
    score: str,
    query_first: bool,
    backend: str,
    recall: float = 1.0,
) -> Tensor:
    """The edges of `topk` among the finite points. As an op, it may read values even in a trace.

    `topk` ranks NaN first, so that it shows in the scores. Here no scores are returned, and a NaN
    point would take every edge unseen.
    """
    (query, key, batch, key_batch), kept = finite_clouds(Clouds(query, key, batch, key_batch))
    found = topk(
        *(query, key, k, score),
        attn_mask=None if can_wait_for(key) else key.isfinite().all(1),
        batch=batch,
        key_batch=key_batch,
        exclude_self=exclude_self,
        recall=recall,
        backend=backend,
    ).indices
    own = torch.arange(len(query), device=key.device) if kept is None else kept[0]
    edges = found.new_empty(2, found.numel())
    queries, keys = edges[1 - query_first], edges[int(query_first)]
    queries.view_as(found).copy_(own[:, None])
    if kept is None:
        keys.copy_(found.flatten())
    else:
        torch.take(kept[1], found.flatten(), out=keys)
    if (batch is not None or len(key) <= k) and bool((found[:, -1:] < 0).any()):
        return edges.index_select(1, (found.flatten() >= 0).nonzero().squeeze(1))  # drop padding
    return edges


def nearest_edges(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    *,
    cosine: bool = False,
    exclude_self: bool = False,
    query_first: bool = False,
    recall: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`[2, edges]` from `knn`'s arguments: row 0 indexes `x`, or `y` under `query_first`."""
    k = checks.check_count("k", k, 1)
    query, key, batch_y, batch_x = as_clouds(x, y, batch_x, batch_y)
    score = "cosine" if cosine else "l2"
    options = exclude_self, score, query_first, backend, checks.check_recall(recall)
    return knn_edges(query, key, k, batch_y, batch_x, *options)


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    recall: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """For each point of `y`, its `k` nearest points of `x`.

    A point with a NaN or infinite coordinate has no neighbours, and is no point's neighbour.

    Args:
        x: `[m, d]`, the points to search among.
        y: `[n, d]`, the points to search for.
        k: Neighbours of each point. It gets fewer if its graph has fewer.
        batch_x: `[m]`, the sorted graph id of each point of `x`. No edge crosses graphs.
        batch_y: `[n]`, the same for `y`.
        cosine: Rank by cosine similarity, not by Euclidean distance.
        num_workers: Unused: `torch.set_num_threads` decides.
        batch_size: Unused: `batch_x` and `batch_y` say all that is needed.
        recall: The share of the true neighbours that will do, as in `topk`. All by default.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        `[2, edges]`: row 0 indexes `y`, and row 1 `x`. Edges are sorted by `y`, then nearest first;
        ties go to the lower index.

    Examples:
        >>> import torch
        >>> import gsl_kernels as gk
        >>> x, y = torch.tensor([[0.0], [1.0], [3.0], [7.0]]), torch.tensor([[6.0], [0.0]])
        >>> gk.knn(x, y, 2)
        tensor([[0, 0, 1, 1],
                [3, 2, 0, 1]])
    """
    return nearest_edges(
        x, y, k, batch_x, batch_y, cosine=cosine, query_first=True, recall=recall, backend=backend
    )


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    recall: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """The graph that joins each point to its `k` nearest.

    A point with a NaN or infinite coordinate gets no edges, in or out.

    Args:
        x: `[n, d]`, the points.
        k: Neighbours of each point. It gets fewer if its graph has fewer.
        batch: `[n]`, the sorted graph id of each point. No edge crosses graphs.
        loop: A point may be its own neighbour. Otherwise it is left out by index, so a point with
            duplicates still gets exactly `k` edges.
        flow: "target_to_source" swaps the two rows of the result.
        cosine: Rank by cosine similarity, not by Euclidean distance.
        num_workers: Unused: `torch.set_num_threads` decides.
        batch_size: Unused: `batch` says all that is needed.
        recall: The share of the true neighbours that will do, as in `topk`. All by default.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        `[2, edges]`: row 0 is the neighbour, and row 1 the point. Edges are sorted by point, then
        nearest first; ties go to the lower index.

    Examples:
        >>> import torch
        >>> import gsl_kernels as gk
        >>> gk.knn_graph(torch.tensor([[0.0], [1.0], [3.0], [7.0]]), 1)
        tensor([[1, 0, 1, 2],
                [0, 1, 2, 3]])
    """
    x = as_points("x", x)
    batch, swapped = as_batch("batch", batch, x), is_query_first(flow)
    search = partial(nearest_edges, cosine=cosine, exclude_self=not loop, query_first=swapped)
    return search(x, x, k, batch, batch, recall=recall, backend=backend)


def _like_rows(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.int64)


@operator(_like_rows)
def nearest_rows(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, backend: str
) -> Tensor:
    """`nearest`, on checked points and with both batches or neither."""
    if len(x) and not len(y):
        raise ValueError("y must have a point to be nearest to, but is empty")
    if batch_x is not None and batch_y is not None and can_wait_for(x):
        check_batch("batch_x", batch_x)
        check_batch("batch_y", batch_y)
        graphs = batch_x.unique_consecutive()
        if len(missing := graphs[~torch.isin(graphs, batch_y.unique_consecutive())]):
            raise ValueError(f"batch_y must have each id of batch_x, but lacks {int(missing[0])}")
    rows, found = knn_edges(x, y, 1, batch_x, batch_y, False, "l2", True, backend, 1.0)
    return found.new_full((len(x),), -1).index_copy_(0, rows, found)


def nearest(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """For each point of `x`, its nearest point of `y`. The roles are the reverse of `knn`'s.

    A point with a NaN or infinite coordinate has no nearest point, and is no point's nearest.

    Args:
        x: `[n, d]`, the points to assign.
        y: `[m, d]`, the centres. Each graph that has points must have one.
        batch_x: `[n]`, the sorted graph id of each point of `x`. No pair crosses graphs.
        batch_y: `[m]`, the same for `y`.
        backend: "auto", or a name from `available_backends()`.

    Returns:
        `[n]`: rows of `y`, with ties to the lower index. It is -1 for a point that is not finite,
        or whose graph has no finite centre.

    Examples:
        >>> import torch
        >>> import gsl_kernels as gk
        >>> gk.nearest(torch.tensor([[0.0], [1.0], [4.0], [7.0]]), torch.tensor([[6.0], [0.0]]))
        tensor([1, 1, 0, 0])
    """
    y, x, batch_y, batch_x = as_clouds(x, y, batch_x, batch_y)
    return nearest_rows(x, y, batch_x, batch_y, backend)

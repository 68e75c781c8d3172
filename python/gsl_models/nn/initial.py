"""The graph that a model starts from when the data has no edges."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import gsl_kernels as gk

from .state import Layout


@torch.no_grad()
def knn_graph(x: Tensor, k: int, layout: Layout, **options: Any) -> gk.Graph:
    """The binary graph K of each node's `k` nearest by cosine. `options` go to `gk.topk`."""
    nearest = gk.topk(x, x, k, "cosine", batch=layout.batch, **options)
    return replace(nearest, values=torch.ones_like(nearest.values)).graph()


def nearest_graph(
    x: Tensor, k: int, layout: Layout, symmetric: bool, recall: float = 1.0
) -> gk.Graph:
    """IDGL's `Kᵀ / min(k, n)`, or `C^-½ Kᵀ C^-½` if `symmetric`.

    K is `knn_graph`, in which a node counts as its own neighbour, and C holds its column sums.
    """
    sizes = layout.sizes[layout.graph_ids]
    small, parts = sizes <= k, []
    if bool(small.any()):
        # K is all ones in a graph of k nodes or fewer, as most documents are, and either form
        # is 1/n everywhere: the inner product of these columns, with no search and no edge list.
        # The larger graphs' keys get ids of their own, and go unscored.
        ones, ids = small.to(x.dtype)[:, None], 2 * layout.graph_ids
        batches: Any = {"batch": ids, "key_batch": ids + ~small} if layout.num_graphs > 1 else {}
        parts.append(gk.threshold_graph(ones / sizes[:, None], ones, 0, "dot", **batches))
    if not parts or not bool(small.all()):
        rows = (~small).nonzero().squeeze(1) if parts else None
        graph = knn_graph(x, k, layout, rows=rows, recall=recall).T.scale(1 / k)
        parts.append(degree_normalized(graph) if symmetric else graph)
    return sum(parts[1:], parts[0]).cached()


def degree_normalized(graph: gk.Graph) -> gk.Graph:
    """`D^-½ A D^-½`, where D holds the row sums. A node with no edges keeps none."""
    degree = graph.degree()
    factor = torch.where(degree > 0, degree.rsqrt(), 0)
    return graph.scale(factor, factor)

"""IDGL's initial graph for data that has no edges."""

import torch
from torch import Tensor

import gsl_kernels as gk

from .state import Layout


@torch.no_grad()
def nearest_graph(x: Tensor, k: int, layout: Layout, symmetric: bool) -> gk.Graph:
    """`Kᵀ / min(k, n)`, or `C^-½ Kᵀ C^-½` if `symmetric`.

    K is the binary cosine kNN graph, with self counted, and C holds its column sums.
    """
    sizes = layout.sizes[layout.graph_ids]
    whole, parts = sizes <= k, []
    if bool(whole.any()):
        # K is all ones in a graph of k nodes or fewer, as most documents are, and either form
        # is 1/n everywhere: the inner product of these columns, with no search and no edge list.
        ones, share = whole.to(x.dtype)[:, None], (whole.to(x.dtype) / sizes)[:, None]
        parts.append(gk.threshold_graph(share, ones, 0.0, score="dot", batch=layout.batch))
    if not parts or not bool(whole.all()):
        rows = (~whole).nonzero().squeeze(1)
        nearest = gk.topk(x, x, k, "cosine", batch=layout.batch, rows=rows).indices
        edges = torch.stack((rows[:, None].expand_as(nearest).flatten(), nearest.flatten()))
        weights = torch.full(edges.shape[1:], 1 / k, dtype=x.dtype, device=x.device)
        graph = gk.Graph.from_edge_index(edges, weights, layout.num_nodes)
        if symmetric:
            counts = graph.degree()  # of K's columns, over k like the weights
            factor = torch.where(counts > 0, counts.rsqrt(), 0)
            graph = graph.scale(factor, factor)
        parts.append(graph)
    return sum(parts[1:], parts[0])

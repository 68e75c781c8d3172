"""IDGL's graph learner."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

import gsl_kernels as gk

from ..data.features import is_sparse
from .pool import best_nodes
from .state import Layout


class Similarity:
    """Links each node to the keys of its own graph that score above `epsilon`, or to the `top_k`.

    The keys are all nodes, or `anchors` drawn now: a count or a fraction of each graph's nodes.
    """

    def __init__(
        self,
        layout: Layout,
        epsilon: float,
        top_k: int | None,
        anchors: int | float | None,
        recall: float = 1.0,
    ) -> None:
        self.layout, self.epsilon, self.top_k, self.recall = layout, epsilon, top_k, recall
        self.anchors, self.key_layout = draw_anchors(anchors, layout)

    def keys(self, x: Tensor) -> Tensor:
        """The keys' rows of `x`, which is dense or sparse."""
        if self.anchors is None:
            return x
        return (x.to_sparse() if is_sparse(x) else x).index_select(0, self.anchors)

    def __call__(
        self, x: Tensor, score: gk.scores.Score, running: Tensor | None = None
    ) -> gk.Graph:
        """The graph of features `x`; or, given which graphs are `running`, of a ReLU's output."""
        epsilon, batch, key_batch = self.epsilon, None, None
        if self.layout.num_graphs > 1:
            batch, key_batch = self.layout.graph_ids, self.key_layout.graph_ids
            if running is not None:  # stopped graphs' keys get ids of their own, and go unscored
                batch, key_batch = 2 * batch, 2 * key_batch + ~running[key_batch]
        elif epsilon == 0 and running is not None and x.requires_grad:
            # A threshold of 0 only stops gradients to zeros of x, as the ReLU does anyway.
            # Without it, the graph has low rank.
            epsilon = -inf
        key = self.keys(x)
        if self.top_k is None:
            graph = gk.threshold_graph(x, key, epsilon, score, batch=batch, key_batch=key_batch)
            return graph.cached()  # both layers and the regulariser pass over it
        options = {"score": score, "batch": batch, "key_batch": key_batch}
        name = score, score.training, key.shape[0]
        top = self.layout.topk(name, x, key, self.top_k, self.recall, **options)
        return replace(top, values=top.values.relu()).graph()

    def between_nodes(self, graph: gk.Graph) -> gk.Graph:
        """A graph from nodes to keys, with each key in the column of its node."""
        if self.anchors is None:
            return graph
        (anchor, node), weights = graph.to_edge_index()
        edges = torch.stack((self.anchors[anchor], node))
        return gk.Graph.from_edge_index(edges, weights, self.layout.num_nodes)


def draw_anchors(count: int | float | None, layout: Layout) -> tuple[Tensor | None, Layout]:
    """A count or a fraction of each graph's nodes, at random, and their layout; None takes all."""
    if count is None:
        return None, layout
    return best_nodes(torch.rand(layout.num_nodes, device=layout.device), count, layout)

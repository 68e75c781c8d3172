"""Exact top-k over all pairs of nodes, with gradients, and without the n×m matrix."""

import sys

from . import distributed, scores
from .backends import available_backends
from .graph import Graph, evaluate
from .integrations.multihead import TopKMultiheadAttention
from .ops.attention import SparseTopKAttention, topk_attention
from .ops.fps import fps
from .ops.gram import gram_graph
from .ops.knn import knn, knn_graph, nearest
from .ops.radius import radius, radius_graph
from .ops.sampling import lowest_degree_nodes, sample_sizes
from .ops.score_graph import score_graph
from .ops.threshold import threshold_graph
from .ops.topk import TopK, edge_scores, topk
from .ops.topk_graph import topk_graph

__version__ = "0.1.0"

# A model pickled whole with 0.1.0, as `torch.save(model)` does, looks for its attention here.
sys.modules[f"{__name__}.attention"] = sys.modules[SparseTopKAttention.__module__]

__all__ = [
    "Graph",
    "SparseTopKAttention",
    "TopK",
    "TopKMultiheadAttention",
    "available_backends",
    "distributed",
    "edge_scores",
    "evaluate",
    "fps",
    "gram_graph",
    "knn",
    "knn_graph",
    "lowest_degree_nodes",
    "nearest",
    "radius",
    "radius_graph",
    "sample_sizes",
    "score_graph",
    "scores",
    "threshold_graph",
    "topk",
    "topk_attention",
    "topk_graph",
]

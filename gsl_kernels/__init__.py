"""Exact top-k over all pairs of nodes, with gradients, and without the n×m matrix."""

from . import distributed, scores
from .attention import SparseTopKAttention, topk_attention
from .backends import available_backends
from .graph import Graph, evaluate, threshold_graph
from .integrations.knn import knn, knn_graph
from .integrations.multihead import TopKMultiheadAttention
from .sampling import lowest_degree_nodes
from .selection import TopK, edge_scores, topk
from .ties import topk_graph

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "SparseTopKAttention",
    "TopK",
    "TopKMultiheadAttention",
    "available_backends",
    "distributed",
    "edge_scores",
    "evaluate",
    "knn",
    "knn_graph",
    "lowest_degree_nodes",
    "scores",
    "threshold_graph",
    "topk",
    "topk_attention",
    "topk_graph",
]

"""Exact top-k over all pairs of nodes, with gradients, and without the n×m matrix."""

from . import scores
from .attention import SparseTopKAttention, topk_attention
from .backends import available_backends
from .graph import Graph
from .sampling import lowest_degree_nodes
from .selection import TopK, edge_scores, topk

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "SparseTopKAttention",
    "TopK",
    "available_backends",
    "edge_scores",
    "lowest_degree_nodes",
    "scores",
    "topk",
    "topk_attention",
]

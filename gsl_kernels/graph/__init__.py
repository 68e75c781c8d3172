"""Weighted graphs behind one interface."""

from .base import Graph
from .requests import evaluate
from .stored import StoredGraph
from .threshold import threshold_graph

__all__ = ["Graph", "StoredGraph", "evaluate", "threshold_graph"]

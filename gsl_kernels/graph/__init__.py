"""Weighted graphs behind one interface."""

from .base import Graph
from .requests import evaluate
from .stored import StoredGraph

__all__ = ["Graph", "StoredGraph", "evaluate"]

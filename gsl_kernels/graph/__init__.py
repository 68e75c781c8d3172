"""Weighted graphs behind one interface."""

from .base import Graph
from .stored import StoredGraph

__all__ = ["Graph", "StoredGraph"]

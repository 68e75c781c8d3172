"""Weighted graphs behind one interface.

`base` has `Graph`, with its checks, and `evaluate`. Its kinds are `stored` (a list of edges),
`implicit` (a formula, recomputed in tiles), `low_rank` (two thin factors), `blocks` (a dense matrix
for each graph of a batch) and `streamed` (edges that a tree lists again at each use). The last
three act as implicit graphs where they have no short cut.
"""

from .base import Graph, evaluate
from .stored import StoredGraph

__all__ = ["Graph", "StoredGraph", "evaluate"]

"""Weighted graphs behind one interface.

`base` has `Graph`, with its checks, and `evaluate`. Its kinds are `stored` (a list of edges),
`implicit` (a formula, recomputed in tiles), `low_rank` (two thin factors) and `blocks` (a dense
matrix for each graph of a batch). The last two act as implicit graphs where they have no short cut.
"""

from .base import Graph, evaluate
from .stored import StoredGraph

__all__ = ["Graph", "StoredGraph", "evaluate"]

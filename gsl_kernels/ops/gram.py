"""`gram_graph`: the graph between the columns of another, through the rows that they share."""

from functools import partial
from math import inf

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..backends.dtypes import cast
from ..graph import Graph, blocks
from ..graph.low_rank import LowRankGraph
from ..primitives import checks
from ..primitives.registration import refuse_export
from .threshold import threshold_graph

MAX_ENTRIES = 2**22
"""The most entries of the n×m graph that are held at once."""


def gram_graph(graph: Graph, weight: Tensor) -> Graph:
    """The graph `Aᵀ diag(weight) A`, such as that between anchors through their nodes.

    Unless A has low rank, the result is computed now, in memory of m times the columns of the
    largest graph in A's batch. Pairs within one such graph may be listed with weight 0.

    Args:
        graph: A, n×m, of any kind.
        weight: `[n]`.

    Returns:
        An m×m graph.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> links = gk.Graph.from_edge_index(torch.tensor([[0, 1, 1], [0, 0, 2]]), None, (3, 2))
        >>> gk.gram_graph(links, torch.ones(3)).to_dense()
        tensor([[1., 1.],
                [1., 2.]])
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a Graph, got {type(graph).__name__}")
    refuse_export("gram_graph")
    n, m = graph.shape
    checks.check_vector("weight", weight, checks.FLOATS, graph.device, n)
    weight = cast(weight, graph.dtype)[:, None]
    products = partial(threshold_graph, eps=-inf, score="dot", backend=graph.backend)
    if isinstance(graph, LowRankGraph):
        return products(graph.T @ (weight * graph.left), graph.right)

    # Graphs of a batch do not meet, so column j of `picker` serves the j-th node of them all.
    spans = _linked_columns(graph)
    position = spans[0] - spans[1]
    width = int(position.max()) + 1 if m else 0
    picker = (position[:, None] == torch.arange(width, device=graph.device)).to(graph.dtype)

    def columns(picked: Tensor) -> Tensor:
        return graph.T @ (weight * (graph @ picked))

    parts = picker.split(max(MAX_ENTRIES // max(n, 1), 1), 1)
    compute = columns if len(parts) == 1 else partial(checkpoint, columns, use_reentrant=False)
    table = torch.cat([compute(part) for part in parts], 1)
    implicit = partial(products, table, picker, batch=spans[1], store=False)
    whole = width == m > 0  # one graph, whose matrix the table is
    places = [(range(m),) * 2] if whole else blocks.places_worth_keeping(spans, (m, m), width)
    if not places:
        return implicit()
    pairs = zip(places, blocks.split(table, [rows for rows, _ in places]), strict=True)
    matrices = {place: rows[:, : len(rows)] for place, rows in pairs}
    return blocks.BlockGraph(matrices, (m, m), graph.backend, implicit)


def _linked_columns(graph: Graph) -> Tensor:
    """`[3, m]`: each column, and the range of columns that rows may join it to, or none."""
    first, last = graph._column_ranges()
    col = torch.arange(graph.shape[1], device=graph.device)
    furthest = col.new_zeros(len(col) + 1).scatter_reduce(0, first, last, "amax").cummax(0).values
    ids = (furthest[col - 1] <= col).cumsum(0)
    start, stop = torch.searchsorted(ids, ids), torch.searchsorted(ids, ids, right=True)
    return torch.stack((col, start, torch.where(furthest[:-1] > col, stop, start)))

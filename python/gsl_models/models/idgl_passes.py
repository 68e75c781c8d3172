"""What IDGL's two layers and its regulariser compute from the learned graph A of each pass.

A layer applies f(A) = diag(A1)⁻¹ A, or with anchors f(A) f(Aᵀ). Each call of `gk.evaluate` may
score all pairs, however many results it gives, so the calls here are few and large.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gsl_kernels as gk

from ..nn import Layout

TINY = 1e-12
"""The least that a degree or a norm counts as."""
MANY_NODES = 1000
"""From this many nodes, computing only the wanted rows repays the cost of picking them out."""


@dataclass(eq=False)
class Pass:
    """What one pass leaves for the second layer, the loss and the output."""

    used: gk.Graph
    """A as it carries messages."""
    seen: gk.Graph
    """A as the regulariser and the stopping rule see it. Only dropout sets the two apart."""
    degree: Tensor
    """`[nodes]`: what f divides by."""
    anchor_degree: Tensor | None
    """`[anchors]`: the column sums."""
    embedding: Tensor
    running: Tensor
    """`[graphs]`: which had not yet stopped."""
    change: Tensor | None = None
    """`[graphs]`: what the stopping rule compared with its tolerance."""


class Penalty(NamedTuple):
    """The regulariser's weights α, β and γ, and the features and layout of its nodes."""

    smoothness: float
    barrier: float
    frobenius: float
    x: Tensor
    layout: Layout


def divide(sums: Tensor, degree: Tensor) -> Tensor:
    """Each row of `sums` over its degree. An empty row stays zero."""
    inverse = 1 / degree.clamp_min(TINY)
    return sums * (inverse if sums.dim() == 1 else inverse[:, None])


def first_layer(
    graph: gk.Graph, used: gk.Graph, x: Tensor, anchored: bool, requests: Sequence[Any]
) -> tuple[Tensor, tuple[Tensor, Tensor | None], list[Tensor]]:
    """f(A)·x, the degrees for a `Pass`, and the results of `requests`, without gradients.

    `used` is `graph` after any dropout that acts on f(A), and so leaves the degrees alone.
    """
    anchor_degree = None
    if anchored:
        back = graph.T.lazy
        sums, anchor_degree = gk.evaluate(back @ x, back.degree())
        x = divide(sums, anchor_degree)
    sums, degree, *results = gk.evaluate(used.lazy @ x, graph.lazy.degree(), *requests)
    return divide(sums, degree), (degree, anchor_degree), [y.detach() for y in results]


def second_layer(
    passes: Sequence[Pass], values: list[Tensor], wanted: Tensor | None, penalty: Penalty
) -> tuple[list[Tensor], Tensor]:
    """Each pass's f(A) times its `values`, and the regularisers as `[passes, graphs]`.

    Rows that are not `wanted` may be left zero.
    """
    anchored = passes[0].anchor_degree is not None
    graphs, degrees = [step.used for step in passes], [step.degree for step in passes]
    barrier_degrees: Any = [step.anchor_degree for step in passes] if anchored else degrees[:]
    if anchored:
        sums = (a.T @ v for a, v in zip(graphs, values, strict=True))
        values = list(map(divide, sums, barrier_degrees))
    elif penalty.barrier and passes[0].seen is not passes[0].used:
        barrier_degrees[0] = passes[0].seen.degree()

    requests, weights = _penalty_requests(passes, penalty)
    rows, nodes = None, len(passes[0].degree)
    if wanted is not None and nodes >= MANY_NODES:
        rows = wanted.unique()
        graphs, degrees = [a.take_rows(rows) for a in graphs], [d[rows] for d in degrees]
    results = gk.evaluate(*(a.lazy @ v for a, v in zip(graphs, values, strict=True)), *requests)
    products = list(map(divide, results, degrees))
    if rows is not None:
        products = [y.new_zeros(nodes, y.shape[1]).index_copy(0, rows, y) for y in products]
    return products, _penalties(results[len(passes) :], weights, barrier_degrees, penalty)


def _penalty_requests(passes: Sequence[Pass], penalty: Penalty) -> tuple[list[Any], list[float]]:
    """Each pass's `½ Σ_j A_ij ‖x_i - x_j‖²` and `Σ_j A_ij²` where they count, and their weights."""
    weights = [weight for weight in (penalty.smoothness, penalty.frobenius) if weight]
    requests = []
    for step in passes if weights else ():
        graph = step.seen
        if step.anchor_degree is not None:  # whose row sums are those of this graph
            graph = gk.gram_graph(graph, 1 / step.degree.clamp_min(TINY))
        requests += [graph.lazy.smoothness(penalty.x)] if penalty.smoothness else []
        requests += [graph.lazy.squared_norm()] if penalty.frobenius else []
    return requests, weights


def _penalties(
    sums: tuple[Tensor, ...], weights: list[float], degrees: list[Tensor], penalty: Penalty
) -> Tensor:
    """`(α·smoothness + γ·‖A‖²)/n² - β·Σ log(degree)/n`, as `[passes, graphs]`."""
    layout, sizes = penalty.layout, penalty.layout.sizes.clamp_min(1)[:, None]
    total = degrees[0].new_zeros(layout.num_graphs, len(degrees))
    for i, weight in enumerate(weights):
        total = total + weight * layout.sum(torch.stack(sums[i :: len(weights)], 1)) / sizes
    if penalty.barrier:
        logs = torch.stack(degrees, 1).clamp_min(TINY).log()
        total = total - penalty.barrier * layout.sum(logs)
    return (total / sizes).T

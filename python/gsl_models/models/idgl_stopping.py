"""IDGL's measure of how far its graph moved in one iteration."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import gsl_kernels as gk

from ..nn import Layout
from .idgl_passes import MANY_NODES, divide

ROUNDING = 1e-3
"""Well above the relative error of a norm in float32."""
SAMPLE = 16
"""One row in this many is compared before all are."""


@dataclass(eq=False)
class Change:
    """`‖Aᵗ - Aᵗ⁻¹‖²` over `‖A⁰‖²`, or with anchors over `‖Aᵗ‖²`, for each graph of a batch.

    The distance scores the earlier graph again, so two lower bounds are tried first: one from the
    rows' norms, and on a large graph the distance over some of its rows. Once both fail to exceed
    `tolerance`, the graph is settling, and later bounds would too.
    """

    previous: gk.Graph
    norms: Tensor
    """`[nodes]`: the squared norms of `previous`."""
    layout: Layout
    tolerance: float
    anchored: bool
    exact: bool
    """Whether the last value was, and all later ones will be, the change itself and no bound."""

    def __post_init__(self) -> None:
        self.scale = self.layout.sum(self.norms)

    def requests(self, graph: gk.Graph) -> list[Any]:
        """What `measure` needs of the new graph, for a call of `gk.evaluate` to include."""
        norms = [graph.lazy.squared_norm()] if self.anchored or not self.exact else []
        return [*norms, graph.lazy.squared_distance(self.previous)] if self.exact else norms

    @torch.no_grad()
    def measure(self, graph: gk.Graph, results: list[Tensor], running: Tensor) -> Tensor:
        """`[graphs]`: the change, or a bound on it above `tolerance`; NaN where not `running`."""
        previous, self.previous = self.previous, graph
        scale = self.layout.sum(results[0]) if self.anchored else self.scale

        def relative(rows: Tensor) -> Tensor:
            return divide(self.layout.sum(rows), scale).where(running, torch.nan)

        if self.exact:
            return relative(results[-1])
        a, b, self.norms = self.norms.sqrt(), results[0].sqrt(), results[0]
        bound = relative(((a - b).abs() - ROUNDING * (a + b)).relu().square())
        if len(bound) == 1 and len(a) >= MANY_NODES and bound <= self.tolerance:
            rows = torch.arange(0, len(a), SAMPLE, device=a.device)
            some = graph.take_rows(rows).squared_distance(previous.take_rows(rows))
            bound = relative(some * (1 - ROUNDING))
        self.exact = bool((bound <= self.tolerance).any())
        return relative(graph.squared_distance(previous)) if self.exact else bound

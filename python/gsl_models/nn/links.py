"""The learned graph of one IDGL pass: what it does to features, and what it adds to the loss.

Requests on implicit graphs are gathered into few calls of `gk.evaluate`, since each call scores
all pairs once, however many results it gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import gsl_kernels as gk

from ..data.features import is_sparse
from .blocks import Blocks, squared_distances
from .factored import Factored
from .rows import Moments, moments
from .segments import graph_sums, positions
from .state import Layout

TINY = 1e-12
ROUNDING = 1e-3
"""Well above the relative error of a norm in float32."""
BLOCK = 2**22
"""The most entries of a node-by-anchor matrix that are held at once."""
GROUPS = 16
"""The most passes in one call of `gk.evaluate`, which takes a limited number of tensors."""

Matrix = gk.Graph | Factored | Blocks
Requests = dict[str, Any]
Results = dict[str, Tensor]


def evaluate(groups: Sequence[Requests]) -> list[Results]:
    """Each request replaced by its result."""
    results = [dict(group) for group in groups]
    for start in range(0, len(results), GROUPS):
        chunk = results[start : start + GROUPS]
        pending = [(r, name) for r in chunk for name in r if not isinstance(r[name], Tensor)]
        values = gk.evaluate(*(r[name] for r, name in pending)) if pending else ()
        for (result, name), value in zip(pending, values, strict=True):
            result[name] = value
    return results


def least_distance(a: Tensor, b: Tensor) -> Tensor:
    """A lower bound on two graphs' `squared_distance`, from their `squared_norm`s."""
    if a.shape != b.shape:  # a factored graph gives only the total
        a, b = a.sum(0, keepdim=True), b.sum(0, keepdim=True)
    a, b = a.sqrt(), b.sqrt()
    return ((a - b).abs() - ROUNDING * (a + b)).relu().square()


def _picker(layout: Layout, places: Tensor, dtype: torch.dtype) -> Tensor:
    """A graph times this has, in each row, the entries at these places within the row's graph.

    The graphs of a batch do not meet, so one column serves the j-th node of them all.
    """
    return (positions(layout)[:, None] == places).to(dtype)


def _inverse(degree: Tensor) -> Tensor:
    return 1 / degree.clamp_min(TINY)[:, None]


@dataclass(eq=False)
class Penalty:
    """For each graph, `smoothness · ½ Σ A_ij ‖x_i - x_j‖² / n² - barrier · mean(log degree)
    + frobenius · ‖A‖² / n²`. A term whose weight is 0 costs nothing."""

    smoothness: float
    barrier: float
    frobenius: float
    x: Tensor
    layout: Layout

    @cached_property
    def _moments(self) -> Moments:
        return moments(self.x)

    @cached_property
    def _block_distances(self) -> list[Tensor]:
        return squared_distances(self.x, self.layout)

    def requests(self, graph: Matrix) -> Requests:
        """All that `total` needs but the degrees."""
        wanted: Requests = {}
        if self.smoothness:
            wanted["smoothness"] = self._smoothness(graph)
        if self.frobenius:
            wanted["frobenius"] = graph.lazy.squared_norm()
        return wanted

    def _smoothness(self, graph: Matrix) -> Any:
        if isinstance(graph, Factored):
            return graph.smoothness(self._moments)
        if isinstance(graph, Blocks):
            return graph.smoothness(self._block_distances)
        return graph.lazy.smoothness(self.x)

    def of_columns(self, weights: Tensor) -> Results:
        """The results of `requests` for a graph given densely, as `_picker` lays it out."""
        results = {}
        if self.smoothness:
            results["smoothness"] = (weights * self._distances).sum(1) / 2
        if self.frobenius:
            results["frobenius"] = weights.square().sum(1)
        return results

    @cached_property
    def _distances(self) -> Tensor:
        """`‖x_i - x_j‖²` in that layout, and anything finite past the end of a graph."""
        x, layout = self.x, self.layout
        places = torch.arange(int(layout.sizes.max()), device=x.device)
        picker = _picker(layout, places, x.dtype)
        if not is_sparse(x):
            return -(gk.threshold_graph(x, x, -torch.inf, "l2", batch=layout.batch) @ picker)
        inner = gk.threshold_graph(x, x, -torch.inf, "dot", batch=layout.batch) @ picker
        squares, columns = self._moments[0], layout.ptr[layout.graph_ids, None] + places
        return squares[:, None] + squares[columns.clamp_max(len(squares) - 1)] - 2 * inner

    def total(self, results: Results, degree: Tensor) -> Tensor:
        sizes = self.layout.sizes.clamp_min(1)
        total = degree.new_zeros(len(sizes))
        for name in ("smoothness", "frobenius"):
            if name in results:
                total = total + getattr(self, name) * graph_sums(results[name], self.layout)
        total = total / sizes
        if self.barrier:
            total = total - self.barrier * graph_sums(degree.clamp_min(TINY).log(), self.layout)
        return total / sizes


@dataclass(eq=False)
class Links:
    """A graph A over all pairs of nodes, which acts as `diag(A1)⁻¹ A`.

    Call `begin` for the first layer; then `finish`, on the results of `requests`, for the second.
    """

    graph: Matrix
    """A. Its row sums normalise `used`."""
    used: Matrix
    """A as it carries messages."""
    seen: Matrix
    """A as the regulariser and the stopping rule see it. Only dropout sets the three apart."""
    found: Results = field(init=False)
    """The results of `begin`."""
    read: tuple[Tensor, gk.Graph] | None = field(default=None, kw_only=True)
    """Distinct rows, and those rows of `used`: all that the second layer need compute."""

    def begin(self, values: Tensor, others: Requests) -> Tensor:
        """The product with `values`. `others` are evaluated in the same pass."""
        wanted = {"product": self.used.lazy @ values, "degree": self.graph.lazy.degree()}
        (self.found,) = evaluate([wanted | others])
        return self.found["product"] * _inverse(self.found["degree"])

    def requests(self, values: Tensor, penalty: Penalty) -> Requests:
        wanted = penalty.requests(self.seen) | {"product": self._last(values)}
        if penalty.barrier and self.seen is not self.graph:
            wanted["degree"] = self.seen.lazy.degree()
        return wanted

    def _last(self, values: Tensor) -> Any:
        return (self.used if self.read is None else self.read[1]).lazy @ values

    def finish(self, results: Results, penalty: Penalty) -> tuple[Tensor, Tensor]:
        """The product with the `values` of `requests`, and each graph's regulariser."""
        degree, product = self.found["degree"], results["product"]
        if self.read is not None:
            whole = product.new_zeros(len(degree), product.shape[1])
            product = whole.index_copy(0, self.read[0], product)
        return product * _inverse(degree), penalty.total(results, results.get("degree", degree))

    def to_graph(self) -> gk.Graph:
        """The normalised graph."""
        graph = self.used if isinstance(self.used, gk.Graph) else self.used.to_graph()
        return graph.scale(_inverse(self.found["degree"])[:, 0])


@dataclass(eq=False)
class AnchorLinks(Links):
    """A graph R from nodes to `anchors`, which acts as `diag(R1)⁻¹ R diag(Rᵀ1)⁻¹ Rᵀ`.

    Its `Penalty` is over the anchors.
    """

    graph: gk.Graph | Factored
    anchors: Tensor

    def begin(self, values: Tensor, others: Requests) -> Tensor:
        back = self.graph.T.lazy
        wanted = {"product": back @ values, "columns": back.degree()}
        (self.found,) = evaluate([wanted | others])
        gathered = self.found["product"] * _inverse(self.found["columns"])
        first = self.found
        out = super().begin(gathered, {})
        self.found = first | self.found
        return out

    def requests(self, values: Tensor, penalty: Penalty) -> Requests:
        gathered = (self.graph.T @ values) * _inverse(self.found["columns"])
        wanted = {"product": self._last(gathered)}
        if penalty.smoothness or penalty.frobenius:
            wanted |= self._between_anchors(penalty)
        return wanted

    def finish(self, results: Results, penalty: Penalty) -> tuple[Tensor, Tensor]:
        # The row sums of Rᵀ diag(R1)⁻¹ R are R's column sums.
        return super().finish(results | {"degree": self.found["columns"]}, penalty)

    def to_graph(self) -> gk.Graph:
        """`diag(R1)⁻¹ R`, with each anchor in the column of its node."""
        (anchor, node), weights = super().to_graph().to_edge_index()
        edges = torch.stack((self.anchors[anchor], node))
        return gk.Graph.from_edge_index(edges, weights, len(self.found["degree"]))

    def _between_anchors(self, penalty: Penalty) -> Requests:
        """The penalty's terms on `Rᵀ diag(R1)⁻¹ R`."""
        r, inverse, layout = self.graph, _inverse(self.found["degree"]), penalty.layout
        if isinstance(r, Factored):
            return penalty.requests(Factored(r.right @ (r.left.T @ (inverse * r.left)), r.right))
        places = torch.arange(int(layout.sizes.max()), device=inverse.device)
        blocks = places.split(max(BLOCK // len(inverse), 1))

        def columns(block: Tensor) -> Tensor:
            return r.T @ (inverse * (r @ _picker(layout, block, inverse.dtype)))

        if len(blocks) == 1:
            return penalty.of_columns(columns(places))
        parts = [checkpoint(columns, block, use_reentrant=False) for block in blocks]
        return penalty.of_columns(torch.cat(parts, 1))

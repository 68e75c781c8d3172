"""A graph of inner products that its threshold does not cut: the product of two thin matrices."""

from __future__ import annotations

from dataclasses import dataclass
from operator import mul
from typing import Any

import torch
from torch import Tensor

from ..backends.csr import CSR
from ..backends.dtypes import cast
from ..primitives.registration import known_finite
from .base import Factor, Graph
from .implicit import ImplicitGraph
from .matmul import adjacency_matmul
from .passes import Answer, Signal
from .stored import StoredGraph

NODES_PER_FEATURE = 4
"""With fewer rows or columns than this for each feature, sums of squares are quicker in tiles."""


def cuts_nothing(query: Tensor, key: Tensor, eps: float) -> bool:
    """Whether the features' signs prove that `query @ key.T` is the graph cut at `eps <= 0`.

    Scores of exactly 0 may be cut by `eps = 0`: that changes no weight, but it stops gradients.
    """
    learns, query, key = query.requires_grad or key.requires_grad, query.detach(), key.detach()
    if eps == -torch.inf:
        return known_finite(query) and known_finite(key)
    if min(map(mul, query[0, :32].tolist(), key[-1, :32].tolist())) < 0:  # the usual, quick answer
        return False
    query_ends, key_ends = (torch.stack((x.amin(0), x.amax(0))) for x in (query, key))
    corners = query_ends[:, None] * key_ends
    if not (known_finite(corners) and corners.min() >= 0):
        return False
    return eps < 0 or not learns or bool(corners.amin((0, 1)).any())


@dataclass(eq=False, repr=False, kw_only=True)
class LowRankGraph(ImplicitGraph):
    """An implicit graph that equals `left @ right.T`, so its sums take time linear in n + m."""

    left: Tensor
    right: Tensor
    kind = "low rank"

    @property
    def T(self) -> LowRankGraph:
        return with_factors(super().T, self.right, self.left)

    def _scale(self, rows: Factor, cols: Factor) -> ImplicitGraph:
        sides = []
        for side, factor in ((self.left, rows), (self.right, cols)):
            if factor is not None:
                if isinstance(factor, Tensor):
                    factor = factor.to(side, copy=True)[..., None]
                side = side * factor
                if not known_finite(side):
                    return super()._scale(rows, cols)
            sides.append(side)
        return with_factors(super()._scale(rows, cols), *sides)

    def _take(self, rows: Tensor, cols: Tensor | None) -> LowRankGraph:
        right = self.right if cols is None else self.right.index_select(0, cols)
        return with_factors(super()._take(rows, cols), self.left.index_select(0, rows), right)

    def _to(self, like: Tensor, backend: str) -> LowRankGraph:
        return with_factors(super()._to(like, backend), self.left.to(like), self.right.to(like))

    def _cached(self) -> Graph:
        return self

    def _multiply(self, x: Tensor) -> Tensor:
        return self._through(self.left, self.right, cast(x, self.dtype))

    def _degree(self) -> Tensor:
        return adjacency_matmul(self.left, self.right.sum(0)[:, None], self.backend).squeeze(1)

    def _squared_norm(self) -> Answer:
        if not self._is_thin():
            return super()._squared_norm()
        return (self._through(self.left, self.right, self.right) * self.left).sum(1).clamp_min(0)

    def _squared_distance(self, other: Graph) -> Answer:
        if not isinstance(other, LowRankGraph) or other.dtype != self.dtype:
            return super()._squared_distance(other)
        if other.left.shape != self.left.shape or not self._is_thin():
            return super()._squared_distance(other)
        # A - B = step @ right.T + left @ right_step.T. Unlike in ‖A‖² + ‖B‖² - 2 A·B, no large
        # terms cancel when the factors are close, as those of a graph that is converging are.
        step, left, right = self.left - other.left, other.left, self.right
        right_step = step if (right is self.left and other.right is left) else right - other.right
        cross = self._through(left, right_step, right)
        total = self._through(step, right, right).add_(cross, alpha=2).mul(step)
        return total.addcmul_(self._through(left, right_step, right_step), left).sum(1).clamp_min(0)

    def _smoothness(self, signal: Signal) -> Answer:
        factors = signal.once(_distance_factors, self.dtype, self.backend)
        if factors is None:
            return super()._smoothness(signal)
        own, other = factors
        sums = own @ (other.T @ cast(self.right, own.dtype))
        return (self.left * cast(sums, self.dtype)).sum(1)

    def _through(self, left: Tensor, right: Tensor, x: Tensor) -> Tensor:
        """`left @ (right.T @ x)`."""
        return adjacency_matmul(left, adjacency_matmul(right.T, x, self.backend), self.backend)

    def _is_thin(self) -> bool:
        return NODES_PER_FEATURE * self.left.shape[1] <= min(self.shape)


def with_factors(graph: ImplicitGraph, left: Tensor, right: Tensor) -> LowRankGraph:
    return LowRankGraph(graph.terms, graph.grid, left=left, right=right)


def _distance_factors(x: Tensor | CSR, dtype: torch.dtype, backend: str) -> Any:
    """U and V, dense or as graphs, with `U @ V.T = ½‖x_i - x_j‖²`; or None to use the tiles.

    With h = ½‖x‖², they are `[-x, h, 1]` and `[x, 1, h]`. Dense rows are centred and widened
    first, so that they lose no more than direct differences would.
    """
    if not known_finite(x if isinstance(x, Tensor) else x.values):
        return None
    if isinstance(x, Tensor):
        x = x.double() - x.detach().double().mean(0)
        halves = x.square().sum(1, keepdim=True) / 2
        ones = torch.ones_like(halves)
        return torch.cat((-x, halves, ones), 1), torch.cat((x, ones, halves), 1)
    if x.width > len(x.col):  # Vᵀ would be mostly empty rows, up to 2³¹ of them
        return None
    x = x._replace(values=cast(x.values, dtype))
    halves, nodes = x.squared_norms() / 2, torch.arange(x.shape[0], device=x.col.device)
    ones, row = torch.ones_like(halves), torch.cat((x.rows(), nodes, nodes))
    col = torch.cat((x.col, nodes * 0 + x.width, nodes * 0 + x.width + 1))
    sides = (-x.values, halves, ones), (x.values, ones, halves)
    shape = len(nodes), x.width + 2
    return [StoredGraph(row, col, torch.cat(side), shape, 1, backend) for side in sides]

"""A graph held as the product of two thin matrices."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import gsl_kernels as gk

from .rows import Moments


@dataclass(eq=False)
class Factored:
    """`A = left @ rightᵀ`, with the methods of `Graph` that IDGL calls, in time linear in n.

    Cosines of non-negative vectors are never negative, so a threshold of 0 cuts nothing, and
    IDGL's graph is exactly such a product. What `Graph` gives for each row is summed here.
    """

    left: Tensor
    right: Tensor

    @property
    def lazy(self) -> "Factored":
        """Nothing is gained by waiting: each "request" is its own result."""
        return self

    @property
    def T(self) -> "Factored":
        return Factored(self.right, self.left)

    def __matmul__(self, x: Tensor) -> Tensor:
        return self.left @ (self.right.T @ x)

    def degree(self) -> Tensor:
        return self.left @ self.right.sum(0)

    def squared_norm(self) -> Tensor:
        return self._inner(self)[None]

    def smoothness(self, moments: Moments) -> Tensor:
        """For a symmetric A, whose pairwise sum is `Σ_i d_i ‖x_i‖² - tr(xᵀAx)`."""
        squares, columns = moments
        left = columns @ self.left
        right = left if self.right is self.left else columns @ self.right
        return (self.degree() @ squares - (left * right).sum())[None]

    @torch.no_grad()
    def squared_distance(self, other: "Factored | gk.Graph") -> Tensor:
        """In float64, as it can be a millionth of the three terms that it comes from."""
        if isinstance(other, Factored):
            inner, norm = self._double._inner(other._double), other._exact_norm
        else:
            product, rows = gk.evaluate(other.lazy @ self.right, other.lazy.squared_norm())
            inner, norm = (product * self._double.left).sum(), rows.double().sum()
        return (self._exact_norm + norm - 2 * inner).clamp_min(0)[None].to(self.left.dtype)

    def to_graph(self) -> gk.Graph:
        return gk.threshold_graph(self.left, self.right, 0.0, score="dot")

    def _inner(self, other: "Factored") -> Tensor:
        """`Σ_ij A_ij B_ij`."""
        left = self.left.T @ other.left
        same = self.right is self.left and other.right is other.left
        return (left * (left if same else self.right.T @ other.right)).sum()

    @cached_property
    def _double(self) -> "Factored":
        left = self.left.detach().double()
        return Factored(left, left if self.right is self.left else self.right.detach().double())

    @cached_property
    def _exact_norm(self) -> Tensor:
        return self._double._inner(self._double)

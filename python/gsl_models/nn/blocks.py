"""The thresholded weighted cosines of a batch of small graphs, with a matrix for each graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

import gsl_kernels as gk

from .state import Layout

MAX_PAIRS = 2**24
"""The most scores that one pass keeps: 64 MB in float32."""
MIN_WIDTH = 256
"""Narrower scores are as quick to compute again as to read."""
MIN_WORK = 2**23
"""The multiply-adds for a graph's scores that repay a loop over graphs."""
WIDE = 1024
"""From this width, the CPU's products repay the work of using symmetry and zeros."""
STRIP = 96
"""The fewest rows that keep a matrix product efficient."""
FEW = 0.1
"""Up to this share of non-zeros, a product is quicker over them alone."""


def worth_keeping(layout: Layout, width: int) -> bool:
    """Whether scores of this width fit the budget, and are quicker kept than recomputed."""
    if width < MIN_WIDTH:
        return False
    pairs = int(layout.sizes.square().sum())
    return pairs <= MAX_PAIRS and pairs * width >= MIN_WORK * layout.num_graphs


def squared_distances(x: Tensor, layout: Layout) -> list[Tensor]:
    """`‖x_i - x_j‖²` within each graph."""
    centred = (rows - rows.mean(0) for rows in x.split(layout.sizes.tolist()))
    grams = map(_gram, centred)
    return [(gram.diagonal()[:, None] + gram.diagonal()).sub_(gram, alpha=2) for gram in grams]


def _heads(x: Tensor, weight: Tensor) -> Tensor:
    return gk.scores.unit_rows(x[:, None] * weight).flatten(1)


def _is_wide(x: Tensor) -> bool:
    return x.is_cpu and x.shape[1] >= WIDE


def _gram(x: Tensor) -> Tensor:
    """`x @ x.T`, from the strips of its lower triangle."""
    strips = len(x) // STRIP
    if strips < 2 or not _is_wide(x):
        return x @ x.T
    gram, start = x.new_empty(len(x), len(x)), 0
    for rows in x.tensor_split(strips):
        end = start + len(rows)
        gram[start:end, :end] = strip = rows @ x[:end].T
        gram[:start, start:end] = strip[:, :start].T
        start = end
    return gram


def _times(a: Tensor, x: Tensor) -> Tensor:
    """`a @ x`, over the non-zeros of `a` if they are few."""
    if not _is_wide(x) or int(a.count_nonzero()) > FEW * a.numel():
        return a @ x
    return Blocks([a]).to_graph() @ x


class _Cosines(Function):
    """The heads are far larger than the result, so the backward pass makes them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scores = torch.threshold_(_gram(_heads(x, weight)).div_(len(weight)), epsilon, 0)
        ctx.save_for_backward(x, weight, scores)
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scores = ctx.saved_tensors
        x, weight = x.detach().requires_grad_(ctx.needs_input_grad[0]), weight.detach()
        with torch.enable_grad():
            heads = _heads(x, weight.requires_grad_())
        grad = grad.masked_fill(scores == 0, 0).div_(len(weight))
        heads.backward(_times(grad + grad.T, heads))
        return x.grad, weight.grad, None


@dataclass(eq=False)
class Blocks:
    """A block-diagonal graph, with the methods of `Graph` that IDGL calls.

    A training step uses each score several times, and an implicit graph computes it each time.
    """

    parts: list[Tensor]
    """`[n, n]` for each graph, or `[n, 0]` if it was left out."""

    @staticmethod
    def of(x: Tensor, weight: Tensor, epsilon: float, layout: Layout, wanted: Tensor) -> "Blocks":
        """`threshold_graph` under `WeightedCosine`, for `epsilon ≥ 0` and the `wanted` graphs."""
        pairs = zip(x.split(layout.sizes.tolist()), wanted.tolist(), strict=True)
        return Blocks(
            [
                _Cosines.apply(rows, weight, epsilon) if keep else x.new_zeros(len(rows), 0)
                for rows, keep in pairs
            ]
        )

    @property
    def lazy(self) -> "Blocks":
        """Nothing is gained by waiting: each "request" is its own result."""
        return self

    def __matmul__(self, x: Tensor) -> Tensor:
        pairs = zip(self.parts, x.split([len(a) for a in self.parts]), strict=True)
        return torch.cat([a @ rows[: a.shape[1]] for a, rows in pairs])

    def degree(self) -> Tensor:
        return torch.cat([a.sum(1) for a in self.parts])

    def squared_norm(self) -> Tensor:
        return torch.cat([a.square().sum(1) for a in self.parts])

    def smoothness(self, distances: list[Tensor]) -> Tensor:
        """`distances` is what `squared_distances` gives for the features."""
        pairs = zip(self.parts, distances, strict=True)
        return Blocks([a * d[:, : a.shape[1]] for a, d in pairs]).degree() / 2

    @torch.no_grad()
    def squared_distance(self, other: "Blocks") -> Tensor:
        """0 for a graph that this leaves out. `other` must have all the rest."""
        pairs = zip(self.parts, other.parts, strict=True)
        return Blocks([a - b[:, : a.shape[1]] for a, b in pairs]).squared_norm()

    def to_graph(self) -> gk.Graph:
        edges, weights, count = [], [], 0
        for a in self.parts:
            row, col = a.detach().nonzero(as_tuple=True)
            edges.append(torch.stack((col, row)) + count)
            weights.append(a[row, col])
            count += len(a)
        return gk.Graph.from_edge_index(torch.cat(edges, 1), torch.cat(weights), count)

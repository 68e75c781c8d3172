"""The graph terms of DGSLN's hybrid loss (Eq. 11 to 14)."""

from dataclasses import dataclass
from math import log

from torch import Tensor

import gsl_kernels as gk

from ..data.features import to_dense
from .choices import one_of
from .state import Layout


def _kl(graph: gk.Graph, x: Tensor) -> Tensor:
    """`Σ_j S_ij KL(softmax x_i ‖ softmax x_j)` for each row."""
    log_p = to_dense(x).log_softmax(1)
    return (log_p.exp() * (graph.degree()[:, None] * log_p - graph @ log_p)).sum(1)


@dataclass(frozen=True)
class Regularizer:
    """For each scored node i of a learned graph S,

        smoothness · Σ_j S_ij φ(x_i, x_j) - barrier · log d_i + frobenius/2 · Σ_j S_ij²

    where d holds the degrees of (S + Sᵀ)/2. A weight of 0 turns its term off, at no cost.

    Args:
        smoothness: The weight of the distances between neighbours.
        barrier: The weight of the log barrier, which keeps nodes connected.
        frobenius: The weight of the squared norm.
        divergence: φ: "squared" distance, or "kl" between the softmaxes of the features.
        reduction: The "mean" or "sum" over a graph's scored nodes. Graphs are averaged either way.

    Examples:
        >>> import torch, gsl_kernels as gk
        >>> from gsl_models.nn import Regularizer, State
        >>> x = torch.randn(20, 4)
        >>> Regularizer()(gk.topk_graph(x, x, 3), x, State.of(x).layout).shape
        torch.Size([])
    """

    smoothness: float = 5e-4
    barrier: float = 0.1
    frobenius: float = 0.01
    divergence: str = "squared"
    reduction: str = "mean"

    def __post_init__(self) -> None:
        one_of("divergence", self.divergence, ("squared", "kl"))
        one_of("reduction", self.reduction, ("mean", "sum"))

    def __call__(
        self,
        graph: gk.Graph,
        x: Tensor,
        layout: Layout,
        rows: Tensor | None = None,
        normalized: bool = False,
    ) -> Tensor | float:
        """The regulariser of a learned graph.

        Args:
            graph: S, n×n.
            x: `[n, d]`, dense or sparse.
            layout: Which nodes make up which graph.
            rows: The scored nodes, if not all.
            normalized: Whether each of their rows is known to sum to 1.

        Returns:
            A tensor of one number, or 0.0 if all weights are 0.
        """
        terms = []
        if self.smoothness and self.divergence == "kl":
            terms.append((self.smoothness, _kl(graph, x)))
        elif self.smoothness:
            terms.append((2 * self.smoothness, graph.smoothness(x)))
        if self.barrier and normalized:
            terms.append((-self.barrier, graph.T.degree().log1p()))
        elif self.barrier:
            degree = graph.degree() + graph.T.degree()
            terms.append((-self.barrier, degree.clamp_min(1e-12).log()))
        if self.frobenius:
            terms.append((self.frobenius / 2, graph.squared_norm()))
        if not terms:
            return 0.0
        total = terms[0][1].new_full((), self.barrier * log(2))  # the degrees above are doubled
        for weight, term in terms:
            total = total.add(term, alpha=weight)
        if rows is not None:
            total = total.index_select(0, rows)
        if self.reduction == "sum":
            return total.sum() / layout.num_graphs
        return layout.mean(total, rows)

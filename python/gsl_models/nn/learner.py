"""DGSLN's structure learning: score, sparsify, fuse (Eq. 2 to 9)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import gsl_kernels as gk

from ..data.features import matmul, to_dense
from .choices import one_of
from .gates import Fusion
from .regularizer import Regularizer
from .state import Layout, State
from .whole_rows import full_softmax, full_sparsemax

SCORES: dict[str, Callable[[int], str | gk.scores.Score]] = {
    "additive": gk.scores.Additive,
    "gatv2": gk.scores.GATv2,
    "mlp": gk.scores.WeightedL1,
    "weighted-cosine": gk.scores.WeightedCosine,
    "cosine": lambda _: "cosine",
    "l2": lambda _: "l2",
    "dot": lambda _: "dot",
}
SPARSIFIERS = ("topk", "dense", "sparsemax", "knn")
TIES = ("first", "all")
_PAPER = Regularizer()


class GraphLearner(nn.Module):
    """Learns a graph from node features, and fuses it with a given one.

    Args:
        in_channels: The width of the features.
        k: Neighbours for each node, itself among the candidates.
        score: "additive", "gatv2", "mlp", "weighted-cosine", "cosine", "l2", "dot", or a
            `gk.scores` module. Under the paper's "additive" score all nodes of a graph pick the
            same k neighbours; the others depend on the pair.
        projection: The width of a learned linear map applied before scoring; 0 for none.
        scale: A factor on the scores, the inverse of a temperature.
        sample: The Fast form. Only this many nodes of each graph (an int) or this fraction of
            them (a float) get neighbours: those of lowest in-degree.
        sparsifier: "topk" (softmax of the best k), "knn" (best k of the softmax), or the whole
            row's "dense" softmax or "sparsemax".
        ties: Under "topk", "first" keeps exactly k neighbours, and "all" also every node that
            ties with the k-th.
        symmetric: Fuse (S + Sᵀ)/2, so that a node also hears from those that chose it.
        fusion: "scalar", "feature" or "node" gates, "average", or "learned" alone.
        gate: The starting gate of the learned graph; the given graph's starts at 1.
        num_nodes: The size of the one graph that "node" gates fit.
        regularizer: The terms of the loss, or None.
        recall: Under "topk" and "first", the share of the true neighbours that will do, as in
            `gk.topk`. Within a model, each search starts from the last.

    Examples:
        >>> import torch, gsl_models as gm
        >>> learner = gm.GraphLearner(8, k=3, score="cosine", projection=4)
        >>> edge_index, edge_weight, loss = learner(torch.randn(10, 8))
        >>> edge_index.shape, edge_weight.shape, loss.shape
        (torch.Size([2, 30]), torch.Size([30]), torch.Size([]))
    """

    recall = 1.0  # for a module pickled without it

    def __init__(
        self,
        in_channels: int,
        k: int = 4,
        score: str | gk.scores.Score = "additive",
        *,
        projection: int = 0,
        scale: float = 1.0,
        sample: int | float | None = None,
        sparsifier: str = "topk",
        ties: str = "first",
        symmetric: bool = False,
        fusion: str = "scalar",
        gate: float = 0.2,
        num_nodes: int | None = None,
        regularizer: Regularizer | None = _PAPER,
        recall: float = 1.0,
    ) -> None:
        super().__init__()
        self.sparsifier = one_of("sparsifier", sparsifier, SPARSIFIERS)
        self.ties = one_of("ties", ties, TIES)
        if ties == "all" and sparsifier != "topk":
            raise ValueError(f"ties='all' has no effect under sparsifier={sparsifier!r}")
        if k < 1:
            raise ValueError(f"k must be at least 1, got {k}")
        self.in_channels, self.k, self.scale, self.recall = in_channels, k, scale, recall
        self.sample, self.symmetric, self.regularizer = sample, symmetric, regularizer
        width = projection or in_channels
        self.projection = None
        if projection:
            self.projection = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_channels, width)))
        named = isinstance(score, str)
        self.score = SCORES[one_of("score", score, SCORES)](width) if named else score
        self.fusion = Fusion(fusion, width, gate, num_nodes)

    def reset_parameters(self) -> None:
        """Draws the weights afresh, and resets the gates."""
        if self.projection is not None:
            nn.init.xavier_uniform_(self.projection)
        if not isinstance(self.score, str):
            self.score.reset_parameters()
        self.fusion.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Learns and fuses.

        Args:
            x: `[nodes, in_channels]`, dense or sparse.
            edge_index: `[2, edges]`, the given graph, if there is one.
            edge_weight: `[edges]`; ones by default.
            batch: `[nodes]`, the sorted graph id of each node. No learned edge crosses graphs.

        Returns:
            The fused graph's `edge_index` and `edge_weight`, and the scalar to add to the loss.
        """
        state = self.step(State.of(x, edge_index, edge_weight, batch))
        return *state.graph.to_edge_index(), state.penalty()

    def step(self, state: State, regularize: bool = True, features: Tensor | None = None) -> State:
        """`forward` on a `State`. `features`, if given, are scored in place of `state.x`."""
        layout, loss = state.layout, state.regularizer
        h = self._project(state.x if features is None else features)  # W x, in Eq. 2
        learned = self._learn_once(h, layout)  # S, by Eq. 2 to 6
        if regularize and self.regularizer is not None:  # Eq. 10 to 14
            rows, sums_to_one = self._queries(layout), self.sparsifier != "knn"
            loss = loss + self.regularizer(learned, state.x, layout, rows, sums_to_one)
        if self.symmetric:
            learned = (learned + learned.T).scale(0.5)
        fused = self.fusion(learned, state.graph, h)  # Aˡ = w_s ⊗ S + w_a ⊗ Aˡ⁻¹, Eq. 9
        return state._replace(graph=fused, regularizer=loss)

    def learn(self, x: Tensor, layout: Layout) -> gk.Graph:
        """The learned graph S alone, from projected features `[nodes, width]`."""
        # α_ij, Eq. 2, within each graph
        options: dict[str, Any] = {"score": self.score, "scale": self.scale, "batch": layout.batch}
        rows = self._queries(layout)  # Eq. 3
        if self.sparsifier == "topk" and self.ties == "first" and self.recall != 1:
            name = self, self.training  # dropout moves the rows far from those of evaluation
            return layout.topk(name, x, x, self.k, self.recall, rows=rows, **options).softmax()
        if self.sparsifier == "topk":  # S = softmax(M(α, k)), Eq. 5 and 6
            return gk.topk_graph(x, x, self.k, ties=self.ties, rows=rows, **options)
        best = partial(gk.topk, x, x, **options)  # the ablations of Table 6
        if self.sparsifier == "sparsemax":
            return full_sparsemax(best, layout, rows)
        return full_softmax(best, layout, rows, self.k if self.sparsifier == "knn" else None)

    @property
    def is_constant(self) -> bool:
        """Whether training leaves `learn` as it is, and changes only the gates."""
        return self.projection is None and isinstance(self.score, str)

    def _learn_once(self, h: Tensor, layout: Layout) -> gk.Graph:
        """`learn`, but a graph that training cannot change is kept for the next epoch."""
        if self.is_constant and not h.requires_grad:
            return layout.cached(self, lambda: self.learn(h, layout), h)
        return self.learn(h, layout)

    def _project(self, x: Tensor) -> Tensor:
        if x.dim() != 2 or x.shape[1] != self.in_channels:
            raise ValueError(f"x must have shape [nodes, {self.in_channels}], got {list(x.shape)}")
        if self.projection is not None:
            return matmul(x, self.projection)
        weighted = isinstance(self.score, gk.scores.WeightedCosine)
        return x if weighted or self.score in ("dot", "cosine") else to_dense(x)

    def _queries(self, layout: Layout) -> Tensor | None:
        return None if self.sample is None else layout.lowest_degree(self.sample)

    def extra_repr(self) -> str:
        score = f", score={self.score!r}" if isinstance(self.score, str) else ""
        sample = "" if self.sample is None else f", sample={self.sample}"
        return f"{self.in_channels}, k={self.k}{score}{sample}"

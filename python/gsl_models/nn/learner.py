"""DGSLN's structure learning: score, sparsify, fuse (Eq. 2 to 9)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import gsl_kernels as gk

from ..data.features import matmul, to_dense
from .choices import unknown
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


def _takes_sparse(score: str | gk.scores.Score) -> bool:
    return score in ("dot", "cosine") or isinstance(score, gk.scores.WeightedCosine)


class GraphLearner(nn.Module):
    """Learns a graph from node features, and fuses it with a given one.

    Args:
        in_channels: The width of the features.
        k: Neighbours for each node, itself among the candidates.
        score: A name from `SCORES`, or a `gk.scores` module. Under the paper's "additive" score
            all nodes of a graph pick the same k neighbours; the others are pairwise.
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
    """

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
    ) -> None:
        super().__init__()
        if isinstance(score, str) and score not in SCORES:
            raise unknown("score", score, SCORES)
        if sparsifier not in SPARSIFIERS:
            raise unknown("sparsifier", sparsifier, SPARSIFIERS)
        if ties not in TIES:
            raise unknown("ties", ties, TIES)
        if ties == "all" and sparsifier != "topk":
            raise ValueError(f"ties='all' has no effect under sparsifier={sparsifier!r}")
        if k < 1:
            raise ValueError(f"k must be at least 1, got {k}")
        self.in_channels, self.k, self.scale, self.ties = in_channels, k, scale, ties
        self.sample, self.sparsifier, self.regularizer = sample, sparsifier, regularizer
        self.symmetric = symmetric
        width = projection or in_channels
        self.projection = None
        if projection:
            self.projection = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_channels, width)))
        self.score = SCORES[score](width) if isinstance(score, str) else score
        self.fusion = Fusion(fusion, width, gate, num_nodes)

    def reset_parameters(self) -> None:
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
        """The fused graph's `edge_index` and `edge_weight`, and the term to add to the loss."""
        state = self.step(State.of(x, edge_index, edge_weight, batch))
        return *state.graph.to_edge_index(), state.penalty()

    @property
    def is_constant(self) -> bool:
        """Whether training leaves `learn` as it is, and changes only the gates."""
        return self.projection is None and isinstance(self.score, str)

    def step(
        self,
        state: State,
        regularize: bool = True,
        features: Tensor | None = None,
        learned: gk.Graph | None = None,
    ) -> State:
        """`forward` on a `State`. `features`, if given, are scored in place of `state.x`, and
        `learned` is what `learn` has already made of them."""
        x, layout = state.x if features is None else features, state.layout
        if x.dim() != 2 or x.shape[1] != self.in_channels:
            raise ValueError(f"x must have shape [nodes, {self.in_channels}], got {list(x.shape)}")
        if self.projection is not None:
            x = matmul(x, self.projection)
        elif not _takes_sparse(self.score):
            x = to_dense(x)
        rows, total = self._rows(layout), state.regularizer
        learned = self.learn(x, layout) if learned is None else learned
        if regularize and self.regularizer is not None:
            whole = self.sparsifier != "knn"
            total = total + self.regularizer(learned, state.x, layout, rows, whole)
        if self.symmetric:
            learned = (learned + learned.T).scale(0.5)
        return state._replace(graph=self.fusion(learned, state.graph, x), regularizer=total)

    def _rows(self, layout: Layout) -> Tensor | None:
        return None if self.sample is None else layout.lowest_degree(self.sample)

    def learn(self, x: Tensor, layout: Layout) -> gk.Graph:
        """The learned graph S alone, from projected features."""
        rows = self._rows(layout)
        options: dict[str, Any] = {"score": self.score, "scale": self.scale}
        if layout.batch is not None:  # `key_ptr` saves a search for each row's range of keys
            options |= {"batch": layout.batch, "key_ptr": layout.ptr}

        def select(k: int, rows: Tensor | None) -> gk.TopK:
            return gk.topk(x, x, k, rows=rows, **options)

        if self.sparsifier == "topk":
            return gk.topk_graph(x, x, self.k, ties=self.ties, rows=rows, **options)
        if self.sparsifier == "sparsemax":
            return full_sparsemax(select, layout, rows)
        return full_softmax(select, layout, rows, self.k if self.sparsifier == "knn" else None)

    def extra_repr(self) -> str:
        score = f", score={self.score!r}" if isinstance(self.score, str) else ""
        sample = "" if self.sample is None else f", sample={self.sample}"
        return f"{self.in_channels}, k={self.k}{score}{sample}"

"""Pooling that relearns the reduced graph (Eq. 16)."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

import gsl_kernels as gk

from ..data.features import to_dense
from .learner import GraphLearner
from .state import Layout, State


def _sort_key(score: Tensor) -> Tensor:
    """Integers between -2³¹ and 2³¹ that sort as `score` does."""
    if score.dtype != torch.float32:
        return score.unique(return_inverse=True)[1]
    bits = score.view(torch.int32)  # a sign and a magnitude
    return (bits & 0x7FFFFFFF) * bits.sign()


def best_nodes(score: Tensor, ratio: int | float, layout: Layout) -> tuple[Tensor, Layout]:
    """The nodes of highest `score` in each graph, and their layout.

    `ratio` is a count or a fraction of each graph. The best come first, and ties go to the lower
    index.
    """
    counts, ids = gk.sample_sizes(layout.sizes, ratio), layout.graph_ids
    # One sort of integers, by graph and then by score, is ten times faster than a sort by each.
    order = torch.sub(ids << 32, _sort_key(score.detach())).argsort(stable=True)
    batch, dropped = torch.repeat_interleave(counts), layout.sizes - counts
    dropped_before = (dropped.cumsum(0) - dropped).index_select(0, batch)
    nodes = order.index_select(0, dropped_before.add_(torch.arange(len(batch), device=ids.device)))
    kept_ids = None if layout.batch is None else batch
    kept = Layout(len(nodes), (layout, nodes), kept_ids, layout.num_graphs)
    kept.sizes = counts
    return nodes, kept


class GSLPool(nn.Module):
    """Keeps each graph's nodes of highest `σ(wᵀx)`, scales them by it, and learns their graph.

    Args:
        in_channels: The width of the features.
        ratio: The fraction of each graph to keep, rounded up (a float), or a count (an int).
        learn: False keeps only the edges among the kept nodes.
        **options: The arguments of `GraphLearner`.

    Examples:
        >>> import torch, gsl_models as gm
        >>> x, edge_index = torch.randn(10, 8), torch.randint(10, (2, 30))
        >>> x, edge_index, edge_weight, batch, perm, score = gm.GSLPool(8, 0.5, k=2)(x, edge_index)
        >>> x.shape, perm.shape
        (torch.Size([5, 8]), torch.Size([5]))
    """

    def __init__(
        self, in_channels: int, ratio: int | float = 0.5, *, learn: bool = True, **options: Any
    ) -> None:
        super().__init__()
        if not ratio > 0 or (ratio > 1 and not isinstance(ratio, Integral)):
            raise ValueError(f"ratio must be a fraction in (0, 1] or a count, got {ratio}")
        if not learn and options:
            raise ValueError(f"{next(iter(options))} has no effect with learn=False")
        self.ratio, self.weight = ratio, nn.Parameter(torch.empty(in_channels))
        self.learner = GraphLearner(in_channels, **options) if learn else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights afresh."""
        bound = len(self.weight) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.learner is not None:
            self.learner.reset_parameters()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        return_regularizer: bool = False,
    ) -> tuple[Tensor, ...]:
        """Pools.

        Args:
            x: `[nodes, in_channels]`, dense or sparse.
            edge_index: `[2, edges]`, the given graph, if there is one.
            edge_attr: `[edges]`, one weight for each edge; ones by default.
            batch: `[nodes]`, the sorted graph id of each node.
            return_regularizer: Whether to append the term to add to the loss.

        Returns:
            `x, edge_index, edge_attr, batch, perm, score` of the kept nodes, as PyG's
            `TopKPooling` returns them.
        """
        state = State.of(x, edge_index, edge_attr, batch)
        x, layout, nodes, score = self.keep(state)
        state = self._relearn(state, x, layout, nodes, return_regularizer)
        out = (x, *state.graph.to_edge_index(), layout.graph_ids, nodes, score)
        return (*out, state.penalty()) if return_regularizer else out

    def step(self, state: State, regularize: bool = True) -> State:
        """`forward` on a `State`. With `regularize=False`, the loss term is not computed."""
        return self._relearn(state, *self.keep(state)[:3], regularize)

    def keep(self, state: State) -> tuple[Tensor, Layout, Tensor, Tensor]:
        """The kept nodes' features, layout, indices and scores, for when no layer needs edges."""
        x = to_dense(state.x)
        if x.dim() != 2 or x.shape[1] != len(self.weight):
            raise ValueError(f"x must have shape [nodes, {len(self.weight)}], got {list(x.shape)}")
        # Ranked before the sigmoid, which would round distinct scores to ties.
        logits = gk.scores.row_dot(x.detach(), self.weight.detach())
        nodes, layout = best_nodes(logits, self.ratio, state.layout)  # idx = topk(p, ⌈r N⌉)
        kept = x.index_select(0, nodes)  # Xˡ⁺¹ = Xˡ[idx]
        score = (kept @ self.weight.to(x.dtype)).sigmoid()
        return kept * score[:, None], layout, nodes, score

    def _relearn(
        self, state: State, x: Tensor, layout: Layout, nodes: Tensor, regularize: bool
    ) -> State:
        """`Aˡ⁺¹ = DGSLN(Xˡ⁺¹, Aˡ[idx, idx])`"""
        state = State(x, state.graph.subgraph(nodes), layout, state.regularizer)
        return state if self.learner is None else self.learner.step(state, regularize)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, ratio={self.ratio}"

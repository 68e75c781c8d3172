"""Pooling that relearns the reduced graph (Eq. 16)."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

import gsl_kernels as gk

from ..features import to_dense
from .learner import GraphLearner
from .state import Layout, State


def _sort_key(score: Tensor) -> Tensor:
    """Integers below 2³¹ in size, ordered as `score` is."""
    if score.dtype != torch.float32:
        return score.unique(return_inverse=True)[1]
    bits = score.view(torch.int32)  # a sign and a magnitude
    return (bits & 0x7FFFFFFF) * bits.sign()


def best_nodes(score: Tensor, ratio: int | float, layout: Layout) -> tuple[Tensor, Layout]:
    """Each graph's best nodes, best first and ties to the lower index, and their layout."""
    sizes, ids = layout.sizes, layout.graph_ids
    if isinstance(ratio, Integral):
        counts = sizes.clamp_max(int(ratio))
    else:  # 0.07 · 100 is just above 7 in floating point, and must not round up to 8
        counts = (sizes.cpu().double() * (ratio * (1 - 1e-12))).ceil().to(sizes)
    # One sort of integers, by graph and then by score, is ten times faster than a sort by each.
    order = torch.sub(ids << 32, _sort_key(score.detach())).argsort(stable=True)
    batch = torch.repeat_interleave(counts)
    skipped = layout.ptr[:-1] - (counts.cumsum(0) - counts)
    places = torch.arange(len(batch), device=ids.device) + skipped.index_select(0, batch)
    nodes, batch = order.index_select(0, places), None if layout.batch is None else batch
    return nodes, Layout(len(nodes), layout.edge_index[:, :0], batch, layout.num_graphs)


def _edges_among(nodes: Tensor, layout: Layout) -> Tensor:
    position = nodes.new_full((layout.num_nodes,), -1)
    position[nodes] = torch.arange(len(nodes), device=nodes.device)
    edges = position[layout.edge_index]
    return edges[:, (edges[0] | edges[1]) >= 0]


class GSLPool(nn.Module):
    """Keeps each graph's nodes of highest `σ(wᵀx)`, scales them by it, and learns their graph.

    Args:
        ratio: The fraction of each graph to keep, rounded up (a float), or a count (an int).
        learn: False keeps only the edges among the kept nodes.
        options: The arguments of `GraphLearner`.
    """

    def __init__(
        self, in_channels: int, ratio: int | float = 0.5, *, learn: bool = True, **options: Any
    ) -> None:
        super().__init__()
        if not ratio > 0 or (ratio > 1 and not isinstance(ratio, Integral)):
            raise ValueError(f"ratio must be a fraction in (0, 1] or a count, got {ratio}")
        self.ratio, self.sampled = ratio, options.get("sample") is not None
        self.weight = nn.Parameter(torch.empty(in_channels))
        self.learner = GraphLearner(in_channels, **options) if learn else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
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
        """`x, edge_index, edge_attr, batch, perm, score`, as PyG's `TopKPooling` returns them.

        `edge_attr` holds one weight for each edge. With `return_regularizer`, the term to add to
        the loss comes last.
        """
        state, perm, score = self._pool(State.of(x, edge_index, edge_attr, batch))
        if self.learner is not None:
            state = self.learner.step(state, return_regularizer)
        out = (state.x, *state.graph.to_edge_index(), state.layout.graph_ids, perm, score)
        return (*out, state.penalty()) if return_regularizer else out

    def step(self, state: State, regularize: bool = True) -> State:
        """`forward` on a `State`."""
        state = self._pool(state)[0]
        return state if self.learner is None else self.learner.step(state, regularize)

    def _pool(self, state: State) -> tuple[State, Tensor, Tensor]:
        x = to_dense(state.x)
        # Ranked before the sigmoid, which would round distinct scores to ties.
        nodes, layout = best_nodes(
            gk.scores.row_dot(x.detach(), self.weight.detach()), self.ratio, state.layout
        )
        if self.sampled:  # only the Fast form reads the given edges
            layout.edge_index = _edges_among(nodes, state.layout)
        x = x.index_select(0, nodes)
        score = gk.scores.row_dot(x, self.weight).sigmoid().to(x.dtype)
        reduced = State(x * score[:, None], state.graph.subgraph(nodes), layout, state.regularizer)
        return reduced, nodes, score

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, ratio={self.ratio}"

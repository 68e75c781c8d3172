"""Graph convolution on a learned graph (Eq. 15)."""

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

import gsl_kernels as gk

from ..data.features import matmul, to_dense
from .choices import unknown
from .learner import GraphLearner
from .messages import weighted_messages
from .state import Layout, State


def gcn_norm(graph: gk.Graph, layout: Layout) -> gk.Graph:
    """`D^-½ (A + I) D^-½`, where D holds the row sums of `A + I`."""
    graph = graph + layout.identity
    factor = graph.degree().rsqrt()
    return graph.scale(factor, factor)


def with_norm(state: State) -> tuple[State, gk.Graph]:
    """The `gcn_norm` of a state's graph, and a state that remembers it."""
    if state.normalized is not None and state.normalized[0] is state.graph:
        return state, state.normalized[1]
    normalized = gcn_norm(state.graph, state.layout)
    return state._replace(normalized=(state.graph, normalized)), normalized


class GCNLayer(nn.Module):
    """GCN's layer on a `Graph`, for dense or sparse features."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, normalized: gk.Graph) -> Tensor:
        """`normalized` comes from `gcn_norm`."""
        if x.layout == torch.strided and self.weight.shape[0] < self.weight.shape[1]:
            return torch.addmm(self.bias, normalized @ x, self.weight)  # gather the narrower side
        return (normalized @ matmul(x, self.weight)).add_(self.bias)

    def extra_repr(self) -> str:
        return "{}, {}".format(*self.weight.shape)


def _gin(in_channels: int, out_channels: int) -> nn.Module:
    return pyg.GINConv(pyg.MLP([in_channels, out_channels, out_channels], norm=None))


CONVS: dict[str, Callable[[int, int], nn.Module]] = {
    "gcn": GCNLayer,
    "gat": pyg.GATConv,
    "sage": pyg.SAGEConv,
    "gin": _gin,
}


class GSLConv(nn.Module):
    """Learns a graph, fuses it with the given one, and convolves on the result.

    Args:
        conv: "gcn", "gat", "sage", "gin", or a PyG convolution of these widths.
        learn: False leaves the graph as it is given.
        share_weight: Score the GCN's own `x @ W`, which costs no second product.
        options: The arguments of `GraphLearner`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        conv: str | nn.Module = "gcn",
        *,
        learn: bool = True,
        share_weight: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(conv, str) and conv not in CONVS:
            raise unknown("conv", conv, CONVS)
        self.conv = CONVS[conv](in_channels, out_channels) if isinstance(conv, str) else conv
        if share_weight and not isinstance(self.conv, GCNLayer):
            raise ValueError("share_weight needs conv='gcn'")
        if not learn and (options or share_weight):
            raise ValueError(
                f"{next(iter(options), 'share_weight')} has no effect with learn=False"
            )
        self.share_weight = share_weight
        width = out_channels if share_weight else in_channels
        self.learner = GraphLearner(width, **options) if learn else None

    def reset_parameters(self) -> None:
        for module in self.children():
            module.reset_parameters()  # type: ignore[operator]

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        return_graph: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor]:
        """The new features. With `return_graph`, also the fused graph's `edge_index` and
        `edge_weight` for the next layer, and the term to add to the loss."""
        state = self.step(State.of(x, edge_index, edge_weight, batch), return_graph)
        if not return_graph:
            return state.x
        return state.x, *state.graph.to_edge_index(), state.penalty()

    def step(self, state: State, regularize: bool = True) -> State:
        """`forward` on a `State`."""
        conv, layout = self.conv, state.layout
        if self.learner is not None:
            if self.share_weight and isinstance(conv, GCNLayer):
                mapped = matmul(state.x, conv.weight)
                state, normalized = with_norm(self.learner.step(state, regularize, mapped))
                return state._replace(x=normalized @ mapped + conv.bias)
            state = self.learner.step(state, regularize)
        if isinstance(conv, GCNLayer):
            state, normalized = with_norm(state)
            return state._replace(x=conv(state.x, normalized))
        edges, weights = state.graph.to_edge_index()
        with weighted_messages(conv, edges, weights, layout.num_nodes):
            return state._replace(x=conv(to_dense(state.x), edges))

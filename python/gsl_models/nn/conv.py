"""Graph convolution on a learned graph (Eq. 15)."""

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

import gsl_kernels as gk

from ..data.features import is_sparse, matmul, to_dense
from .choices import one_of
from .learner import GraphLearner
from .messages import weighted_messages
from .state import Layout, State, identity_graph


def gcn_norm(graph: gk.Graph, layout: Layout) -> gk.Graph:
    """`D^-½ (A + I) D^-½`, where D holds the row sums of `A + I`."""

    def normalize() -> gk.Graph:
        loops = layout.cached("loops", lambda: identity_graph(layout.num_nodes, layout.device))
        looped = graph + loops
        factor = looped.degree().rsqrt()
        return looped.scale(factor, factor)

    return layout.cached("gcn_norm", normalize, graph)


class GCNLayer(nn.Module):
    """GCN's layer on a `State`: `D^-½ (A + I) D^-½ X W + b`, for dense or sparse features.

    Examples:
        >>> import torch
        >>> from gsl_models.nn import GCNLayer, State
        >>> GCNLayer(8, 4)(State.of(torch.randn(5, 8))).shape
        torch.Size([5, 4])
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights afresh."""
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, state: State, mapped: Tensor | None = None) -> Tensor:
        """The new features, `[nodes, out_channels]`. `mapped` is `X W`, if it is already known."""
        x, graph = state.x, gcn_norm(state.graph, state.layout)
        if mapped is None and not is_sparse(x) and self.weight.shape[0] < self.weight.shape[1]:
            return torch.addmm(self.bias, graph @ x, self.weight)  # aggregate the narrower side
        return (graph @ (matmul(x, self.weight) if mapped is None else mapped)).add_(self.bias)

    def step(self, state: State, regularize: bool = True) -> State:
        """`forward`, with the signature of `GSLConv.step`."""
        return state._replace(x=self(state))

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
    """Learns a graph, fuses it with the given one, and convolves on the result (Eq. 15).

    Args:
        in_channels: The width of the input.
        out_channels: The width of the output.
        conv: "gcn", "gat", "sage", "gin", or a PyG convolution of these widths.
        learn: False leaves the graph as it is given.
        share_weight: Score the GCN's own `x @ W`, which saves a second product.
        **options: The arguments of `GraphLearner`.

    Examples:
        >>> import torch, gsl_models as gm
        >>> x, edge_index = torch.randn(10, 8), torch.randint(10, (2, 30))
        >>> conv = gm.GSLConv(8, 4, k=3, score="cosine")
        >>> conv(x, edge_index).shape
        torch.Size([10, 4])
        >>> out, edge_index, edge_weight, loss = conv(x, edge_index, return_graph=True)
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
        if isinstance(conv, str):
            conv = CONVS[one_of("conv", conv, CONVS)](in_channels, out_channels)
        self.conv: Any = conv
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
        """Draws the weights afresh."""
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
        """Runs the layer.

        Args:
            x: `[nodes, in_channels]`, dense or sparse.
            edge_index: `[2, edges]`, the given graph, if there is one.
            edge_weight: `[edges]`; ones by default.
            batch: `[nodes]`, the sorted graph id of each node.
            return_graph: Whether to return more than the features.

        Returns:
            The new features, `[nodes, out_channels]`. With `return_graph`, also the fused graph's
            `edge_index` and `edge_weight` for the next layer, and the term to add to the loss.
        """
        state = self.step(State.of(x, edge_index, edge_weight, batch), return_graph)
        if not return_graph:
            return state.x
        return state.x, *state.graph.to_edge_index(), state.penalty()

    def step(self, state: State, regularize: bool = True) -> State:
        """`forward` on a `State`. With `regularize=False`, the loss term is not computed."""
        mapped = matmul(state.x, self.conv.weight) if self.share_weight else None
        if self.learner is not None:  # Aˡ = DGSLN(Xˡ, Aˡ⁻¹)
            state = self.learner.step(state, regularize, mapped)
        if isinstance(self.conv, GCNLayer):  # Xˡ⁺¹ = D^-½ (Aˡ + I) D^-½ Xˡ Wˡ
            return state._replace(x=self.conv(state, mapped))
        edges, weights = state.graph.to_edge_index()
        with weighted_messages(self.conv, edges, weights, state.layout.num_nodes):
            return state._replace(x=self.conv(to_dense(state.x), edges))

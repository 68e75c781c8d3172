"""The HGP-SL baseline (Zhang et al. 2019): pooling by information score, then a learned graph."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch_geometric.utils import softmax

import gsl_kernels as gk

from ..nn import GCNLayer, Layout, State, readout
from ..nn.conv import gcn_norm
from ..nn.pool import best_nodes
from ..nn.whole_rows import rescored_sparsemax, whole_rows
from .base import Model, Output
from .registry import ModelSpec, register
from .settings import Shape, Unused, bounded, needs
from .stack import PoolSettings, head, layer_widths


@dataclass(frozen=True)
class HGPSLSettings(PoolSettings):
    sparsifier: Literal["sparsemax", "topk", "dense"] = "sparsemax"
    k: int = bounded(4, 1)

    def unused(self, shape: Shape) -> Unused:
        return (
            super().unused(shape)
            | needs(self.layers > 1, "layers=2 or more", "ratio", "sparsifier")
            | needs(self.layers > 1 and self.sparsifier == "topk", "sparsifier=topk", "k")
        )


def information(x: Tensor, graph: gk.Graph) -> Tensor:
    """The L1 norm of each row of `(I - D^-½ A D^-½) X`."""
    degree = graph.degree()
    factor = torch.where(degree > 0, degree.rsqrt(), 0)
    return (x - graph.scale(factor, factor) @ x).abs().sum(1)


class HGPSLPool(nn.Module):
    """Keeps the most informative nodes, and normalises `LeakyReLU(aᵀ[x_i‖x_j]) + A_ij` by row."""

    def __init__(self, channels: int, settings: HGPSLSettings) -> None:
        super().__init__()
        self.settings, self.score = settings, gk.scores.Additive(channels)

    def forward(self, state: State) -> State:
        with torch.no_grad():
            score = information(state.x, state.graph)
        nodes, layout = best_nodes(score, self.settings.ratio, state.layout)
        x = state.x.index_select(0, nodes)
        return State(x, self.learn(x, state.graph.subgraph(nodes), layout), layout)

    def learn(self, x: Tensor, given: gk.Graph, layout: Layout) -> gk.Graph:
        score, n, k = self.score, layout.num_nodes, self.settings.k
        u, v = (gk.scores.row_dot(x, w) for w in (score.query_weight, score.key_weight))

        @torch.no_grad()
        def select(k: int, rows: Tensor | None) -> gk.TopK:
            return gk.topk(x, x, k, score, batch=layout.batch, rows=rows)

        def rescore(top: gk.TopK) -> tuple[Tensor, Tensor]:
            """A is never negative, so only a given edge can overtake a selected one."""
            rows = torch.arange(n, device=x.device) if top.rows is None else top.rows
            edges, bonus = (top.graph().scale(0.0) + given).to_edge_index()
            wanted = torch.zeros_like(u, dtype=torch.bool).index_fill_(0, rows, True)[edges[1]]
            edges, bonus = edges[:, wanted], bonus[wanted]
            return edges, nn.functional.leaky_relu(u[edges[1]] + v[edges[0]], score.slope) + bonus

        if self.settings.sparsifier == "sparsemax":
            return rescored_sparsemax(select, layout, rescore)
        if self.settings.sparsifier == "topk":
            best = gk.Graph.from_edge_index(*rescore(select(k, None)), n).topk(k)
            edges, scores = best.to_edge_index()
        else:
            parts = [rescore(top) for top in whole_rows(select, layout, None)]
            edges, scores = (torch.cat(items, -1) for items in zip(*parts, strict=True))
        return gk.Graph.from_edge_index(edges, softmax(scores, edges[1], num_nodes=n), n)


class HGPSL(Model):
    def __init__(self, shape: Shape, settings: HGPSLSettings) -> None:
        super().__init__(shape, settings)
        self.convs = nn.ModuleList(GCNLayer(*widths) for widths in layer_widths(shape, settings))
        self.pools: Any = nn.ModuleList(
            HGPSLPool(settings.hidden, settings) for _ in range(settings.layers - 1)
        )
        self.head = head(2 * settings.hidden, shape, settings)

    def run(self, state: State) -> Output:
        graph, outputs = state.graph, []
        for depth, conv in enumerate(self.convs):
            state = state._replace(x=conv(state.x, gcn_norm(state.graph, state.layout)).relu_())
            if depth < len(self.pools):
                state = self.pools[depth](state)
            outputs.append(readout(state.x, state.layout))
        summary = sum(outputs[1:], outputs[0])
        return Output(self.head(summary), graph=graph, embedding=summary)


register(ModelSpec("hgp-sl", HGPSLSettings, HGPSL, levels=("graph",)))

"""The HGP-SL baseline (Zhang et al. 2019): pooling by information score, then a learned graph."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch_geometric.utils import softmax

import gsl_kernels as gk

from ..nn import GCNLayer, Layout, State, readout
from ..nn.initial import degree_normalized
from ..nn.pool import best_nodes
from ..nn.whole_rows import rescored_sparsemax, whole_rows
from .base import Model, Output
from .registry import ModelSpec, register
from .settings import Shape, Unused, bounded, needs
from .stack import PoolSettings, head, layer_widths


@dataclass(frozen=True)
class HGPSLSettings(PoolSettings):
    """The settings of `hgp-sl`."""

    sparsifier: Literal["sparsemax", "topk", "dense"] = "sparsemax"
    """How a row of scores becomes weights: its sparsemax, or the softmax of the top `k` or all."""
    k: int = bounded(4, 1)
    """The neighbours of each node, under "topk"."""

    def unused(self, shape: Shape) -> Unused:
        return (
            super().unused(shape)
            | needs(self.layers > 1, "layers=2 or more", "ratio", "sparsifier")
            | needs(self.layers > 1 and self.sparsifier == "topk", "sparsifier=topk", "k")
        )


class HGPSLPool(nn.Module):
    """Keeps the most informative nodes, and normalises `LeakyReLU(aᵀ[x_i‖x_j]) + A_ij` by row."""

    def __init__(self, channels: int, settings: HGPSLSettings) -> None:
        super().__init__()
        self.settings, self.score = settings, gk.scores.Additive(channels)

    def forward(self, state: State) -> State:
        with torch.no_grad():  # a node's information: what its neighbours do not predict of it
            score = (state.x - degree_normalized(state.graph) @ state.x).abs().sum(1)
        nodes, layout = best_nodes(score, self.settings.ratio, state.layout)
        x = state.x.index_select(0, nodes)
        return State(x, self.learn(x, state.graph.subgraph(nodes), layout), layout)

    def learn(self, x: Tensor, given: gk.Graph, layout: Layout) -> gk.Graph:
        score, n, k = self.score, layout.num_nodes, self.settings.k
        u, v = (gk.scores.row_dot(x, w) for w in (score.query_weight, score.key_weight))

        best = torch.no_grad()(partial(gk.topk, x, x, score=score, batch=layout.batch))

        def rescore(top: gk.TopK) -> tuple[Tensor, Tensor]:
            """Adds A_ij to the scores of the top k and of the given edges. As A is never
            negative, no other pair can overtake them."""
            rows = torch.arange(n, device=x.device) if top.rows is None else top.rows
            edges, bonus = (top.graph().scale(0.0) + given).to_edge_index()
            wanted = torch.zeros_like(u, dtype=torch.bool).index_fill_(0, rows, True)[edges[1]]
            edges, bonus = edges[:, wanted], bonus[wanted]
            return edges, nn.functional.leaky_relu(u[edges[1]] + v[edges[0]], score.slope) + bonus

        if self.settings.sparsifier == "sparsemax":
            return rescored_sparsemax(best, layout, rescore)
        if self.settings.sparsifier == "topk":
            kept = gk.Graph.from_edge_index(*rescore(best(k)), n).topk(k)
            edges, scores = kept.to_edge_index()
        else:
            parts = [rescore(top) for top in whole_rows(best, layout, None)]
            edges, scores = (torch.cat(items, -1) for items in zip(*parts, strict=True))
        return gk.Graph.from_edge_index(edges, softmax(scores, edges[1], num_nodes=n), n)


class HGPSL(Model):
    """GCN layers with an `HGPSLPool` between each two, and the sum of their readouts."""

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
            state = state._replace(x=conv(state).relu_())
            if depth < len(self.pools):
                state = self.pools[depth](state)
            outputs.append(readout(state.x, state.layout))
        summary = sum(outputs[1:], outputs[0])
        return Output(self.head(summary), graph=graph, embedding=summary)


register(ModelSpec("hgp-sl", HGPSLSettings, HGPSL, levels=("graph",)))

"""The SAGPool baseline (Lee et al. 2019), from PyG's own layers."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, SAGPooling, global_max_pool, global_mean_pool

from ..data import GraphSet
from ..nn import State
from .base import Model, Output
from .registry import ModelSpec, register
from .settings import Shape
from .stack import PoolSettings, head, layer_widths


@dataclass(frozen=True)
class SAGPoolSettings(PoolSettings):
    """The settings of `sagpool-g` and `sagpool-h`."""

    pooling: Literal["global", "hierarchical"] = "hierarchical"
    """Pool once, on all the layers' outputs side by side, or after each layer."""


class SAGPool(Model):
    """GCN layers with self-attention pooling, for graph tasks."""

    def __init__(self, shape: Shape, settings: SAGPoolSettings) -> None:
        super().__init__(shape, settings)
        self.hierarchical = settings.pooling == "hierarchical"
        width = settings.hidden * (1 if self.hierarchical else settings.layers)
        self.convs = nn.ModuleList(GCNConv(*widths) for widths in layer_widths(shape, settings))
        # PyG reads a ratio of 1 as a count of one node.
        ratio = min(settings.ratio, 1 - 1e-9)
        self.pools = nn.ModuleList(
            SAGPooling(width, ratio, GCNConv)
            for _ in range(settings.layers if self.hierarchical else 1)
        )
        self.head = head(2 * width, shape, settings)

    def fit_inputs(self, data: Data | GraphSet) -> None:
        if data.edge_weight is not None and bool((data.edge_weight != 1).any()):
            raise ValueError("SAGPool would ignore edge_weight: leave it out, or use another model")

    def run(self, state: State) -> Output:
        x, edges, batch = state.x, state.layout.edge_index, state.layout.graph_ids
        count, outputs = state.layout.num_graphs, []

        def readout(x: Tensor, batch: Tensor) -> Tensor:
            return torch.cat([f(x, batch, count) for f in (global_mean_pool, global_max_pool)], 1)

        for depth, conv in enumerate(self.convs):
            x = conv(x, edges).relu_()
            if self.hierarchical:
                x, edges, _, batch, _, _ = self.pools[depth](x, edges, batch=batch)
            outputs.append(readout(x, batch) if self.hierarchical else x)
        if self.hierarchical:
            summary = sum(outputs[1:], outputs[0])
        else:
            x, _, _, batch, _, _ = self.pools[0](torch.cat(outputs, 1), edges, batch=batch)
            summary = readout(x, batch)
        return Output(self.head(summary), graph=state.graph, embedding=summary)


for _name, _pooling in (("sagpool-g", "global"), ("sagpool-h", "hierarchical")):
    register(ModelSpec(_name, SAGPoolSettings, SAGPool, {}, {"pooling": _pooling}, ("graph",)))

"""The plain GCN baseline, with DGSLN_n's widths, dropout and activation."""

from torch import nn

from ..features import dropout
from ..nn import GCNLayer, State, readout
from ..nn.conv import gcn_norm
from .base import Model, Output, Shape
from .registry import ModelSpec, register
from .stack import SHARED_PRESETS, StackSettings, head, layer_widths


class GCN(Model):
    def __init__(self, shape: Shape, settings: StackSettings) -> None:
        super().__init__(shape, settings)
        self.convs = nn.ModuleList(GCNLayer(*widths) for widths in layer_widths(shape, settings))
        self.head = head(2 * settings.hidden, shape, settings) if shape.level == "graph" else None

    def run(self, state: State) -> Output:
        x, cache = state.x, state.layout.cache
        if cache.get("gcn", (None,))[0] is not state.graph:
            cache["gcn"] = state.graph, gcn_norm(state.graph, state.layout)
        normalized = cache["gcn"][1]
        if self.head is not None:
            for conv in self.convs:
                x = conv(x, normalized).relu_()
            x = readout(x, state.layout)
            return Output(self.head(x), graph=state.graph, embedding=x)
        for depth, conv in enumerate(self.convs):
            hidden = nn.functional.leaky_relu_(x) if depth else x
            x = conv(dropout(hidden, self.settings.dropout, self.training), normalized)
        return Output(x, graph=state.graph, embedding=hidden)


register(ModelSpec("gcn", StackSettings, GCN, SHARED_PRESETS))

"""The plain GCN baseline, with DGSLN_n's widths, dropout and activation."""

from torch import nn
from torch_geometric.data import Data

from ..data.features import dropout
from ..nn import GCNLayer, State
from ..nn.conv import with_norm
from .base import Output
from .registry import ModelSpec, register
from .settings import Shape
from .stack import Stack, StackSettings, head, layer_widths


class GCN(Stack):
    def __init__(self, shape: Shape, settings: StackSettings) -> None:
        super().__init__(shape, settings)
        self.convs = nn.ModuleList(GCNLayer(*widths) for widths in layer_widths(shape, settings))
        self.head = head(2 * settings.hidden, shape, settings) if shape.level == "graph" else None

    def prepare(self, data: Data) -> State:
        return with_norm(super().prepare(data))[0]

    def run(self, state: State) -> Output:
        x, normalized = state.x, with_norm(state)[1]
        if self.head is not None:
            for depth, conv in enumerate(self.convs):
                x = self.hidden_output(depth, x, conv(x, normalized)).relu_()
            x = self.read(x, state.layout)
            return Output(self.head(x), graph=state.graph, embedding=x)
        for depth, conv in enumerate(self.convs):
            hidden = nn.functional.leaky_relu_(x) if depth else x
            x = conv(dropout(hidden, self.settings.dropout, self.training), normalized)
            if depth < len(self.norms):
                x = self.hidden_output(depth, hidden, x)
        penalty = self.disagreement(x, state.graph) if self.regularizing else 0.0
        return Output(x, penalty, state.graph, hidden)


register(ModelSpec("gcn", StackSettings, GCN))

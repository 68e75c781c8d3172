"""The default model for tables: a small network whose outputs spread over a learned top-k graph."""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data.features import dropout, to_dense
from ..nn import State
from ..nn.gates import Fusion
from .base import Model, Output
from .registry import ModelSpec, register
from .settings import Settings, Shape, Unused, bounded, needs, recall_field


@dataclass(frozen=True)
class TopKSettings(Settings):
    """The settings of `topk`."""

    k: int = bounded(10, 1)
    """The neighbours of each node."""
    scale: float = bounded(3.0)
    """A factor on the scores, which are minus the squared distances, over their row's mean."""
    reselect: int = bounded(10, 1)
    """Epochs between searches for neighbours. In between, the same ones are scored again."""
    steps: int = bounded(6)
    """How many times the outputs are spread over the graph."""
    teleport: float = bounded(0.3, 0, 1)
    """The share of a node's own output in each step of spreading."""
    gate: float = bounded(0.1)
    """The starting weight of the learned graph beside given edges, whose weight starts at 1."""
    input_dropout: float = bounded(0.1, 0, 1)
    """The dropout rate on the features; `dropout` is for the hidden layer."""
    node_dropout: float = bounded(0.2, 0, 1)
    """The chance that a node's own output is hidden, so that its neighbours must predict it."""
    consistency: float = bounded(1.0)
    """The weight of a loss that pulls each node's own output towards its output after spreading."""
    warmup: int = bounded(40)
    """Epochs over which that weight rises from 0."""
    recall: float = recall_field()
    """The share of the true neighbours that a search must find. Below 1, it is quicker."""

    def unused(self, shape: Shape) -> Unused:
        return (
            super().unused(shape)
            | needs(self.steps, "steps=1 or more", "k", "scale", "reselect", "teleport", "recall")
            | needs(self.steps and shape.has_edges, "given edges to spread over", "gate")
            | needs(not shape.regression, "classes to predict", "node_dropout", "consistency")
        )


def _row_normalized(graph: gk.Graph) -> gk.Graph:
    degree = graph.degree()
    return graph.scale(1 / degree.where(degree > 0, 1))


class TopKModel(Model):
    """Personalised PageRank of a two-layer network's outputs, as in APPNP, on the graph of each
    node's `k` nearest under a learned weight for each feature.

    If the data has `num_keys`, only that many first nodes can be neighbours. Later nodes then
    change no other node's output.
    """

    settings: TopKSettings
    search_metric: Tensor
    """`metric` as it was at the last search. It is saved, so the weights decide the graph."""

    def __init__(self, shape: Shape, settings: TopKSettings) -> None:
        super().__init__(shape, settings)
        self.encode = nn.Linear(shape.features, settings.hidden)
        self.decode = nn.Linear(settings.hidden, shape.outputs)
        self.metric = nn.Parameter(torch.zeros(shape.features))  # logarithms of the weights
        self.register_buffer("search_metric", torch.zeros(shape.features))
        self.fusion = Fusion("scalar", shape.features, settings.gate) if shape.has_edges else None
        self.warmup_epochs, self.ramp = settings.warmup, 1.0

    def prepare(self, data: Data) -> State:
        state = super().prepare(data)
        if self.fusion is None and state.layout.edge_index.numel():
            raise ValueError("the model was trained without edges, so it cannot use any")
        state.layout.num_keys = getattr(data, "num_keys", None)
        return state._replace(x=to_dense(state.x), graph=_row_normalized(state.graph))

    def set_epoch(self, epoch: int) -> None:
        self.ramp = min((epoch + 1) / (self.warmup_epochs + 1), 1.0)
        if epoch % self.settings.reselect == 0:
            self.search_metric.copy_(self.metric.detach())

    def make_optimizer(self) -> torch.optim.Optimizer:
        network = [*self.encode.parameters(), *self.decode.parameters()]
        gates = [] if self.fusion is None else list(self.fusion.parameters())
        groups = [
            {"params": network, "weight_decay": self.settings.weight_decay},
            {"params": [self.metric, *gates], "weight_decay": self.settings.weight_decay / 5},
        ]
        return torch.optim.Adam(groups, self.settings.lr)

    def _neighbours(self, state: State, keys: int) -> Tensor:
        layout = state.layout
        if layout.search is None or not torch.equal(layout.search[0], self.search_metric):
            x, k = state.x * self.search_metric.exp(), self.settings.k
            known, options = x[:keys], {"score": "l2", "batch": layout.batch, "exclude_self": True}
            indices = layout.topk(self, known, known, k, self.settings.recall, **options).indices
            if keys < len(x):  # exactly, so that no later node depends on the others
                indices = torch.cat((indices, gk.topk(x[keys:], known, k, "l2").indices))
            layout.search = self.search_metric.clone(), indices
        return layout.search[1]

    def _graph(self, state: State) -> gk.Graph:
        n, keys = state.layout.num_nodes, state.layout.num_keys or state.layout.num_nodes
        x, indices = state.x * self.metric.exp(), self._neighbours(state, keys)
        padding = indices < 0
        scores = gk.edge_scores(x, x, indices, "l2").masked_fill(padding, 0)
        neighbours = (~padding).sum(1, keepdim=True).clamp_min(1)
        mean_distance = 1e-6 - scores.sum(1, keepdim=True) / neighbours
        scores = (scores * (self.settings.scale / mean_distance)).masked_fill(padding, -inf)
        chosen = gk.TopK(scores, indices, None, (n, n)).softmax()
        # Edges also run backwards, except from nodes that may not be neighbours.
        returned = chosen.scale((torch.arange(n).to(indices) < keys).to(x)) if keys < n else chosen
        graph = chosen + returned.T
        if self.fusion is not None:
            graph = self.fusion(graph, state.graph, x)
        return _row_normalized(graph)

    def run(self, state: State) -> Output:
        settings, graph = self.settings, self._graph(state)
        hidden = self.encode(dropout(state.x, settings.input_dropout, self.training)).relu_()
        own = self.decode(dropout(hidden, settings.dropout, self.training))
        start = own
        if self.training and not self.shape.regression:  # it would shrink a regressed value
            start = own * dropout(own.new_ones(len(own), 1), settings.node_dropout)
        logits = start
        for _ in range(settings.steps):
            logits = torch.lerp(graph @ logits, start, settings.teleport)
        if not self.training or self.shape.regression or not settings.consistency:
            return Output(logits, 0.0, graph, hidden)
        gap = own.softmax(1) - (2 * logits.detach()).softmax(1)  # a sharpened target
        penalty = settings.consistency * self.ramp * gap.square().sum(1).mean()
        return Output(logits, penalty, graph, hidden)


register(ModelSpec("topk", TopKSettings, TopKModel, levels=("node",)))

"""What IDGL shares with its baselines, kNN-GCN and BiLSTM, so that only the graph differs."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data.features import dropout, matmul
from ..nn import Layout, State, max_pool
from ..nn.conv import gcn_norm
from ..nn.initial import nearest_graph
from ..nn.text import TextEncoder
from .base import Model, Output
from .registry import ModelSpec, register
from .settings import Settings, Shape, Unused, bounded, needs, recall_field


@dataclass(frozen=True)
class EncodedSettings(Settings):
    epochs: int = bounded(1000, 1)
    text_dropout: float = bounded(0.5, 0, 1)
    """On the word vectors, and on the LSTM's states."""
    max_tokens: int | None = bounded(None, 1)
    """Read only the start of each document."""
    sigmoid: bool = False
    """End in a sigmoid, for regression targets between 0 and 1."""

    def unused(self, shape: Shape) -> Unused:
        return (
            super().unused(shape)
            | needs("vectors" in shape.extras, "text", "text_dropout", "max_tokens")
            | needs(False, "a model with a GCN; see text_dropout", "dropout")
            | needs(False, "a model that uses the given edges", "delete_edges", "add_edges")
        )


@dataclass(frozen=True)
class KNNSettings(EncodedSettings):
    k: int = bounded(20, 1)
    """The neighbours of each node in the kNN graph, itself included."""
    feature_dropout: float = bounded(0.0, 0, 1)
    recall: float = recall_field()
    """The share of the true neighbours that a search must find. Below 1, it is quicker."""

    def unused(self, shape: Shape) -> Unused:
        numeric = needs("vectors" not in shape.extras, "numeric features", "feature_dropout")
        return super().unused(shape) | numeric | {"dropout": None}


class Encoded(Model):
    """Token ids go through a `TextEncoder`, and a graph task ends in max-pooling and a head."""

    settings: EncodedSettings

    def __init__(self, shape: Shape, settings: EncodedSettings) -> None:
        super().__init__(shape, settings)
        if settings.sigmoid and not shape.regression:
            raise ValueError("sigmoid is for regression")
        vectors, hidden = shape.extras.get("vectors"), settings.hidden
        self.text = None if vectors is None else TextEncoder(vectors, hidden, settings.text_dropout)
        self.head = nn.Linear(hidden, shape.outputs, False) if shape.level == "graph" else None

    def prepare(self, data: Data) -> State:
        state, limit = super().prepare(data), self.settings.max_tokens
        if self.text is None:
            return state
        if state.x.is_floating_point() or state.x.dim() != 1:
            raise ValueError("x must hold a token id for each node, as `documents` makes it")
        if limit is None:
            return state
        nodes = (state.layout.positions < limit).nonzero().squeeze(1)
        layout, edges = state.layout, state.graph.subgraph(nodes).to_edge_index()
        return State.of(state.x[nodes], *edges, layout.graph_ids[nodes], layout.num_graphs)

    def finish(self, out: Tensor, layout: Layout) -> Tensor:
        """From the last layer's `[nodes, passes, width]` to `[passes, examples, outputs]`."""
        if self.head is not None:
            out = self.head(max_pool(out.flatten(1), layout).unflatten(1, out.shape[1:]))
        return (out.sigmoid() if self.settings.sigmoid else out).transpose(0, 1)


class BiLSTM(Encoded):
    """The text baseline with no graph."""

    def __init__(self, shape: Shape, settings: EncodedSettings) -> None:
        super().__init__(shape, settings)
        if self.text is None:
            raise ValueError("bilstm is for text: 20News, MRD, or what `documents` returns")

    def run(self, state: State) -> Output:
        assert self.text is not None
        states = self.text(state.x, state.layout)[1]
        return Output(self.finish(states[:, None], state.layout)[0], embedding=states)


class KNNGCN(Encoded):
    """IDGL's two-layer GCN on the kNN graph of the features. Given edges are ignored."""

    settings: KNNSettings
    uses_edges = False

    def __init__(self, shape: Shape, settings: KNNSettings) -> None:
        super().__init__(shape, settings)
        hidden = settings.hidden
        self.first = nn.Parameter(torch.empty(hidden if self.text else shape.features, hidden))
        self.second = nn.Parameter(torch.empty(hidden, hidden if self.head else shape.outputs))
        nn.init.xavier_uniform_(self.first)
        nn.init.xavier_uniform_(self.second)

    def encode(self, state: State) -> tuple[Tensor, Tensor, gk.Graph]:
        """The features that graphs are made from, the first layer's `X′W₁`, and `L₀`."""
        layout, settings = state.layout, self.settings
        if self.text is None:
            source = state.x
            x = hidden = dropout(source, settings.feature_dropout, self.training)
        else:
            source, hidden = self.text(state.x, layout)
            x = source

        def initial() -> gk.Graph:
            if self.uses_edges and (self.shape.has_edges or layout.edge_index.numel()):
                return gcn_norm(state.graph.scale(self.first.new_ones(())), layout)
            return nearest_graph(source, settings.k, layout, self.head is not None, settings.recall)

        graph = layout.cached(("initial", self.uses_edges, settings.k), initial, source)
        return x, matmul(hidden, self.first), graph

    def run(self, state: State) -> Output:
        _, mapped, graph = self.encode(state)
        z = dropout((graph @ mapped).relu(), self.settings.dropout, self.training)
        logits = self.finish((graph @ (z @ self.second))[:, None], state.layout)[0]
        return Output(logits, graph=graph, embedding=z)


register(ModelSpec("knn-gcn", KNNSettings, KNNGCN))
register(ModelSpec("bilstm", EncodedSettings, BiLSTM, levels=("graph",)))

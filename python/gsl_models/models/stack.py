"""The parts that DGSLN and its baselines share, so that they differ only in their layers."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data import GraphSet
from ..data.features import dropout
from ..nn import Layout, State, readout
from ..nn.norm import BatchNorm
from .base import Model, Output
from .settings import Settings, Shape, Unused, added, bounded, needs


@dataclass(frozen=True)
class LayerSettings(Settings):
    """The settings of a model of any depth."""

    layers: int = bounded(2, 1)
    """The number of graph convolutions."""


@dataclass(frozen=True)
class PoolSettings(LayerSettings):
    """The settings of a model that pools."""

    ratio: float = bounded(0.5, 1e-9, 1)
    """The fraction of each graph's nodes that a pooling layer keeps."""


@dataclass(frozen=True)
class StackSettings(LayerSettings):
    """The settings of `gcn`, which DGSLN shares.

    Examples:
        >>> from gsl_models.models import StackSettings
        >>> StackSettings(layers=3, residual=True).norm
        'none'
    """

    norm: Literal["none", "layer", "batch"] = added("none")
    """The normalisation after each hidden convolution."""
    residual: bool = added(False)
    """Add each hidden layer's input to its output, after the first."""
    readout: Literal["mean", "sum"] = added("mean")
    """How a graph's nodes are summarised, beside their maximum. A sum also tells its size."""
    agreement: float = added(0.0, 0)
    """For classes of nodes: the weight of the disagreement between neighbours' predictions."""
    sharpness: float = added(4.0, 0)
    """A factor on the logits in the agreement loss; a larger one sharpens the predictions."""

    def unused(self, shape: Shape) -> Unused:
        hidden_layers = self.layers - (shape.level == "node")
        classifies_nodes = shape.level == "node" and not shape.regression
        return (
            super().unused(shape)
            | needs(hidden_layers >= 1, "layers=2 or more", "hidden", "norm")
            | needs(hidden_layers >= 2, "two hidden layers or more", "residual")
            | needs(shape.level == "graph", "a data set of graphs", "readout")
            | needs(classifies_nodes, "classes of nodes", "agreement")
            | needs(classifies_nodes and self.agreement, "an agreement loss", "sharpness")
        )


def layer_widths(shape: Shape, settings: LayerSettings) -> list[tuple[int, int]]:
    """A node task's last convolution gives the logits; a graph task's feeds the readout."""
    last = shape.outputs if shape.level == "node" else settings.hidden
    return list(pairwise([shape.features, *[settings.hidden] * (settings.layers - 1), last]))


def head(in_channels: int, shape: Shape, settings: Settings) -> nn.Module:
    """The classifier after a readout: 256, 128 and 64 wide at the paper's width."""
    wide, narrow = settings.hidden, max(settings.hidden // 2, 1)
    return nn.Sequential(
        *(nn.Linear(in_channels, wide), nn.ReLU(), nn.Dropout(settings.dropout)),
        *(nn.Linear(wide, narrow), nn.ReLU(), nn.Linear(narrow, shape.outputs)),
    )


class Stack(Model):
    """A stack of graph convolutions. A subclass sets `convs`, and `head` for a graph task."""

    settings: StackSettings
    convs: Any
    """Layers with a `step` method, of the widths that `layer_widths` gives."""
    head: Any
    mean_size: Tensor
    """The mean number of nodes in a graph, which divides a sum readout."""

    def __init__(self, shape: Shape, settings: StackSettings) -> None:
        super().__init__(shape, settings)
        norm = {"none": nn.Identity, "layer": nn.LayerNorm, "batch": BatchNorm}[settings.norm]
        count = settings.layers - (shape.level == "node")
        self.norms = nn.ModuleList(norm(settings.hidden) for _ in range(count))
        self.register_buffer("mean_size", torch.ones(()), persistent=settings.readout == "sum")

    def fit_inputs(self, data: Data | GraphSet) -> None:
        if isinstance(data, GraphSet):
            self.mean_size.fill_(max(len(data.x) / len(data), 1))

    def run(self, state: State) -> Output:
        if self.shape.level == "graph":
            summary, regularizer, graph = self.summarize(state)
            return Output(self.head(summary), regularizer, graph, summary)
        for depth in range(len(self.convs)):
            hidden, state = state.x, self.convolve(depth, state, self.settings.dropout)
        return Output(state.x, state.regularizer + self.disagreement(state), state.graph, hidden)

    def summarize(self, state: State) -> tuple[Tensor, Tensor | float, gk.Graph]:
        """A vector for each graph, the regulariser, and the last graph over all the nodes."""
        for depth in range(len(self.convs)):
            state = self.convolve(depth, state)
        return self.read_out(state.x, state.layout), state.regularizer, state.graph

    def convolve(self, depth: int, state: State, p: float = 0.0) -> State:
        """Layer `depth` and its activation, with dropout of rate `p` on its input."""
        dropped = state._replace(x=dropout(state.x, p, self.training))
        after = self.convs[depth].step(dropped, self.regularizing)
        if depth == len(self.norms):  # a node task's logits
            return after
        x = self.norms[depth](after.x)
        x = x + state.x if self.settings.residual and depth else x
        activate = nn.functional.leaky_relu_ if self.shape.level == "node" else torch.relu_
        return after._replace(x=activate(x))

    def read_out(self, x: Tensor, layout: Layout) -> Tensor:
        """`[graphs, 2 * width]`: each graph's mean or sum, beside its maximum (Eq. 19)."""
        summary = readout(x, layout)
        if self.settings.readout == "mean":
            return summary
        mean, largest = summary.chunk(2, 1)
        return torch.cat((mean * (layout.sizes / self.mean_size)[:, None], largest), 1)

    def disagreement(self, state: State) -> Tensor | float:
        """The agreement loss: the squared distance from a node's sharpened prediction to its
        neighbours', weighted by the graph and averaged over nodes. It needs no labels."""
        if not (self.settings.agreement and self.regularizing) or self.shape.regression:
            return 0.0
        gaps = 2 * state.graph.smoothness((self.settings.sharpness * state.x).softmax(1))
        return self.settings.agreement * (gaps / state.graph.degree().clamp_min(1e-6)).mean()

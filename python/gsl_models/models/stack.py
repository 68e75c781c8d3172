"""The parts that DGSLN and its baselines share, so that they differ only in their layers."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data import GraphSet
from ..nn import Layout, readout
from ..nn.norm import BatchNorm
from .base import Model
from .settings import Settings, Shape, Unused, added, bounded, needs


@dataclass(frozen=True)
class LayerSettings(Settings):
    layers: int = bounded(2, 1)


@dataclass(frozen=True)
class PoolSettings(LayerSettings):
    ratio: float = bounded(0.5, 1e-9, 1)
    """The fraction of each graph's nodes that a pooling layer keeps."""


@dataclass(frozen=True)
class StackSettings(LayerSettings):
    norm: Literal["none", "layer", "batch"] = added("none")
    """Normalise what each hidden layer gives."""
    residual: bool = added(False)
    """Add each hidden layer's input to its output, after the first."""
    readout: Literal["mean", "sum"] = added("mean")
    """What stands beside the maximum. A sum also tells the classifier a graph's size."""
    agreement: float = added(0.0, 0)
    """For classes of nodes: the weight of the disagreement between neighbours' predictions."""
    sharpness: float = added(4.0, 0)
    """The factor on the logits behind those predictions."""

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
    """What `StackSettings` ask of a stack of convolutions."""

    settings: StackSettings
    mean_size: Tensor

    def __init__(self, shape: Shape, settings: StackSettings) -> None:
        super().__init__(shape, settings)
        norm = {"none": nn.Identity, "layer": nn.LayerNorm, "batch": BatchNorm}[settings.norm]
        count = settings.layers - (shape.level == "node")
        self.norms = nn.ModuleList(norm(settings.hidden) for _ in range(count))
        self.register_buffer("mean_size", torch.ones(()), persistent=settings.readout == "sum")

    def fit_inputs(self, data: Data | GraphSet) -> None:
        if isinstance(data, GraphSet):
            self.mean_size.fill_(max(len(data.x) / len(data), 1))

    def hidden_output(self, depth: int, before: Tensor, after: Tensor) -> Tensor:
        """What a hidden layer passes to its activation, from its convolution's input and output."""
        after = self.norms[depth](after)
        return after + before if self.settings.residual and depth else after

    def read(self, x: Tensor, layout: Layout) -> Tensor:
        summary = readout(x, layout)
        if self.settings.readout == "mean":
            return summary
        mean, largest = summary.chunk(2, 1)
        return torch.cat((mean * (layout.sizes / self.mean_size)[:, None], largest), 1)

    def disagreement(self, logits: Tensor, graph: gk.Graph) -> Tensor | float:
        """The mean over nodes of the squared distance from each one's sharpened prediction to
        its neighbours', in a mean weighted by `graph`. It needs no labels."""
        if not self.settings.agreement or self.shape.regression:
            return 0.0
        gaps = 2 * graph.smoothness((self.settings.sharpness * logits).softmax(1))
        return self.settings.agreement * (gaps / graph.degree().clamp_min(1e-6)).mean()

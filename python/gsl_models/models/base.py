"""What the training loop asks of a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data import GraphSet, features
from ..nn import State
from .settings import Settings


@dataclass(frozen=True)
class Shape:
    """What a model must know of its data to be built. It is saved, so it holds plain values."""

    features: int
    outputs: int
    """Classes, or regression targets."""
    level: Literal["node", "graph"] = "node"
    regression: bool = False
    has_edges: bool = True
    num_nodes: int | None = None
    """The size of the one graph of a node task."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The data's `extras` attribute: plain values and tensors, such as word vectors."""


@dataclass
class Output:
    """The result of a forward pass. A model may subclass it to carry more to its `loss`."""

    logits: Tensor
    """A row for each node or each graph; the predictions themselves under regression."""
    regularizer: Tensor | float = 0.0
    graph: gk.Graph | None = None
    """The last graph that the model used over all of the input's nodes."""
    embedding: Tensor | None = None
    """The input of the last layer."""


Criterion = Callable[[Tensor], Tensor]
"""From logits to the task loss of each labelled example of the batch."""


class Model(nn.Module):
    """Base class of the models. A subclass implements `run`."""

    warmup_epochs = 0
    """Training never stops within these first epochs, and forgets their best score after them."""

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__()
        self.shape, self.settings = shape, settings
        self.scaler = features.Scaler(shape.features)

    @property
    def regularizing(self) -> bool:
        """Whether anything reads the regulariser of a forward pass."""
        return self.training or self.settings.monitor == "objective"

    def fit_inputs(self, data: Data | GraphSet) -> None:
        """Called once before training, after the scaler is fitted. It must not read the labels."""

    def prepare(self, data: Data) -> State:
        """The work that needs no parameters. A node task does it once, a graph task per batch."""
        x, like = self.scaled(data.x), self.scaler.shift
        edges, weights, batch = (
            None if value is None else value.to(like.device)
            for value in (data.edge_index, data.edge_weight, data.batch)
        )
        weights = None if weights is None else weights.to(like.dtype)
        return State.of(x, edges, weights, batch, getattr(data, "num_graphs", None))

    def scaled(self, x: Tensor | None) -> Tensor:
        """The features as layers get them. A node task's are sparse if they are mostly zero."""
        like = self.scaler.shift
        if x is None or (x.shape[1] if x.dim() > 1 else 1) != self.shape.features:
            found = None if x is None else list(x.shape)
            raise ValueError(f"x must have shape [nodes, {self.shape.features}], got {found}")
        if features.is_sparse(x) or (self.shape.level == "node" and features.is_bag_of_words(x)):
            x = features.to_csr(x)
        x = x.to(like.device)
        return self.scaler(x.to(like.dtype)) if x.is_floating_point() else x  # or token ids

    def forward(self, data: Data | State) -> Output:
        """Takes a PyG `Data` or `Batch`, or what `prepare` made of one."""
        return self.run(data if isinstance(data, State) else self.prepare(data))

    def run(self, state: State) -> Output:
        raise NotImplementedError

    def loss(self, output: Output, criterion: Criterion) -> Tensor:
        """What training minimises."""
        return criterion(output.logits).mean() + output.regularizer

    def set_epoch(self, epoch: int) -> None:
        """Called before each epoch, from 0."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        settings, fused = self.settings, self.scaler.shift.device.type in ("cpu", "cuda")
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.Adam(
            trained, settings.lr, weight_decay=settings.weight_decay, fused=fused
        )

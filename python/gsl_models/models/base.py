"""What the training loop asks of a model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data import GraphSet, features
from ..nn import Scaler, State
from .settings import Settings, Shape


@dataclass
class Output:
    """The result of a forward pass. A model may subclass it to carry more to its `loss`.

    Examples:
        >>> import torch
        >>> from gsl_models.models import Output
        >>> Output(torch.zeros(5, 3)).regularizer
        0.0
    """

    logits: Tensor
    """`[nodes or graphs, outputs]`; under regression, the predictions themselves."""
    regularizer: Tensor | float = 0.0
    """The scalar that is added to the task loss."""
    graph: gk.Graph | None = None
    """The last graph that the model used over all of the input's nodes."""
    embedding: Tensor | None = None
    """The input of the last layer."""


Criterion = Callable[[Tensor], Tensor]
"""From logits to the task loss of each labelled example of the batch."""


class Model(nn.Module):
    """Base class of the models. A subclass implements `run`.

    Args:
        shape: The sizes of the data.
        settings: An instance of the model's own subclass of `Settings`.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> from gsl_models.models import Model, Output, Shape
        >>> class Linear(Model):
        ...     def __init__(self, shape, settings):
        ...         super().__init__(shape, settings)
        ...         self.layer = torch.nn.Linear(shape.features, shape.outputs)
        ...
        ...     def run(self, state):
        ...         return Output(self.layer(state.graph @ state.x))
        >>> model = Linear(Shape(features=4, outputs=2), gm.Settings())
        >>> model(Data(torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]]))).logits.shape
        torch.Size([3, 2])
    """

    _probe: Tensor
    warmup_epochs = 0
    """Training never stops within these first epochs, and forgets their best score after them."""

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__()
        self.shape, self.settings = shape, settings
        self.scaler, self.target_scaler = Scaler(), Scaler()
        self.register_buffer("_probe", torch.zeros(()), persistent=False)  # follows `to`

    @property
    def device(self) -> torch.device:
        """Where the parameters are."""
        return self._probe.device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the parameters."""
        return self._probe.dtype

    @property
    def regularizing(self) -> bool:
        """Whether anything reads the regulariser of a forward pass."""
        return self.training or self.settings.monitor == "objective"

    def fit_inputs(self, data: Data | GraphSet) -> None:
        """Called once before training, after the scaler is fitted. It must not read the labels."""

    def prepare(self, data: Data) -> State:
        """The work that needs no parameters. A node task does it once, a graph task per batch."""
        x, device = self.scaled(data.x), self.device
        edges, weights, batch = (
            None if value is None else value.to(device)
            for value in (data.edge_index, data.edge_weight, data.batch)
        )
        weights = None if weights is None else weights.to(self.dtype)
        return State.of(x, edges, weights, batch, getattr(data, "num_graphs", None))

    def scaled(self, x: Tensor | None) -> Tensor:
        """The features as layers get them: a node task's in the faster layout, others dense."""
        if x is None or (x.shape[1] if x.dim() > 1 else 1) != self.shape.features:
            found = None if x is None else list(x.shape)
            raise ValueError(f"x must have shape [nodes, {self.shape.features}], got {found}")
        if not x.is_floating_point():  # token ids
            return x.to(self.device)
        store = features.to_faster_layout if self.shape.level == "node" else features.to_dense
        x = store(x).to(self.device, torch.promote_types(x.dtype, self.dtype))
        return store(self.scaler(x).to(self.dtype))

    def scaled_targets(self, y: Tensor) -> Tensor:
        """The labels as the loss gets them: classes as they are, regression targets z-scored."""
        if not self.shape.regression:
            return y.to(self.device)
        return self.target_scaler(y).to(self.device, self.dtype)

    def forward(self, data: Data | State) -> Output:
        """Runs the model on a PyG `Data` or `Batch`, or on what `prepare` made of one.

        Regressed values are in the targets' own units for a `Data`. For a `State`, which is what
        training passes, they are in those of `scaled_targets`.
        """
        if isinstance(data, State):
            return self.run(data)
        output = self.run(self.prepare(data))
        values = output.logits.double() if self.shape.float64_targets else output.logits
        output.logits = self.target_scaler.inverse(values)
        return output

    def run(self, state: State) -> Output:
        """The forward pass on prepared data."""
        raise NotImplementedError

    def loss(self, output: Output, criterion: Criterion) -> Tensor:
        """What training minimises."""
        return criterion(output.logits).mean() + output.regularizer

    def set_epoch(self, epoch: int) -> None:
        """Called before each epoch, from 0."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Adam, over the parameters that need gradients."""
        settings, fused = self.settings, self.device.type in ("cpu", "cuda")
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.Adam(
            trained, settings.lr, weight_decay=settings.weight_decay, fused=fused
        )

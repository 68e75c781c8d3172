"""A task: labels, a split, and batches for a model."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..data.graphs import GraphSet
from ..data.perturb import perturb
from ..data.splits import Split, is_labelled, node_split, random_split
from ..models import Model, Shape
from ..models.settings import Settings
from ..nn import State
from .inputs import checked_labels, has_edges, level_of


class Batch(NamedTuple):
    """What one training step needs: the model's input, and the labels to compare with.

    Examples:
        >>> import torch
        >>> from gsl_models.nn import State
        >>> from gsl_models.training import Batch
        >>> batch = Batch(State.of(torch.ones(3, 4)), torch.tensor([0, 2]), torch.tensor([1, 0]))
        >>> batch.criterion(torch.zeros(3, 2))
        tensor([0.6931, 0.6931])
    """

    state: State
    rows: Tensor | None
    """The rows of the logits that `target` belongs to; None for all."""
    target: Tensor

    def select(self, logits: Tensor) -> Tensor:
        """The rows of `logits` that have a label in `target`."""
        return logits if self.rows is None else logits.index_select(0, self.rows)

    def criterion(self, logits: Tensor) -> Tensor:
        """The task loss of each labelled example, from the logits of all."""
        return task_loss(self.select(logits), self.target)


def task_loss(logits: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy or the squared error of each example."""
    if target.is_floating_point():
        return (logits - target).square().mean(1)
    return torch.nn.functional.cross_entropy(logits, target, reduction="none")


def score(logits: Tensor, target: Tensor) -> float:
    """Accuracy, or R² under regression."""
    if not target.is_floating_point():
        return int((logits.argmax(1) == target).sum()) / len(target)
    spread = (target - target.mean(0)).square().sum().clamp_min(1e-12)
    return 1 - float((logits - target).square().sum() / spread)


class Task:
    """The data of a run, with its checked labels `y`, its `split` and its `shape`.

    A node task is one batch, prepared once. A graph task is batched afresh each epoch.

    Args:
        data: One graph, to predict its nodes, or a `GraphSet`.
        settings: The run's settings.
        seed: Decides a split that has to be drawn, and any edges to delete or add.
        split: In place of masks or a drawn split.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> y = torch.arange(40) % 2
        >>> data = Data(x=torch.randn(40, 4) + 6 * y[:, None], y=y)
        >>> from gsl_models.training import Task
        >>> task = Task(data, gm.Settings(), seed=0)
        >>> task.shape.outputs, [len(part) for part in task.split]
        (2, [24, 8, 8])
    """

    def __init__(
        self, data: Data | GraphSet, settings: Settings, seed: int, split: Split | None = None
    ) -> None:
        self.y = y = checked_labels(data, settings.task)
        if split is None:
            single = isinstance(data, Data)
            split = node_split(data, y, seed) if single else random_split(y, 0.1, 0.1, seed)
        self.split = Split(*split).checked(y)
        if (y[self.split.train] == y[self.split.train[0]]).all():
            label = y[self.split.train[0]].squeeze().tolist()
            raise ValueError(f"every training example has the same label, {label}")
        self.shape = Shape(
            features=data.x.shape[1] if data.x.dim() > 1 else 1,
            outputs=y.shape[1] if y.is_floating_point() else int(y[is_labelled(y)].max()) + 1,
            level=level_of(data),
            regression=y.is_floating_point(),
            has_edges=has_edges(data),
            num_nodes=data.x.shape[0] if isinstance(data, Data) else None,
            extras=dict(getattr(data, "extras", {})),
            float64_targets=y.dtype == torch.float64,
        )
        self.data = perturb(data, settings.delete_edges, settings.add_edges, seed)
        self.settings = settings
        self._state: State | None = None

    def fit_scalers(self, model: Model) -> None:
        """Fits the scaling of the features, and z-scores the training part's regression targets."""
        if self.data.x.is_floating_point():
            model.scaler.fit(self.data.x, self.settings.scaling)
        if getattr(self.settings, "sigmoid", False):
            if bool(((self.y < 0) | (self.y > 1)).any()):
                raise ValueError("sigmoid is for targets between 0 and 1")
        elif self.shape.regression:
            model.target_scaler.fit(self.y[self.split.train], "standard", constant=1.0)

    def batches(self, model: Model, ids: Tensor, shuffle: bool = False) -> Iterator[Batch]:
        """The examples `ids`, on the model's device."""
        if isinstance(self.data, Data):
            if self._state is None:
                self._state = model.prepare(self.data)
            nodes, target = ids.to(model.device), model.scaled_targets(self.y[ids])
            yield Batch(self._state._replace(wanted=nodes), nodes, target)
            return
        order = ids[torch.randperm(len(ids))] if shuffle else ids
        for chunk in order.split(self.settings.batch_size):
            state = model.prepare(self.data.batch(chunk))
            yield Batch(state, None, model.scaled_targets(self.y[chunk]))

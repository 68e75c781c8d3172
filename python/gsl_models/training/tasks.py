"""From the caller's data to checked targets, a split, and batches for a model."""

from collections.abc import Iterator
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..data import features
from ..data.graphs import GraphSet, degree_features
from ..data.perturb import perturb
from ..data.splits import Split, is_labelled, node_split, random_split
from ..models import Model, Shape
from ..models.settings import Settings
from ..nn import State


class Batch(NamedTuple):
    state: State
    rows: Tensor | None
    """The rows of the logits that `target` belongs to; None for all."""
    target: Tensor

    def select(self, logits: Tensor) -> Tensor:
        return logits if self.rows is None else logits.index_select(0, self.rows)

    def criterion(self, logits: Tensor) -> Tensor:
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


def _check_values(x: Tensor, edge_weight: Tensor | None) -> None:
    values = features.to_csr(x).values() if features.is_sparse(x) else x
    # The extremes show any NaN or infinity, with no temporary the size of x.
    if values.numel() and not all(end.isfinite() for end in values.aminmax()):
        where = ", ".join(str(int(i)) for i in (~features.to_dense(x).isfinite()).nonzero()[0])
        raise ValueError(f"x must be finite, but x[{where}] is not")
    if edge_weight is not None and not bool((edge_weight.isfinite() & (edge_weight >= 0)).all()):
        raise ValueError("edge_weight must be finite and not negative")


def checked_data(data: Any) -> Data | GraphSet:
    """One graph as a `Data` with features, or several as a `GraphSet`. The input is unchanged."""
    if isinstance(data, Data) and hasattr(data, "to_data_list") and data.y is not None:
        data = data if len(data.y) == data.num_nodes else data.to_data_list()
    elif not isinstance(data, (Data, GraphSet)) and hasattr(data, "__len__") and len(data) == 1:
        only = next(iter(data))  # a data set such as Planetoid: one graph, with a label a node
        if isinstance(only, Data) and only.y is not None and len(only.y) == only.num_nodes > 1:
            name, data = getattr(data, "name", ""), copy(only)
            data.name = name
    if isinstance(data, Data):
        data = copy(data)
        if data.x is None:
            data.x = degree_features(data.edge_index, data.num_nodes or 0)
        data.x = torch.as_tensor(data.x).detach()
    else:
        data = copy(GraphSet.of(data))
    if not data.x.is_floating_point() and not getattr(data, "extras", None):
        data.x = data.x.float()  # counts or flags; token ids come with their vectors in `extras`
    if data.x.is_floating_point() and data.x.dim() != 2:
        raise ValueError(f"x must have shape [nodes, features], got {list(data.x.shape)}")
    _check_values(data.x, data.edge_weight)
    return data


def level_of(data: Data | GraphSet) -> Any:
    return "node" if isinstance(data, Data) else "graph"


def has_edges(data: Data | GraphSet) -> bool:
    return data.edge_index is not None and data.edge_index.numel() > 0


def _targets(data: Data | GraphSet, task: str) -> Tensor:
    """`[examples]` int64 classes, or `[examples, targets]` floats."""
    count = data.x.shape[0] if isinstance(data, Data) else len(data)
    y = None if data.y is None else torch.as_tensor(data.y).detach().cpu()
    if y is None or y.dim() == 0 or len(y) != count or not count:
        found = None if y is None else list(y.shape)
        raise ValueError(f"y must hold a label for each of {count} {level_of(data)}s, got {found}")
    y = y.reshape(count, -1)
    whole = not y.is_floating_point() or bool((y.nan_to_num().frac() == 0).all())
    if task == "auto" and y.is_floating_point() and whole:
        raise ValueError(
            "y holds whole numbers as floats: set task='classification' or task='regression'"
        )
    if task == "regression" or (task == "auto" and not whole):
        return y.float()
    if y.shape[1] != 1 or not whole:
        raise ValueError("y must hold one whole class number for each example")
    return (y.nan_to_num(-1) if y.is_floating_point() else y).long().squeeze(1)


class Task:
    """A node task is one batch, prepared once; a graph task is batched afresh each epoch."""

    def __init__(
        self, data: Data | GraphSet, settings: Settings, seed: int, split: Split | None = None
    ) -> None:
        self.y = y = _targets(data, settings.task)
        if split is None:
            single = isinstance(data, Data)
            split = node_split(data, y, seed) if single else random_split(y, 0.1, 0.1, seed)
        self.split = Split(*split).checked(y)
        self.shape = Shape(
            features=data.x.shape[1] if data.x.dim() > 1 else 1,
            outputs=y.shape[1] if y.is_floating_point() else int(y[is_labelled(y)].max()) + 1,
            level=level_of(data),
            regression=y.is_floating_point(),
            has_edges=has_edges(data),
            num_nodes=data.x.shape[0] if isinstance(data, Data) else None,
            extras=dict(getattr(data, "extras", {})),
        )
        self.data = perturb(data, settings.delete_edges, settings.add_edges, seed)
        self.settings = settings
        self._state: State | None = None

    def fit_scaler(self, model: Model) -> None:
        """ "auto" divides bags of words by their sums, z-scores a node task's other features, and
        leaves those of a graph task as they are."""
        x, mode = self.data.x, self.settings.scaling
        if mode == "auto" and self.shape.level == "node" and x.is_floating_point():
            mode = "rows" if features.is_bag_of_words(x) else "standard"
        model.scaler.fit(x, "none" if mode == "auto" else mode)

    def batches(self, model: Model, ids: Tensor, shuffle: bool = False) -> Iterator[Batch]:
        """The examples `ids`, on the model's device."""
        device = model.scaler.shift.device
        if isinstance(self.data, Data):
            if self._state is None:
                self._state = model.prepare(self.data)
            nodes = ids.to(device)
            yield Batch(self._state._replace(wanted=nodes), nodes, self.y[ids].to(device))
            return
        order = ids[torch.randperm(len(ids))] if shuffle else ids
        for chunk in order.split(self.settings.batch_size):
            yield Batch(model.prepare(self.data.batch(chunk)), None, self.y[chunk].to(device))

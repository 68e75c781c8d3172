"""Checks on the caller's data and labels, which leave them in one form however they came."""

from copy import copy
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data

from ..data import features
from ..data.graphs import GraphSet, has_node_labels, tensors_of


def level_of(data: Data | GraphSet) -> Literal["node", "graph"]:
    """What the labels of checked data belong to."""
    return "node" if isinstance(data, Data) else "graph"


def has_edges(data: Data | GraphSet) -> bool:
    """Whether checked data has at least one edge."""
    return data.edge_index is not None and data.edge_index.numel() > 0


def as_float(values: Tensor) -> Tensor:
    """`values` in float32, or in float64 if they are that or are integers too large for float32."""
    if values.is_floating_point():
        return values.to(torch.promote_types(values.dtype, torch.float32))
    stored = features.stored_values(values)
    large = stored.numel() and max(abs(int(end)) for end in stored.aminmax()) > 2**24
    return values.double() if large else values.float()


def checked_data(data: Any) -> Data | GraphSet:
    """One graph as a `Data` with features, or several as a `GraphSet`. The input is unchanged."""
    if isinstance(data, DataLoader):
        data = data.dataset
    if not isinstance(data, (Data, GraphSet)) and hasattr(data, "__len__") and len(data) == 1:
        only = next(iter(data))  # a data set such as Planetoid
        data = only if isinstance(only, Data) and has_node_labels(only) else data
    graph_labels = isinstance(data, Batch) and data.y is not None and len(data.y) != data.num_nodes
    if isinstance(data, Data) and not graph_labels:
        data = copy(data)
        data.x, data.edge_index, data.edge_weight = tensors_of(data)
    else:
        data = copy(GraphSet.of(data))
    if data.x.is_floating_point() or "vectors" not in getattr(data, "extras", {}):  # not token ids
        data.x = as_float(data.x)
        if data.x.dim() != 2:
            raise ValueError(f"x must have shape [nodes, features], got {list(data.x.shape)}")
    values, weights = features.stored_values(data.x), data.edge_weight
    # The extremes show any NaN or infinity, with no temporary the size of x.
    if values.numel() and not all(end.isfinite() for end in values.aminmax()):
        where = (~features.to_dense(data.x).isfinite()).nonzero()[0].tolist()
        raise ValueError(f"x must be finite, but x{where} is not")
    if weights is not None and not bool((weights.isfinite() & (weights >= 0)).all()):
        raise ValueError("edge_weight must be finite and not negative")
    return data


def checked_labels(data: Data | GraphSet, task: str) -> Tensor:
    """`[examples]` int64 classes, or `[examples, targets]` floats, on the CPU."""
    count = data.x.shape[0] if isinstance(data, Data) else len(data)
    y = None if data.y is None else torch.as_tensor(data.y).detach().cpu()
    if y is None or y.dim() == 0 or len(y) != count or not count:
        found = None if y is None else list(y.shape)
        raise ValueError(f"y must hold a label for each of {count} {level_of(data)}s, got {found}")
    y = y.reshape(count, -1)
    if y.isinf().any():
        raise ValueError("y must be finite, or NaN where there is no label")
    whole = not y.is_floating_point() or bool((y.nan_to_num().frac() == 0).all())
    if task == "auto" and y.is_floating_point() and whole:
        raise ValueError(
            "y holds whole numbers as floats: set task='classification' or task='regression'"
        )
    if task == "regression" or (task == "auto" and not whole):
        return as_float(y)
    if y.shape[1] != 1 or not whole:
        raise ValueError("y must hold one whole class number for each example")
    _check_class_numbers(y[~y.isnan()].long().unique().tolist())
    return (y.nan_to_num(-1) if y.is_floating_point() else y).long().squeeze(1)


def _check_class_numbers(numbers: list[int]) -> None:
    """Class c is column c of the predictions, so other codings are refused, not renumbered."""
    classes = [number for number in numbers if number >= 0]
    shown = ", ".join(map(str, numbers[:5])) + (f", ..., {numbers[-1]}" if numbers[5:] else "")
    advice = (
        "Number the classes from 0, as `y.unique(return_inverse=True)[1]` does, "
        "or set task='regression' for a quantity"
    )
    negatives = len(numbers) - len(classes)
    if negatives > 1 or (negatives and len(classes) == 1):
        raise ValueError(f"y holds {shown}, but a negative class means unlabelled. {advice}")
    if len(classes) > 1 and classes[-1] >= 2 * len(classes):
        raise ValueError(
            f"y holds {shown}: {len(classes):,} classes would take {classes[-1] + 1:,} outputs. "
            + advice
        )

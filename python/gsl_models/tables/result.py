"""A model trained on a table: it knows the table's columns, ids and label names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..training import Result
from ..training.capacity import require_memory, training_bytes
from .columns import Feature, encode
from .edges import both_ways, given_edges
from .labels import Target
from .reading import read_table
from .table import as_literal, note, quoted, same_text


@dataclass
class Predictions:
    """What `TableResult.predictions` returns, with an entry for each row.

    Examples:
        >>> Predictions(["x"], torch.tensor([[0.2, 0.8]]), ["a", "b"], [""]).labels
        ['b']
    """

    ids: Sequence[str]
    values: Tensor
    """`[rows, classes]` probabilities, or `[rows, 1]` regressed values."""
    classes: Sequence[str] | None
    given: Sequence[str]
    """The label that the table gave, or ""."""

    @property
    def labels(self) -> list[str]:
        """The likeliest class as it was typed, or the value."""
        if self.classes is None:
            return [f"{value:.10g}" for value in self.values[:, 0].tolist()]
        return [self.classes[number] for number in self.values.argmax(1).tolist()]

    def write(self, file: Any) -> None:
        """Writes the columns of `predictions.csv` to a path or a binary file, as UTF-8."""
        texts = {"id": self.ids, "prediction": self.labels, "label": self.given}
        rows = pd.DataFrame(texts).map(as_literal)
        rows.insert(2, "confidence", self.values.amax(1).numpy() if self.classes else "")
        if self.classes:
            rows = rows.join(pd.DataFrame(self.values.numpy(), None, self.classes).add_prefix("p_"))
        rows.to_csv(file, index=False, float_format="%.4f", lineterminator="\r\n")


class TableResult(Result):
    """What `fit_table` returns, and `load` for its files.

    Examples:
        >>> import gsl_models as gm
        >>> gm.fit_table({"mass": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}, "kind").classes
        ['a', 'b']
    """

    data: Data
    inputs: Sequence[Any] = ()
    """The paths that it was fitted on, which `write_outputs` must not replace."""

    @property
    def ids(self) -> list[str]:
        """The name of each training row."""
        return self.extras["table"]["ids"]

    @property
    def classes(self) -> list[str] | None:
        """The label of each column of `predict`; None under regression."""
        return self.extras["table"]["target"]["classes"]

    @property
    def baseline_score(self) -> float:
        """The validation score of logistic or ridge regression, on the same features and split."""
        return self.extras["table"]["baseline_score"]

    def predict(self, data: Any = None, **options: Any) -> Tensor:
        """The `values` of `predictions(data, **options)`."""
        return self.predictions(data, **options).values

    def predictions(self, table: Any = None, *, edges: Any = None, **options: Any) -> Predictions:
        """Scores the training table, or new rows, which find their neighbours among its rows.

        Args:
            table: A path, DataFrame or dict of arrays. A training row keeps its prediction.
            edges: Links from new rows to training rows and to each other, by id.
            options: `decimal`, `encoding`, `dates` and `sheet`, as for `fit_table`.
        """
        about, known = self.extras["table"], len(self.ids)
        target = Target(**about["target"])
        if table is None or table is self.data:
            if edges is not None:
                raise ValueError("edges need a table of new rows")
            given = about.get("given") or target.spelled(self.data.y.tolist())  # format version 1
            return Predictions(self.ids, target.decode(super().predict()), self.classes, given)
        if isinstance(table, Data):
            raise TypeError("this model matches columns by name: pass a path, DataFrame or dict")
        features = [Feature(**fields) for fields in about["features"]]
        used, wanted = [f.name for f in features], "id" if about["id"] is None else about["id"]
        table = read_table(table, [*used, wanted], **options)
        # A matrix's columns have no names to match, so its width must be the same.
        matrices = dict(re.findall(r"(?m)^(.*)\[(\d+)\]$", "\n".join(about["columns"])))
        for stem, last in matrices.items():
            if table.find(f"{stem}[{int(last) + 1}]"):
                raise ValueError(f"{table.source}: {stem} must have {int(last) + 1} columns")
        sizes = known + len(table), self.model.shape.features, self.model.shape.outputs
        require_memory(training_bytes(self.settings, *sizes, 0) / 2, f"scoring {table.source}")
        x, name = encode(table, features), table.id_column([wanted], used)
        if name is None and about["id"] is not None:
            note(f"{table.source} has no usable column {quoted(about['id'])}: ids are positions")
        ids, named = table.ids(name), name is not None
        nodes = self._nodes(x, ids if named and about["id"] is not None else None)
        links = given_edges(table, edges, self.ids + ids if named else None, known)
        values = target.decode(self._score(x, nodes, links))
        cells = table.texts(label) if (label := table.find(target.name)) else [""] * len(ids)
        return Predictions(ids, values, self.classes, target.given(cells))

    def _nodes(self, x: np.ndarray, ids: Sequence[str] | None) -> np.ndarray:
        """Each row's node: the training row with its features and id, or a new one after those."""
        stored = self.data.x.to_dense().numpy()
        if ids is None and np.array_equal(x, stored):
            return np.arange(len(x))

        def key(row: np.ndarray, name: str) -> tuple[bytes, str]:
            return (row + 0).tobytes(), same_text(name) if ids else ""  # -0 + 0 is 0

        node = {found: i for i, found in enumerate(map(key, stored, self.ids))}
        nodes = np.array([node.get(found, -1) for found in map(key, x, ids or [""] * len(x))])
        nodes[nodes < 0] = len(stored) + np.arange((nodes < 0).sum())
        return nodes

    def _score(self, x: np.ndarray, nodes: np.ndarray, links: Any) -> Tensor:
        old, known = self.data, len(self.ids)
        if links is not None and not self.model.shape.has_edges:
            raise ValueError("the model was trained without edges, so it cannot use any")
        if not (new := nodes >= known).any():
            return super().predict()[nodes]
        joined = Data(torch.cat((old.x.to_dense(), torch.from_numpy(x[new]))), num_keys=known)
        joined.edge_index, joined.edge_weight = old.edge_index, old.edge_weight
        if links is not None:
            node = np.concatenate((np.arange(known), nodes))
            index, weights = both_ways((node[links[0]], links[1]), len(node))
            joined.edge_index = torch.cat((old.edge_index, index[:, index[1] >= known]), 1)
            joined.edge_weight = torch.cat((old.edge_weight, weights[index[1] >= known]))
        elif self.model.shape.has_edges:
            note("the model was trained with edges, and the new rows have none (see --edges)")
        values = super().predict(joined)
        return (values if new.all() else torch.cat((super().predict(), values[known:])))[nodes]

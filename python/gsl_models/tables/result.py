"""A model trained on a table: it knows the table's columns, ids and label names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..training import Result
from .capacity import require_memory
from .columns import Feature, encode
from .defaults import training_bytes
from .edges import Edges, both_ways, own_edges, read_edges
from .labels import Target
from .reading import read_table
from .spreadsheet import as_literal, write_csv
from .table import Table, note, quoted, same_text


@dataclass
class Predictions:
    ids: Sequence[str]
    values: Tensor
    """`[rows, classes]` probabilities, or `[rows, 1]` regressed values."""
    classes: Sequence[str] | None

    @cached_property
    def labels(self) -> list[str]:
        """The likeliest class as it was typed, or the value."""
        if self.classes is None:
            return [f"{value:.10g}" for value in self.values[:, 0].tolist()]
        return [self.classes[number] for number in self.values.argmax(1).tolist()]

    def write(self, file: BinaryIO) -> None:
        """The columns of `predictions.csv`."""
        best = self.values.amax(1).tolist()
        confidence = [f"{value:.4f}" if self.classes else "" for value in best]
        rows = zip(map(as_literal, self.ids), map(as_literal, self.labels), confidence, strict=True)
        write_csv(file, ("id", "prediction", "confidence"), rows)


class TableResult(Result):
    """What `fit_table` returns, and `load` for its files. `extras["table"]` describes the table."""

    data: Data

    @property
    def ids(self) -> list[str]:
        return self.extras["table"]["ids"]

    @property
    def classes(self) -> list[str] | None:
        """The label of each column of `predict`; None under regression."""
        return self._target.classes

    @property
    def baseline_score(self) -> float:
        """The validation score of logistic or ridge regression, on the same features and split."""
        return self.extras["table"]["baseline_score"]

    @property
    def _target(self) -> Target:
        return Target(**self.extras["table"]["target"])

    def predict(self, data: Any = None, **options: Any) -> Tensor:
        """Probabilities in the order of `classes`, or values. See `predictions`."""
        return self.predictions(data, **options).values

    def predictions(
        self,
        table: Any = None,
        *,
        edges: Any = None,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> Predictions:
        """Scores the training table, or another path, DataFrame or dict of arrays.

        New rows find their neighbours among the training rows. `edges` may link them to those
        rows and to each other. A row of the training table gets the prediction that it had.
        """
        if table is None or table is self.data:
            if edges is not None:
                raise ValueError("edges need a table of new rows")
            return self._named(self.ids, super().predict())
        if isinstance(table, Data):
            raise TypeError("this model matches columns by name: pass a path, DataFrame or dict")
        about = self.extras["table"]
        features = [Feature(**fields) for fields in about["features"]]
        expected = [feature.name for feature in features] + [about["id"] or "id"]
        table = read_table(table, expected, decimal, encoding)
        self._check_matrices(table)
        sizes = len(self.ids) + len(table), self.model.shape.features, self.model.shape.outputs
        require_memory(training_bytes(self.settings, *sizes, 0) / 2, f"scoring {table.source}")
        x, name = encode(table, features), table.find("id" if about["id"] is None else about["id"])
        name = None if name in expected[:-1] else name
        if name is None and about["id"] is not None:
            note(f"{table.source} has no column {quoted(about['id'])}: ids are positions from 0")
        ids = table.ids(name)
        nodes = self._nodes(x, None if name is None or about["id"] is None else ids)
        links = self._links(table, None if name is None else ids, nodes, edges, encoding)
        return self._named(ids, self._score(x, nodes, links))

    def _check_matrices(self, table: Table) -> None:
        """A matrix's columns have no names to match, so its width must be the same."""
        for name in self.extras["table"]["columns"][::-1]:
            stem, bracket, number = name.removesuffix("]").rpartition("[")
            if bracket and number.isdecimal():
                if table.find(f"{stem}[{int(number) + 1}]"):
                    raise ValueError(f"{table.source}: {stem} must have {int(number) + 1} columns")
                return

    def _named(self, ids: Sequence[str], values: Tensor) -> Predictions:
        target = self._target
        if target.classes is None:
            values = values.double() * target.scale + target.shift
        else:
            values = (values.log() / target.temperature).softmax(1)
        return Predictions(ids, values, target.classes)

    def _nodes(self, x: np.ndarray, ids: Sequence[str] | None) -> np.ndarray:
        """Each row's node: the training row with its features and id, or a new one after those."""
        stored = self.data.x.to_dense().numpy()
        if ids is None and np.array_equal(x, stored):
            return np.arange(len(x))

        def keys(rows: np.ndarray, names: Sequence[str]) -> list[tuple[bytes, str]]:
            return [
                ((row + 0).tobytes(), "" if ids is None else same_text(names[i]))  # -0 + 0 is 0
                for i, row in enumerate(rows)
            ]

        node = {key: i for i, key in enumerate(keys(stored, self.ids))}
        nodes = np.array([node.get(key, -1) for key in keys(x, ids or ())])
        nodes[nodes < 0] = len(stored) + np.arange((nodes < 0).sum())
        return nodes

    def _links(
        self, table: Table, ids: list[str] | None, nodes: np.ndarray, edges: Any, encoding: Any
    ) -> Edges | None:
        """The given edges that reach new nodes."""
        known = len(self.ids)
        if edges is None:
            links, node = own_edges(table), nodes
        elif ids is None:
            raise ValueError(f"{table.source} needs an id column for the edges to refer to")
        else:
            links = read_edges(edges, self.ids + ids, table.decimal, encoding)
            node = np.concatenate((np.arange(known), nodes))
        if links is None:
            if self.model.shape.has_edges and nodes.max() >= known:
                note("the model was trained with edges, and the new rows have none (see --edges)")
            return None
        if not self.model.shape.has_edges:
            raise ValueError("the model was trained without edges, so it cannot use any")
        index, weights = both_ways((node[links[0]], links[1]), known + len(table))
        return index[:, index[1] >= known], weights[index[1] >= known]

    def _score(self, x: np.ndarray, nodes: np.ndarray, links: Edges | None) -> Tensor:
        old, known = self.data, len(self.ids)
        new = nodes >= known
        values = torch.empty(known + int(new.sum()), self.model.shape.outputs)
        if not new.all():
            values[:known] = super().predict()
        if new.any():
            joined = Data(torch.cat((old.x.to_dense(), torch.from_numpy(x[new]))), num_keys=known)
            joined.edge_index, joined.edge_weight = old.edge_index, old.edge_weight
            if links is not None:
                joined.edge_index = torch.cat((old.edge_index, torch.from_numpy(links[0])), 1)
                joined.edge_weight = torch.cat((old.edge_weight, torch.from_numpy(links[1])))
            values[known:] = super().predict(joined)[known:]
        return values[nodes]

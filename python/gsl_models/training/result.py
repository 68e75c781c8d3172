"""A trained model with its scores, and the file that holds one."""

import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data import GraphSet, Split, features
from ..models import Model, Output, Shape, find_model
from ..models.settings import Settings
from .devices import find_device, seeded
from .inputs import checked_data
from .storage import read_file, upgrade_weights, write_file

FORMAT = "gsl-models"
VERSION = 2
MODEL_FILE = "model.pt"


@dataclass(eq=False, repr=False)
class Result:
    """What `fit` and `load` return."""

    name: str
    model: Model
    val_score: float
    test_score: float
    """Accuracy as a fraction, or R²; NaN where the split has no such examples."""
    history: list[dict[str, float]]
    """For each epoch: `epoch`, `train_loss`, `val_score`, `val_loss` and `seconds`."""
    split: Split
    data: Data | GraphSet | None
    """The data that it was trained on. A file keeps a node task's features and edges only."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Plain values and tensors to be saved with the model, such as the names of the classes."""
    _saved_predictions: Tensor | None = None

    @property
    def settings(self) -> Settings:
        return self.model.settings

    @cached_property
    def graph(self) -> gk.Graph | None:
        """The graph that the model ends with; for a data set, all its graphs' on the diagonal."""
        if self.data is None:
            return None
        return self.output(self._whole(self.data)).graph

    @torch.no_grad()
    def output(self, data: Data) -> Output:
        """The model's output in evaluation mode. Random choices are the same on every call."""
        with seeded(0, self.model.device):
            return self.model.eval()(data)

    def predict(self, data: Any = None) -> Tensor:
        """Class probabilities, or regression values, on the CPU: a row for each node or graph.

        `data` is like that given to `fit`, and needs no labels; by default it is the same data.
        """
        if data is None and self.data is None and self._saved_predictions is not None:
            return self._saved_predictions.clone()
        if self.model.shape.level == "node":
            graph = self.data if data is None else data
            graph = checked_data(graph if isinstance(graph, Data) else _only_graph(graph))
            logits = self.output(self._whole(graph)).logits
        else:
            graphs = self.data if data is None else checked_data(GraphSet.of(data, labels=False))
            assert isinstance(graphs, GraphSet)
            chunks = torch.arange(len(graphs)).split(self.settings.batch_size)
            logits = torch.cat([self.output(graphs.batch(ids)).logits for ids in chunks])
        return (logits if self.model.shape.regression else logits.softmax(1)).cpu()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `load`. It replaces an earlier one only once it is complete."""
        content = {
            "name": self.name,
            "settings": asdict(self.settings),
            "shape": asdict(self.model.shape),
            "weights": self.model.state_dict(),
            "scores": [self.val_score, self.test_score],
            "history": self.history,
            "split": [ids.clone() for ids in self.split],
            "data": _pack(self.data) if isinstance(self.data, Data) else None,
            "predictions": None if isinstance(self.data, Data) else self.predict(),
            "extras": self.extras,
        }
        write_file(path, FORMAT, VERSION, content)

    @staticmethod
    def _whole(data: Data | GraphSet) -> Data:
        return data if isinstance(data, Data) else data.batch(torch.arange(len(data)))

    def __repr__(self) -> str:
        scores = f"val_score={self.val_score:.4f}, test_score={self.test_score:.4f}"
        return f"Result({self.name!r}, {scores}, epochs={len(self.history)})"


def _only_graph(data: Any) -> Data:
    if not hasattr(data, "__len__") or len(data) != 1 or not isinstance(data[0], Data):
        raise TypeError(f"data must be one PyG Data for a node task, got {type(data).__name__}")
    return data[0]


def _pack(data: Data) -> dict[str, Any]:
    """Labels and the model's inputs; features that are mostly zero as their non-zeros."""
    names = ("x", "edge_index", "edge_weight", "batch", "y")
    packed = {name: torch.as_tensor(data[name]) for name in names if name in data}
    if features.is_sparse(features.to_faster_layout(data.x)):
        packed["x"] = data.x.to_sparse()
    return {name: value.clone() for name, value in packed.items()}  # a view would save its base


def load(path: str | os.PathLike[str], device: str | torch.device | None = "cpu") -> Result:
    """Opens a file that `Result.save` wrote, or the folder of `gslk fit`. No code in it can run."""
    from ..tables import TableResult  # which builds on this module

    path = Path(path, MODEL_FILE) if os.path.isdir(path) else path
    content = read_file(path, FORMAT, VERSION, "saved model")
    spec = find_model(content["name"])
    with torch.random.fork_rng([]):
        model = spec.build(Shape(**content["shape"]), spec.settings.from_dict(content["settings"]))
    if content["version"] == 1:
        upgrade_weights(content["weights"])
    model.load_state_dict(content["weights"])
    return (TableResult if "table" in content["extras"] else Result)(
        spec.name,
        model.to(find_device(device)).eval(),
        content["scores"][0],
        content["scores"][1],
        content["history"],
        Split(*content["split"]),
        None if content["data"] is None else Data(**content["data"]),
        content["extras"],
        content["predictions"],
    )

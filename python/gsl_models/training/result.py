"""A trained model with its scores, and the file that holds one."""

import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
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
    """A trained model with its scores: what `fit` and `load` return.

    Examples:
        >>> import torch, gsl_models as gm
        >>> from torch_geometric.data import Data
        >>> y = torch.arange(40) % 2
        >>> data = Data(x=torch.randn(40, 4) + 6 * y[:, None], y=y)
        >>> result = gm.fit("dgsln", data, epochs=20)
        >>> result.predict().shape, result.graph.shape
        (torch.Size([40, 2]), (40, 40))
    """

    name: str
    """The name that `fit` knows the model by."""
    model: Model
    """The module, in evaluation mode, with the weights of its best epoch."""
    val_score: float
    """Accuracy as a fraction, or R², on the validation examples; NaN if there are none."""
    test_score: float
    """The same on the test examples."""
    history: list[dict[str, float]]
    """For each epoch: `epoch`, `train_loss`, `val_score`, `val_loss` and `seconds`."""
    split: Split
    """The indices of the training, validation and test examples."""
    data: Data | GraphSet | None
    """The data that it was trained on. A file keeps that of a node task only."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Plain values and tensors to be saved with the model, such as the names of the classes."""
    _saved_predictions: Tensor | None = None

    @property
    def settings(self) -> Settings:
        """Every setting of the run, with the defaults and presets filled in."""
        return self.model.settings

    @cached_property
    def graph(self) -> gk.Graph | None:
        """The graph that the model ends with; for a data set, all its graphs' on the diagonal."""
        if isinstance(self.data, GraphSet):
            return self.output(self.data.batch(torch.arange(len(self.data)))).graph
        return None if self.data is None else self.output(self.data).graph

    @torch.no_grad()
    def output(self, data: Data) -> Output:
        """The model's output in evaluation mode. Random choices are the same on every call."""
        with seeded(0, self.model.device):
            return self.model.eval()(data)

    def predict(self, data: Any = None) -> Tensor:
        """Predicts a row for each node or each graph.

        Args:
            data: Like that given to `fit`, and by default the same. It needs no labels.

        Returns:
            `[examples, classes]` probabilities, or `[examples, targets]` values, on the CPU.
        """
        if data is None and self.data is None and self._saved_predictions is not None:
            return self._saved_predictions.clone()
        if self.model.shape.level == "node":
            logits = self.output(_only_graph(self.data if data is None else data)).logits
        else:
            graphs = GraphSet.of(self.data if data is None else data, labels=False)
            chunks = torch.arange(len(graphs)).split(self.settings.batch_size)
            batches = map(checked_data(graphs).batch, chunks)
            logits = torch.cat([self.output(batch).logits for batch in batches])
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

    def __repr__(self) -> str:
        scores = f"val_score={self.val_score:.4f}, test_score={self.test_score:.4f}"
        return f"Result({self.name!r}, {scores}, epochs={len(self.history)})"


def _only_graph(data: Any) -> Data:
    """A checked `Data`, from itself or from a data set that holds nothing else."""
    if not isinstance(data, Data) and hasattr(data, "__len__") and len(data) == 1:
        data = next(iter(data))
    if not isinstance(data, Data):
        raise TypeError(f"data must be one PyG Data for a node task, got {type(data).__name__}")
    return checked_data(data)


def _pack(data: Data) -> dict[str, Any]:
    """Labels and the model's inputs; features that are mostly zero as their non-zeros."""
    names = ("x", "edge_index", "edge_weight", "batch", "y")
    packed = {name: torch.as_tensor(data[name]) for name in names if name in data}
    if features.is_sparse(features.to_faster_layout(data.x)):
        packed["x"] = data.x.to_sparse()
    return {name: value.clone() for name, value in packed.items()}  # a view would save its base


def read_result(path: str | os.PathLike[str], device: str | torch.device | None) -> Result:
    """Opens a file that `Result.save` wrote. `gsl_models.load` builds on it."""
    content = read_file(path, FORMAT, VERSION, "saved model")
    spec = find_model(content["name"])
    with torch.random.fork_rng([]):
        model = spec.build(Shape(**content["shape"]), spec.settings.from_dict(content["settings"]))
    if content["version"] == 1:
        upgrade_weights(content["weights"])
    model.load_state_dict(content["weights"])
    model.to(find_device(device)).eval()
    (val, test), split = content["scores"], Split(*content["split"])
    data = None if content["data"] is None else Data(**content["data"])
    history, extras, predictions = content["history"], content["extras"], content["predictions"]
    return Result(spec.name, model, val, test, history, split, data, extras, predictions)

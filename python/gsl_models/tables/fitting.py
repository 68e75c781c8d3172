"""`fit_table`: from a table with a few labels to a trained model."""

import os
import re
import warnings
from collections.abc import Collection
from dataclasses import asdict, replace
from math import nan
from pathlib import Path
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch_geometric.data import Data

from ..data.splits import Split, is_labelled, random_split
from ..models import Shape, find_model
from ..models.settings import Settings
from ..presets import resolve
from ..training import Callback, Checkpoint, Result, Trainer, fit
from ..training.capacity import require_memory, training_bytes
from ..training.devices import find_device
from ..training.tasks import task_loss
from . import version1
from .columns import encode, read_column
from .edges import both_ways, given_edges
from .labels import read_labels
from .reading import read_table
from .result import TableResult
from .table import Table, note, quoted

CHECKPOINTS = ("checkpoint-validate.pt", "checkpoint-refit.pt")
VALIDATION, MOST_VALIDATION = 0.25, 2000
LARGE, LARGE_RECALL = 30_000, 0.99
"""From this many rows, neighbours are found to this recall, unless the user names another."""


class _Watcher(Callback):
    def on_start(self, trainer: Trainer) -> None:
        self.trainer = trainer
        if trainer.history:
            note(f"resuming from a checkpoint after epoch {len(trainer.history)}")


def _suited_settings(model: str, rows: int, labelled: int, outputs: int) -> dict[str, Any]:
    if model != "topk":
        return {"hidden": 64} if outputs > 8 else {}
    return {
        "monitor": "loss",
        "k": min(max(rows // (4 * outputs), 2), 10),
        "epochs": 100 if labelled < 1000 else 200,
        "reselect": 10 if rows < 20_000 else 25,
        # A prior of fixed strength: the more labels, the less it counts beside their mean loss.
        "weight_decay": min(max(0.75 / labelled, 1e-4), 5e-3),
    }


def _takes_recall(settings: Settings, shape: Shape) -> bool:
    return hasattr(settings, "recall") and not settings.unused(shape).get("recall")


def _summary(table: Table, readings: dict[str, str]) -> str:
    """Every column, grouped by how it is read. A matrix counts as one."""
    groups: dict[str, dict[str, None]] = {}
    for name in table.columns:
        groups.setdefault(readings[name], {})[re.sub(r"\[\d+\]$", "[...]", name)] = None
    lines = (f"\n  {how}: {quoted(*names, most=len(names))}" for how, names in groups.items())
    return f"{table.source} has {len(table):,} rows, and its columns are read as{''.join(lines)}"


def _baseline(data: Data, split: Split) -> float:
    model = Ridge() if data.y.is_floating_point() else LogisticRegression(max_iter=500)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about convergence, and about rare classes
        model.fit(data.x[split.train].numpy(), data.y[split.train].numpy())
        return float(model.score(data.x[split.val].numpy(), data.y[split.val].numpy()))


def _temperature(result: Result, y: torch.Tensor) -> float:
    """The one of least validation loss. It only softens: a few labels, all right, prove little."""
    logits, y = result.predict()[result.split.val].clamp_min(1e-30).log(), y[result.split.val]
    choices = [2 ** (step / 8) for step in range(33)]
    return min(choices, key=lambda choice: float(task_loss(logits / choice, y).sum()))


def fit_table(
    table: Any,
    label: str,
    *,
    id: str | None = None,
    edges: Any = None,
    model: str = "topk",
    ignore: str | Collection[str] = (),
    categorical: str | Collection[str] = (),
    unlabelled: str | None = None,
    refit: bool = True,
    checkpoints: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = False,
    **settings: Any,
) -> TableResult:
    """Trains a node model on a table's rows, and tells the logger "gsl_models.tables" what it read.

    Args:
        table: A path, a DataFrame, or a dict of `[rows]` or `[rows, features]` arrays.
        label: The column to predict. A blank cell is an unlabelled row.
        id: The column that names the rows; by default one called "id", if its values all differ.
        edges: A table of undirected edges between ids, with an optional column "weight".
        ignore: Columns to leave out.
        categorical: Columns, the label among them, whose every spelling or number is a category.
        unlabelled: A label that also means "no label".
        refit: Then train again on all labels. `val_score` and `history` stay the first run's.
        checkpoints: A folder in which to keep checkpoints, and from which to resume.
        settings: The model's settings; and `decimal`, `encoding`, `dates` and `sheet`, as in
            `gslk fit`. The other arguments are as in `fit`.

    Examples:
        >>> import gsl_models as gm
        >>> result = gm.fit_table({"mass": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}, "kind")
        >>> result.predictions().labels, result.predictions({"mass": [7]}).labels
        (['a', 'a', 'b', 'b'], ['b'])
    """
    reading = {name: settings.pop(name, None) for name in ("decimal", "encoding", "dates", "sheet")}
    spec, device = find_model(model), find_device(device)
    task = resolve(spec, "node", edges is not None, settings).task
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, got {seed}")
    inputs = [Path(given).resolve() for given in (table, edges) if isinstance(given, str | Path)]
    ignore, categorical = ([n] if isinstance(n, str) else n for n in (ignore, categorical))
    table = read_table(table, [label, *ignore, *categorical, id or "id"], **reading)
    if checkpoints is not None:
        table.version = Checkpoint(Path(checkpoints, CHECKPOINTS[0])).first_version()
    reader = version1.read_column if table.version == 1 else read_column
    label = table.require(label)
    ignore, categorical = ([table.require(n) for n in names] for names in (ignore, categorical))
    id = table.require(id) if id else table.id_column(["id", ""], [label, *ignore, *categorical])
    if id == label:
        raise ValueError(f"column {quoted(label)} cannot be both the label and the id")
    target, labels = read_labels(table, label, task, unlabelled, label in categorical)
    roles = dict.fromkeys(["", *ignore], "not used") | {id: "the rows' names", label: str(target)}
    read = {n: reader(table, n, n in categorical) for n in table.columns if n not in roles}
    note(_summary(table, roles | {name: how for name, (_, how) in read.items()}))
    if not (features := [feature for feature, _ in read.values() if feature]):
        raise ValueError(f"{table.source} has no column that can serve as a feature")
    about = {"id": id, "ids": table.ids(id), "given": target.given(table.texts(label))}
    links = given_edges(table, edges, None if id is None else about["ids"])

    y, outputs = torch.from_numpy(labels), len(target.classes or [None])
    labelled, width = int(is_labelled(y).sum()), sum(feature.width for feature in features)
    # Every class keeps an example to train on, and R² needs two to validate on.
    held = min(round(VALIDATION * labelled), labelled - outputs, MOST_VALIDATION)
    split = random_split(y, held if target.classes or held > 1 else 0, 0, seed)
    if not settings.get("preset"):
        settings = _suited_settings(spec.name, len(table), labelled, outputs) | settings
    task = "classification" if target.classes else "regression"
    settings = {"scaling": "none"} | settings | {"task": task}
    shape = Shape(width, outputs, has_edges=links is not None)
    large = len(table) >= LARGE and device.type == "cpu" and "recall" not in settings
    if large and _takes_recall(resolve(spec, "node", shape.has_edges, settings), shape):
        settings["recall"] = LARGE_RECALL
        note(
            f"the table is large, so searches for neighbours stop at {LARGE_RECALL:.0%} of the "
            "true ones; the setting recall=1 makes them exact"
        )
    sizes = len(table), width, outputs, 2 * len(links[1]) if links else 0
    require_memory(
        training_bytes(resolve(spec, "node", links is not None, settings), *sizes),
        f"training {spec.name} on {len(table):,} rows, {width:,} features and {outputs:,} outputs",
        torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None,
    )
    data, watcher = Data(torch.from_numpy(encode(table, features)), y=y), _Watcher()
    if links is not None:
        data.edge_index, data.edge_weight = both_ways(links, len(table))
    del table  # as text, it is the largest thing in memory

    def train(stage: int, split: Split, **changes: Any) -> Result:
        saving = [] if checkpoints is None else [Checkpoint(Path(checkpoints, CHECKPOINTS[stage]))]
        bar = progress and ("training", "training on all labels")[stage]
        changes |= {"split": split, "progress": bar, "callbacks": [*saving, watcher]}
        return fit(spec.name, data, seed, device, **settings | changes)

    first = final = train(0, split)
    target.temperature = _temperature(first, y) if target.classes else 1.0
    if refit and len(split.val):
        epochs = watcher.trainer.best_epoch + 1
        everything = Split(torch.cat(split[:2]), split.test, split.test)
        final = train(1, everything, epochs=epochs, patience=epochs, monitor="loss")
    about |= {"columns": [*read], "features": list(map(asdict, features)), "target": asdict(target)}
    about["validation_rows"] = len(split.val)
    about["baseline_score"] = _baseline(data, split) if len(split.val) else nan
    result = replace(TableResult(**vars(final)), val_score=first.val_score, history=first.history)
    result.extras["table"], result.inputs = about, inputs
    return result

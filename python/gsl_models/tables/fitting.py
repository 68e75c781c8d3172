"""`fit_table`: from a table with a few labels to a trained model."""

import os
import warnings
from collections.abc import Collection
from dataclasses import asdict
from math import nan
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from ..data import Split
from ..data.splits import is_labelled, random_split
from ..models import find_model
from ..presets import resolve
from ..training import Callback, Checkpoint, Result, Trainer, fit
from ..training.devices import find_device
from ..training.tasks import task_loss
from .capacity import require_memory
from .columns import choose_features, encode
from .defaults import DEFAULT_MODEL, suited_settings, training_bytes
from .edges import Edges, both_ways, own_edges, read_edges
from .labels import read_labels
from .reading import read_table
from .result import TableResult
from .table import Table, note, quoted

CHECKPOINTS = ("checkpoint-validate.pt", "checkpoint-refit.pt")
VALIDATION = 0.25
MOST_VALIDATION = 2000


class _Watcher(Callback):
    """Reports a resumed run, and remembers the best epoch."""

    best_epoch = 0

    def on_start(self, trainer: Trainer) -> None:
        if trainer.history:
            note(f"resuming from a checkpoint after epoch {len(trainer.history)}")

    def on_end(self, trainer: Trainer) -> None:
        self.best_epoch = trainer.best_epoch


def _names(given: str | Collection[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _id_column(table: Table, asked: str | None, taken: Collection[str]) -> str | None:
    if asked is not None:
        return table.require(asked)
    found = next((n for n in (table.find("id"), "") if n in table.columns and n not in taken), None)
    if found is not None:
        note(f"taking the ids from {f'column {quoted(found)}' if found else 'the first column'}")
    return found


def _given_edges(table: Table, ids: list[str] | None, edges: Any, encoding: Any) -> Edges | None:
    """Arrays have one plain numbering of their rows. A file's could start at 0, 1 or 2."""
    if edges is None:
        links = own_edges(table)
    elif table.edges is not None:
        raise ValueError(f"{table.source} has its own edge_index, so it takes no other edges")
    elif ids is None and not isinstance(table.rows, range):
        raise ValueError("edges refer to ids: name the table's id column with --id")
    else:
        links = read_edges(edges, ids or table.ids(None), table.decimal, encoding)
    return None if links is None else both_ways(links, len(table))


def _split(y: torch.Tensor, outputs: int, seed: int) -> Split:
    """Every class keeps an example to train on. R² needs two to validate on."""
    labelled = int(is_labelled(y).sum())
    size = min(round(VALIDATION * labelled), labelled - outputs, MOST_VALIDATION)
    return random_split(y, 0 if y.is_floating_point() and size < 2 else size, 0, seed)


def _baseline(data: Data, split: Split) -> float:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    if not len(split.val):
        return nan
    model = Ridge() if data.y.is_floating_point() else LogisticRegression(max_iter=500)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        model.fit(data.x[split.train].numpy(), data.y[split.train].numpy())
        return float(model.score(data.x[split.val].numpy(), data.y[split.val].numpy()))


def _temperature(result: Result, y: torch.Tensor) -> float:
    """The one of least validation loss. It only softens: a few labels, all right, prove little."""
    val = result.split.val
    logits = result.predict()[val].clamp_min(1e-30).log()
    choices = [2 ** (step / 8) for step in range(33)]
    return min(choices, key=lambda choice: float(task_loss(logits / choice, y[val]).sum()))


def fit_table(
    table: Any,
    label: str,
    *,
    id: str | None = None,
    edges: Any = None,
    model: str = DEFAULT_MODEL,
    ignore: str | Collection[str] = (),
    categorical: str | Collection[str] = (),
    unlabelled: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    refit: bool = True,
    checkpoints: str | os.PathLike[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = False,
    **settings: Any,
) -> TableResult:
    """Trains a node model on the rows of `table`: a path, a DataFrame or a dict of arrays.

    What it decides about the table, it reports to the logger "gsl_models.tables".

    Args:
        label: The column to predict. A blank cell is an unlabelled row.
        id: The column that names the rows; by default one called "id", if there is one.
        edges: A list of undirected edges between ids, with an optional column "weight".
        ignore: Columns to leave out.
        categorical: Columns, the label among them, whose every spelling or number is a category.
        unlabelled: A label that also means "no label".
        decimal: "." or ",", for a table that does not show which it uses.
        encoding: That of the text files, if it is not UTF-8.
        refit: After validating, train again on all labels for the best number of epochs.
            `val_score` and `history` remain those of the first run.
        checkpoints: A folder in which to keep checkpoints, and from which to resume.
        settings: The model's settings, in place of those chosen for the table's size.
    """
    spec, device = find_model(model), find_device(device)
    task = resolve(spec, "node", edges is not None, settings).task
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, got {seed}")
    ignore, categorical = _names(ignore), _names(categorical)
    table = read_table(table, [label, *ignore, *categorical, id or "id"], decimal, encoding)
    label = table.require(label)
    ignore, categorical = ([table.require(n) for n in names] for names in (ignore, categorical))
    id = _id_column(table, id, [label, *ignore, *categorical])
    if id == label:
        raise ValueError(f"column {quoted(label)} cannot be both the label and the id")
    ids = table.ids(id)
    target, labels = read_labels(table, label, task, unlabelled, label in categorical)
    columns = [name for name in table.columns if name not in (label, id, "", *ignore)]
    features = choose_features(table, columns, categorical)
    links = _given_edges(table, None if id is None else ids, edges, encoding)

    y, outputs = torch.from_numpy(labels), len(target.classes or [None])
    split, labelled = _split(y, outputs, seed), int(is_labelled(y).sum())
    suited = suited_settings(spec, len(table), labelled, outputs)
    if settings.get("preset"):
        suited = {"scaling": suited["scaling"]}
    settings = suited | settings | {"task": "classification" if target.classes else "regression"}
    chosen = resolve(spec, "node", links is not None, settings)
    width, count = sum(f.width for f in features), 0 if links is None else len(links[1])
    require_memory(
        training_bytes(chosen, len(table), width, outputs, count),
        f"training {spec.name} on {len(table):,} rows, {width:,} features and {outputs:,} outputs",
        "Use fewer rows or columns, or a smaller k or hidden with the top-k sparsifier",
        torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None,
    )
    data = Data(torch.from_numpy(encode(table, features)), y=y)
    if links is not None:
        data.edge_index, data.edge_weight = map(torch.from_numpy, links)
    del table  # as strings, it is the largest thing in memory

    watcher = _Watcher()

    def train(stage: int, split: Split, **changes: Any) -> Result:
        saving = [] if checkpoints is None else [Checkpoint(Path(checkpoints, CHECKPOINTS[stage]))]
        bar = progress and ("training", "training on all labels")[stage]
        changes |= {"split": split, "progress": bar, "callbacks": [*saving, watcher]}
        return fit(spec.name, data, seed, device, **settings | changes)

    first = final = train(0, split)
    if target.classes:
        target.temperature = _temperature(first, y)
    if refit and len(split.val):
        epochs = watcher.best_epoch + 1
        everything = Split(torch.cat(split[:2]), split.test, split.test)
        final = train(1, everything, epochs=epochs, patience=epochs, monitor="loss")
    about = {
        "id": id,
        "ids": ids,
        "columns": columns,
        "features": [asdict(feature) for feature in features],
        "target": asdict(target),
        "validation_rows": len(split.val),
        "baseline_score": _baseline(data, split),
    }
    scores = first.val_score, nan
    return TableResult(
        spec.name, final.model, *scores, first.history, final.split, final.data, {"table": about}
    )

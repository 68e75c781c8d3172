"""The TU collection, for graph classification."""

import json
from functools import partial
from pathlib import Path

import torch
from torch_geometric.datasets import TUDataset

from .graphs import GraphSet
from .registry import DATASETS, OTHERS, Benchmark, register_dataset
from .splits import Split, random_split, stratified_folds

_ERRICA = {
    "PROTEINS": "CHEMICAL/PROTEINS_full",
    "PROTEINS_full": "CHEMICAL/PROTEINS_full",
    "DD": "CHEMICAL/DD",
    "NCI1": "CHEMICAL/NCI1",
    "COLLAB": "COLLABORATIVE_DEGREE/COLLAB",
}
"""The folds of Errica et al. (2020), as their repository names them, under `ROOT/splits`."""


def _published_folds(name: str, root: Path) -> list[Split]:
    path = root / "splits" / f"{_ERRICA.get(name)}_splits.json"
    if name not in _ERRICA or not path.exists():
        return []
    folds = [(fold["model_selection"][0], fold["test"]) for fold in json.loads(path.read_bytes())]
    return [
        Split(*map(torch.tensor, (inner["train"], inner["validation"], test)))
        for inner, test in folds
    ]


def _tu(name: str, root: Path, attributes: bool = True) -> Benchmark:
    """Features are the real-valued node `attributes`, z-scored, and then the one-hot labels."""
    folder = root / "TUDataset"
    name = {path.name.lower(): path.name for path in folder.glob("*/")}.get(name.lower(), name)
    try:
        dataset = TUDataset(str(folder), name, use_node_attr=attributes)
    except Exception as error:  # a failed download raises whatever its HTTP client does
        if any((folder / name).glob("raw/*")):
            raise
        known = ", ".join(known for known in DATASETS if known != OTHERS)
        raise FileNotFoundError(
            f"data set {name!r} is not in {folder}, and could not be downloaded ({error}). "
            f"Give one of {known}, or the name of another TU data set"
        ) from error
    graphs = GraphSet.of(dataset)
    if attributes and dataset.num_node_attributes:
        real = graphs.x[:, : dataset.num_node_attributes]
        std, mean = torch.std_mean(real, 0, correction=0)
        real.sub_(mean).div_(std.masked_fill(std == 0, 1))
    if graphs.y is None:
        raise ValueError(f"data set {name!r} has no graph labels")
    y = graphs.y.squeeze(1)
    folds = _published_folds(name, root) or stratified_folds(y)
    return Benchmark(name, graphs, partial(random_split, y, 0.1, 0.1), folds)


register_dataset(_tu, "PROTEINS", "DD", "NCI1", "NCI109", "COLLAB", "Mutagenicity", "MUTAG", OTHERS)

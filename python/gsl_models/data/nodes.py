"""Data sets for node classification: citation networks, and scikit-learn's small tables."""

from functools import partial
from pathlib import Path

import torch
from torch_geometric.data import Data
from torch_geometric.datasets import CoraFull, Planetoid

from .registry import Benchmark, register_dataset
from .splits import per_class_split, random_split

_TABLES = {
    "Wine": ("load_wine", 10, 20),
    "Cancer": ("load_breast_cancer", 10, 20),
    "Digits": ("load_digits", 50, 100),
}
"""The loader, and the numbers of training and validation rows."""


def _planetoid(name: str, root: Path) -> Benchmark:
    return Benchmark(name, Planetoid(str(root / "Planetoid"), name)[0])


def _cora_full(name: str, root: Path) -> Benchmark:
    """It has no public split; 20 and 30 nodes of each class are the custom."""
    data = CoraFull(str(root / name))[0]
    return Benchmark(name, data, partial(per_class_split, data.y, 20, 30))


def _table(name: str, root: Path) -> Benchmark:
    from sklearn import datasets  # a second that other commands need not spend

    loader, train, val = _TABLES[name]
    x, y = getattr(datasets, loader)(return_X_y=True)
    data = Data(x=torch.from_numpy(x).float(), y=torch.from_numpy(y).long())
    return Benchmark(name, data, partial(random_split, data.y, val, len(y) - train - val))


register_dataset(_planetoid, "Cora", "CiteSeer", "PubMed")
register_dataset(_cora_full, "CoraFull")
register_dataset(_table, *_TABLES)

"""The small tables that come with scikit-learn. They have no edges, and need no download."""

from functools import partial
from pathlib import Path

import torch
from torch_geometric.data import Data

from .registry import Benchmark, register_dataset
from .splits import random_split

_TABLES = {
    "Wine": ("load_wine", 10, 20),
    "Cancer": ("load_breast_cancer", 10, 20),
    "Digits": ("load_digits", 50, 100),
}
"""The loader, and the numbers of training and validation rows."""


def _table(name: str, root: Path) -> Benchmark:
    from sklearn import datasets  # a second that other commands need not spend

    loader, train, val = _TABLES[name]
    x, y = getattr(datasets, loader)(return_X_y=True)
    data = Data(x=torch.from_numpy(x).float(), y=torch.from_numpy(y).long())
    return Benchmark(name, data, partial(random_split, data.y, val, len(y) - train - val))


register_dataset(_table, *_TABLES)

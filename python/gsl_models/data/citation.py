"""Citation networks, for node classification."""

from functools import partial
from pathlib import Path

from torch_geometric.datasets import CoraFull, Planetoid

from .registry import Benchmark, register_dataset
from .splits import per_class_split


def _planetoid(name: str, root: Path) -> Benchmark:
    return Benchmark(name, Planetoid(str(root / "Planetoid"), name)[0])


def _cora_full(name: str, root: Path) -> Benchmark:
    """It has no public split; 20 and 30 nodes of each class are the custom."""
    data = CoraFull(str(root / name))[0]
    return Benchmark(name, data, partial(per_class_split, data.y, 20, 30))


register_dataset(_planetoid, "Cora", "CiteSeer", "PubMed")
register_dataset(_cora_full, "CoraFull")

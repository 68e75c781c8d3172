"""Data sets by name, their splits, and batches of graphs. Importing a module registers its own."""

from . import corpora, nodes, tu  # noqa: F401
from .graphs import GraphSet
from .registry import DATASETS, Benchmark, load_dataset, register_dataset
from .splits import Split

__all__ = ["DATASETS", "Benchmark", "GraphSet", "Split", "load_dataset", "register_dataset"]

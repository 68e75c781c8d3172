"""The data sets that `gslk train` knows by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

from torch_geometric.data import Data

from .graphs import GraphSet
from .splits import Split


@dataclass(eq=False)
class Benchmark:
    """A data set, and the way it is split for evaluation.

    Examples:
        >>> from gsl_models.data import load_dataset
        >>> wine = load_dataset("Wine")
        >>> [len(part) for part in wine.split_of(seed=0)]
        [10, 20, 148]
    """

    name: str
    data: Data | GraphSet
    split: Callable[[int], Split] | None = None
    """The split for a seed. None leaves it to `fit`, which reads the masks."""
    folds: Sequence[Split] = ()
    """Fixed folds for cross-validation, where that is the custom."""

    def split_of(self, seed: int, fold: int | None = None) -> Split | None:
        """What a run gives `fit` as `split`."""
        if fold is not None:
            return self.folds[fold]
        return None if self.split is None else self.split(seed)


Loader = Callable[..., Benchmark]
"""Takes the name as it was registered, the folder that holds all data sets, and any options."""

DATASETS: dict[str, Loader] = {}
OTHERS = "*"
"""The name of the loader that is tried for any name not registered."""


def register_dataset(loader: Loader, *names: str) -> None:
    """Has `load_dataset` call `loader(name, root)` for each of `names`.

    Examples:
        >>> from torch_geometric.datasets import KarateClub
        >>> from gsl_models.data import DATASETS, Benchmark, load_dataset, register_dataset
        >>> register_dataset(lambda name, root: Benchmark(name, KarateClub()[0]), "Karate")
        >>> load_dataset("karate").data.num_nodes
        34
        >>> del DATASETS["Karate"]
    """
    DATASETS.update(dict.fromkeys(names, loader))


def load_dataset(name: str, root: str | Path = "data", **options: Any) -> Benchmark:
    """A public data set by name.

    Args:
        name: Such as "Cora", "Wine" or "PROTEINS", in any letter case.
        root: The folder that holds all data sets. PyG's loaders download what it lacks.
        **options: `attributes=False` for a TU data set, or `vectors` for text.

    Returns:
        The data, with its usual splits.

    Examples:
        >>> from gsl_models.data import load_dataset
        >>> wine = load_dataset("Wine")
        >>> wine.data.x.shape
        torch.Size([178, 13])
    """
    name = {known.lower(): known for known in DATASETS}.get(name.lower(), name)
    loader = DATASETS.get(name, DATASETS[OTHERS])
    for option in options:
        if option not in signature(loader).parameters:
            raise ValueError(f"{option} does not apply to the data set {name}")
    return loader(name, Path(root).expanduser(), **options)

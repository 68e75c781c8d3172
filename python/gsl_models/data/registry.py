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
    """A data set, and the way it is split for evaluation."""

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
    DATASETS.update(dict.fromkeys(names, loader))


def load_dataset(name: str, root: str | Path = "data", **options: Any) -> Benchmark:
    """The data set `name`, in any letter case. PyG's loaders download what `root` lacks."""
    name = {known.lower(): known for known in DATASETS}.get(name.lower(), name)
    loader = DATASETS.get(name, DATASETS[OTHERS])
    for option in options:
        if option not in signature(loader).parameters:
            raise ValueError(f"{option} does not apply to the data set {name}")
    return loader(name, Path(root).expanduser(), **options)

"""The data sets that `gslk train` knows by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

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


Loader = Callable[[str, Path], Benchmark]
"""Takes the name as it was registered, and the folder that holds all data sets."""

DATASETS: dict[str, Loader] = {}
OTHERS = "*"
"""The name of the loader that is tried for any name not registered."""


def register_dataset(loader: Loader, *names: str) -> None:
    DATASETS.update(dict.fromkeys(names, loader))


def load_dataset(name: str, root: str | Path = "data") -> Benchmark:
    """The data set `name`, in any letter case. PyG's loaders download what `root` lacks."""
    name = {known.lower(): known for known in DATASETS}.get(name.lower(), name)
    return DATASETS.get(name, DATASETS[OTHERS])(name, Path(root).expanduser())

"""Graph structure learning models on `gsl_kernels`, and a harness that trains them.

Each name is imported on first use, so that `gslk --help` need not wait for torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__all__ = [
    "DGSLN",
    "GCN",
    "IDGL",
    "Checkpoint",
    "GSLConv",
    "GSLPool",
    "GraphLearner",
    "Regularizer",
    "Result",
    "Settings",
    "WithLearnedGraph",
    "convergence",
    "documents",
    "fit",
    "fit_table",
    "load",
    "plots",
    "vocabulary",
]

# What type checkers and the API reference see. `_NAMES` below must say the same.
if TYPE_CHECKING:
    from . import plots
    from .data.text import documents, vocabulary
    from .loading import load
    from .models import DGSLN, GCN, IDGL
    from .models.settings import Settings
    from .nn import GraphLearner, GSLConv, GSLPool, Regularizer, WithLearnedGraph
    from .tables import fit_table
    from .training import Checkpoint, Result, fit
    from .training.convergence import convergence

_NAMES = {
    ".data.text": ("documents", "vocabulary"),
    ".models": ("DGSLN", "GCN", "IDGL"),
    ".nn": ("GraphLearner", "GSLConv", "GSLPool", "Regularizer", "WithLearnedGraph"),
    ".models.settings": ("Settings",),
    ".tables": ("fit_table",),
    ".loading": ("load",),
    ".training": ("Checkpoint", "Result", "fit"),
    ".training.convergence": ("convergence",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f".{name}", __name__):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

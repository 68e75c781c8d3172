"""Pictures of a node model's `Result`. Each function returns a matplotlib `Figure`."""

from .canvas import NoMatplotlibError, save
from .curves import convergence, training
from .networks import embedding, graphs, neighbours
from .views import learned_matrix

__all__ = [
    "NoMatplotlibError",
    "convergence",
    "embedding",
    "graphs",
    "learned_matrix",
    "neighbours",
    "save",
    "training",
]

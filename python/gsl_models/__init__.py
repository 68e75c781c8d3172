"""Graph structure learning models on `gsl_kernels`, and a harness that trains them."""

from . import plots
from .models import DGSLN, GCN
from .nn import GraphLearner, GSLConv, GSLPool, Regularizer, WithLearnedGraph
from .settings import Settings
from .tables import fit_table
from .training import Checkpoint, Result, fit, load

__all__ = [
    "DGSLN",
    "GCN",
    "Checkpoint",
    "GSLConv",
    "GSLPool",
    "GraphLearner",
    "Regularizer",
    "Result",
    "Settings",
    "WithLearnedGraph",
    "fit",
    "fit_table",
    "load",
    "plots",
]

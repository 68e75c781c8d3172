"""Graph structure learning models on `gsl_kernels`, and a harness that trains them."""

from . import plots
from .data.text import documents, vocabulary
from .models import DGSLN, GCN, IDGL
from .nn import GraphLearner, GSLConv, GSLPool, Regularizer, WithLearnedGraph
from .settings import Settings
from .tables import fit_table
from .training import Checkpoint, Result, fit, load
from .training.convergence import convergence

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

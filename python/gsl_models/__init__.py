"""Graph structure learning models on `gsl_kernels`, and a harness that trains them."""

from .models import DGSLN, GCN
from .nn import GraphLearner, GSLConv, GSLPool, Regularizer, WithLearnedGraph
from .settings import Settings
from .training import Result, fit, load

__all__ = [
    "DGSLN",
    "GCN",
    "GSLConv",
    "GSLPool",
    "GraphLearner",
    "Regularizer",
    "Result",
    "Settings",
    "WithLearnedGraph",
    "fit",
    "load",
]

"""The layers of DGSLN, for use in any model."""

from .context import Context
from .conv import GCNLayer, GSLConv
from .learner import GraphLearner
from .messages import WithLearnedGraph, weighted_messages
from .pool import GSLPool
from .regularizer import Regularizer
from .scaler import Scaler
from .state import Layout, State
from .summary import max_pool, readout

__all__ = [
    "Context",
    "GCNLayer",
    "GSLConv",
    "GSLPool",
    "GraphLearner",
    "Layout",
    "Regularizer",
    "Scaler",
    "State",
    "WithLearnedGraph",
    "max_pool",
    "readout",
    "weighted_messages",
]

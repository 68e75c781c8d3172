"""The models that `fit` and `gslk train` know by name. Importing a module registers its own."""

from .base import Model, Output, Shape
from .dgsln import DGSLN, DGSLNSettings
from .gcn import GCN
from .registry import MODELS, ModelSpec, find_model, register

__all__ = [
    "DGSLN",
    "GCN",
    "MODELS",
    "DGSLNSettings",
    "Model",
    "ModelSpec",
    "Output",
    "Shape",
    "find_model",
    "register",
]

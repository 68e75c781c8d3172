"""The models that `fit` and `gslk train` know by name. Importing a module registers its own."""

from . import hgpsl, sagpool, topk  # noqa: F401
from .base import Model, Output
from .dgsln import DGSLN, DGSLNSettings
from .gcn import GCN
from .idgl import IDGL
from .idgl_settings import IDGLSettings
from .registry import MODELS, ModelSpec, find_model, register
from .settings import Shape
from .stack import StackSettings

__all__ = [
    "DGSLN",
    "GCN",
    "IDGL",
    "MODELS",
    "DGSLNSettings",
    "IDGLSettings",
    "Model",
    "ModelSpec",
    "Output",
    "Shape",
    "StackSettings",
    "find_model",
    "register",
]

"""The models that `fit` and `gslk train` know by name. Importing a module registers its own."""

from .base import Model, Output
from .dgsln import DGSLN, DGSLNSettings
from .gcn import GCN
from .hgpsl import HGPSL
from .idgl import IDGL
from .idgl_settings import IDGLSettings
from .registry import MODELS, ModelSpec, find_model, register
from .sagpool import SAGPool
from .settings import Shape
from .stack import StackSettings
from .topk import TopKModel

__all__ = [
    "DGSLN",
    "GCN",
    "HGPSL",
    "IDGL",
    "MODELS",
    "DGSLNSettings",
    "IDGLSettings",
    "Model",
    "ModelSpec",
    "Output",
    "SAGPool",
    "Shape",
    "StackSettings",
    "TopKModel",
    "find_model",
    "register",
]

"""Models by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..nn.choices import unknown
from .base import Model
from .settings import Settings, Shape


@dataclass(frozen=True)
class ModelSpec:
    """What `fit` needs to build a model from its name.

    Examples:
        >>> from gsl_models.models import find_model
        >>> find_model("dgsln-h").fixed["pooling"]
        'hierarchical'
    """

    name: str
    settings: type[Settings]
    """The model's settings class."""
    build: Callable[[Shape, Any], Model]
    """Makes the model from a `Shape` and its settings; usually its class."""
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The presets of a model from outside this package, keyed as in `gsl_models.presets`."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The settings that set this name apart from others with the same `build`."""
    levels: Sequence[str] = ("node", "graph")
    """The tasks that it can do."""


MODELS: dict[str, ModelSpec] = {}


def register(spec: ModelSpec) -> None:
    """Makes a model known to `fit` and `load` under `spec.name`.

    Examples:
        >>> from gsl_models.models import GCN, MODELS, ModelSpec, StackSettings, register
        >>> register(ModelSpec("deep-gcn", StackSettings, GCN, fixed={"layers": 4}))
        >>> MODELS.pop("deep-gcn").fixed
        {'layers': 4}
    """
    MODELS[spec.name] = spec


def find_model(name: str) -> ModelSpec:
    """The registered model of this name, in any letter case. An unknown name is a `ValueError`.

    Examples:
        >>> from gsl_models.models import find_model
        >>> find_model("DGSLN_h").levels
        ('graph',)
    """
    key = str(name).lower().replace("_", "-")
    if key not in MODELS:
        raise unknown("model", name, sorted(MODELS))
    return MODELS[key]

"""Models by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..nn.choices import unknown
from .base import Model
from .settings import Settings, Shape


@dataclass(frozen=True)
class ModelSpec:
    """What `fit` needs to build a model from its name."""

    name: str
    settings: type[Settings]
    build: Callable[[Shape, Any], Model]
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The presets of a model from outside this package, keyed as in `gsl_models.presets`."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The settings that set this name apart from others with the same `build`."""
    levels: Sequence[str] = ("node", "graph")


MODELS: dict[str, ModelSpec] = {}


def register(spec: ModelSpec) -> None:
    MODELS[spec.name] = spec


def find_model(name: str) -> ModelSpec:
    key = str(name).lower().replace("_", "-")
    if key not in MODELS:
        raise unknown("model", name, sorted(MODELS))
    return MODELS[key]

"""Models by name, each with its settings and presets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..nn.choices import unknown
from .base import Model, Shape
from .settings import Settings

_AUTOMATIC = ("node", "graph", "no-edges")


@dataclass(frozen=True)
class ModelSpec:
    """Settings are laid over the dataclass's defaults in this order: the preset of the task's
    level, "node" or "graph"; "no-edges"; `fixed`; the data set's preset; the presets asked for;
    the caller's own values. After each preset NAME comes "NAME/LEVEL", if there is one."""

    name: str
    settings: type[Settings]
    build: Callable[[Shape, Any], Model]
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Keyed in lower case."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """What sets this name apart from others that share its builder."""
    levels: Sequence[str] = ("node", "graph")

    def resolve(
        self, level: str, has_edges: bool, dataset: str, values: Mapping[str, Any]
    ) -> Settings:
        if level not in self.levels:
            wanted = "a data set of graphs" if level == "node" else "one graph, as a Data"
            raise ValueError(f"{self.name} is not for {level} tasks: it needs {wanted}")
        asked = [name.strip().lower() for name in str(values.get("preset", "")).split(",")]
        known = sorted({name.partition("/")[0] for name in self.presets} - set(_AUTOMATIC))
        for name in asked:
            if name and name not in known:
                raise unknown("preset", name, known)

        def laid(*names: str) -> dict[str, Any]:
            keys = [key for name in names for key in (name, f"{name}/{level}")]
            return {k: v for key in keys for k, v in self.presets.get(key, {}).items()}

        automatic = laid(level) if has_edges else laid(level, "no-edges")
        return self.settings.from_dict(
            {**automatic, **self.fixed, **laid(dataset.lower(), *asked), **values}
        )


MODELS: dict[str, ModelSpec] = {}


def register(spec: ModelSpec) -> None:
    MODELS[spec.name] = spec


def find_model(name: str) -> ModelSpec:
    key = str(name).lower().replace("_", "-")
    if key not in MODELS:
        raise unknown("model", name, sorted(MODELS))
    return MODELS[key]

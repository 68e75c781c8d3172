"""Reads the presets' files, and lays their values over a model's defaults."""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..models import ModelSpec
from ..models.settings import Settings
from ..nn.choices import unknown

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_AUTOMATIC = {"node", "graph", "no-edges"}


@cache
def _files() -> dict[str, dict[str, Any]]:
    paths = sorted(Path(__file__).parent.glob("*.toml"))
    return {path.stem: tomllib.loads(path.read_text("utf-8")) for path in paths}


def _own_presets(spec: ModelSpec) -> tuple[dict[str, Any], list[str]]:
    """The model's tables, and the names among them that exclude each other."""
    tables: dict[str, Any] = {}
    for content in _files().values():
        if spec.name in content.get("models", ()):
            tables |= content
    tables.pop("models", None)
    exclusive = tables.pop("exclusive", [])
    return tables | dict(spec.presets), exclusive


def _names(keys: Iterable[str]) -> set[str]:
    return {key.partition("/")[0] for key in keys} - _AUTOMATIC


def _split(preset: object) -> list[str]:
    return [name for part in str(preset).split(",") if (name := part.strip().lower())]


def with_dataset(spec: ModelSpec, dataset: str, preset: str = "") -> str:
    """The `preset` setting for a public data set: its own preset, if any, and then `preset`.

    Examples:
        >>> from gsl_models.models import find_model
        >>> from gsl_models.presets import with_dataset
        >>> with_dataset(find_model("idgl"), "Cora", "no-iteration")
        'cora,no-iteration'
    """
    known = _names([*_own_presets(spec)[0], *_files()["datasets"]])
    first = [name for name in [dataset.lower()] if name in known and name not in _split(preset)]
    return ",".join(first + _split(preset))


def resolve(spec: ModelSpec, level: str, has_edges: bool, values: Mapping[str, Any]) -> Settings:
    """The settings that `fit` would train with.

    Args:
        spec: The model.
        level: "node" or "graph".
        has_edges: Whether the data comes with edges.
        values: The caller's settings, `preset` among them.

    Returns:
        An instance of `spec.settings`.

    Examples:
        >>> from gsl_models.models import find_model
        >>> from gsl_models.presets import resolve
        >>> settings = resolve(find_model("dgsln"), "node", True, {"preset": "cora", "k": 8})
        >>> settings.hidden, settings.k
        (64, 8)
    """
    if level not in spec.levels:
        wanted = "a data set of graphs" if level == "node" else "one graph, as a Data"
        raise ValueError(f"{spec.name} is not for {level} tasks: it needs {wanted}")
    (own, exclusive), shared = _own_presets(spec), _files()["datasets"]
    asked, keys = _split(values.get("preset", "")), {*own, *shared}
    for name in asked:
        if name not in _names(keys) and not _names(own):
            raise ValueError(f"unknown preset {name!r}: {spec.name} has none of its own")
        if name not in _names(keys):
            raise unknown("preset", name, sorted(_names(own)))
        if not {name, f"{name}/{level}"} & keys:
            raise ValueError(f"the preset {name!r} is not for {level} tasks")

    def merged(tables: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
        parts = (tables.get(key, {}) for name in names for key in (name, f"{name}/{level}"))
        return {setting: value for part in parts for setting, value in part.items()}

    replaced = [name for name in asked if name in exclusive][:-1]
    applied = list(asked)
    for name in replaced:
        applied.remove(name)
    automatic = merged(own, [level] if has_edges else [level, "no-edges"])
    return spec.settings.from_dict(
        {**automatic, **spec.fixed, **merged(shared, asked), **merged(own, applied), **values}
    )

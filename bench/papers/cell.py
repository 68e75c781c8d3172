"""One figure of a table: a model on a data set, over seeds or folds."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from gsl_models.models import find_model
from gsl_models.models.settings import Settings, Shape
from gsl_models.presets import resolve, with_dataset

CITATIONS = ("Cora", "CiteSeer", "PubMed", "CoraFull")
TABULAR = ("Wine", "Cancer", "Digits")
TEXT = ("20News", "MRD")

Run = tuple[int, int | None]
"""A seed, and a fold or None."""
Record = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    model: str
    dataset: str
    overrides: dict[str, Any] = field(default_factory=dict)
    """What `gslk train` would be given with `--set`."""
    seeds: range = range(1)
    folds: int = 0
    """How many of the ten folds each seed runs; 0 for the data set's own or a random split."""
    purpose: Literal["test", "search"] = "test"
    """A search's runs record no test score."""

    @property
    def runs(self) -> list[Run]:
        return [(seed, fold) for seed in self.seeds for fold in range(self.folds) or [None]]

    @property
    def shape(self) -> Shape:
        """What is known of the data without loading it. The widths are placeholders."""
        name, extras = self.dataset, {"vectors": None} if self.dataset in TEXT else {}
        level = "node" if name in CITATIONS + TABULAR else "graph"
        return Shape(1, 1, level, name == "MRD", name not in TABULAR + TEXT, extras=extras)

    @property
    def settings(self) -> Settings:
        """With today's presets, so that a change to one outdates the results that it touches."""
        spec, shape = find_model(self.model), self.shape
        preset = with_dataset(spec, self.dataset, self.overrides.get("preset", ""))
        settings = resolve(spec, shape.level, shape.has_edges, self.overrides | {"preset": preset})
        return replace(settings, preset="")

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings for `fit`, which refuses any that another one has left without effect."""
        unused = self.settings.unused(self.shape)
        return {key: value for key, value in asdict(self.settings).items() if not unused.get(key)}

    def but(self, **overrides: Any) -> "Cell":
        return replace(self, overrides=self.overrides | overrides)

    def __str__(self) -> str:
        options = (f"{key}={value}" for key, value in self.overrides.items())
        return " ".join((self.model, self.dataset, *options))


Fetch = Callable[[Cell], dict[Run, Record]]
"""The finished runs of a cell, some of which it may train first."""

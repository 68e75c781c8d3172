"""One figure of a table: a model on a data set, over seeds or folds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gsl_models.models import find_model
from gsl_models.models.settings import Settings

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
    def settings(self) -> Settings:
        """With today's presets, so that a change to one outdates the results that it touches."""
        level = "node" if self.dataset in CITATIONS + TABULAR else "graph"
        has_edges = self.dataset not in TABULAR + TEXT
        settings = find_model(self.model).resolve(level, has_edges, self.dataset, self.overrides)
        return replace(settings, preset="")

    def but(self, **overrides: Any) -> "Cell":
        return replace(self, overrides=self.overrides | overrides)

    def __str__(self) -> str:
        options = (f"{key}={value}" for key, value in self.overrides.items())
        return " ".join((self.model, self.dataset, *options))


Fetch = Callable[[Cell], dict[Run, Record]]
"""The finished runs of a cell, some of which it may train first."""

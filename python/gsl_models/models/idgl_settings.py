"""IDGL's settings, with the published ones as presets."""

from dataclasses import dataclass
from typing import Any, Literal

from .encoded import TRAINING, KNNSettings
from .settings import bounded


@dataclass(frozen=True)
class IDGLSettings(KNNSettings):
    skip: float = bounded(0.8, 0, 1)
    """λ: the share of the initial graph."""
    update: float = bounded(0.1, 0, 1)
    """η: the share of an iteration's graph, against that of pass 0."""
    smoothness: float = bounded(0.2)
    """α"""
    barrier: float = bounded(0.0)
    """β"""
    frobenius: float = bounded(0.0)
    """γ"""
    epsilon: float = bounded(0.0, 0, 1)
    """Similarities above it are kept."""
    heads: int = bounded(4, 1)
    tolerance: float = bounded(1e-3)
    """δ: iterations stop once the graph's relative squared change is no more than this."""
    iterations: int = bounded(10)
    """T: the most iterations after pass 0."""
    stopping: Literal["dynamic", "fixed"] = "dynamic"
    iteration_dropout: float = bounded(0.5, 0, 1)
    """On the embedding of each iteration; `dropout` is for that of pass 0."""
    warmup: int = bounded(0)
    """The first epochs, which run pass 0 alone."""
    top_k: int | None = bounded(None, 1)
    """Keep each row's largest positive similarities, in place of those above `epsilon`."""
    anchors: int | float | None = bounded(None, 1e-9)
    """Score against this many random nodes of each graph (an int), or this fraction (a float)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.anchors, float) and self.anchors > 1:
            raise ValueError(f"anchors must be a count or a fraction up to 1, got {self.anchors}")


def _row(*values: float, **others: Any) -> dict[str, Any]:
    names = "skip update smoothness barrier frobenius epsilon heads tolerance iteration_dropout"
    return dict(zip(names.split(), values, strict=True), **others)


_WINE = _row(0.8, 0.7, 0.1, 0.1, 0.3, 0.75, 1, 1e-3, 0.5, k=20)
_BRIEF = {"heads": 1, "iterations": 2, "lr": 0.03, "epochs": 120, "monitor": "score"}
PRESETS: dict[str, dict[str, Any]] = {
    "node": {"monitor": "objective"},
    "graph": TRAINING["graph"],
    "no-edges/node": _WINE,
    "cora": _row(0.8, 0.1, 0.2, 0, 0, 0, 4, 4e-5, 0.5, feature_dropout=0.5),
    "citeseer": _row(0.6, 0.5, 0.4, 0, 0.2, 0.3, 1, 1e-3, 0),
    "pubmed": _row(0.7, 0.3, 0, 0.03, 0, 0.1, 6, 8e-5, 0),
    "wine": {**_WINE, "warmup": 50},
    "cancer": _row(0.25, 0.1, 0.4, 0.2, 0.1, 0.9, 1, 1e-3, 0.5, k=40, warmup=25),
    "digits": _row(0.4, 0.1, 0.4, 0.1, 0, 0.65, 8, 1e-4, 0.3, k=24, warmup=120),
    # α is published as 0.5 and 0.2, for code that drops its gradient after pass 0. With that
    # gradient, so large a weight drives the embedding to zero.
    "20news": _row(0.1, 0.4, 0.002, 0.01, 0.3, 0.3, 12, 8e-3, 0.01, k=950, **TRAINING["20news"]),
    "mrd": _row(0.5, 0.9, 0.002, 0, 0.1, 0.4, 5, 4e-2, 0.01, k=350, **TRAINING["mrd"]),
    "no-regularizer": {"smoothness": 0, "barrier": 0, "frobenius": 0},
    "no-iteration": {"iterations": 0},
    "fixed-iterations": {"stopping": "fixed"},
    "citeseer-quick": _BRIEF,
    "pubmed-quick": {**_BRIEF, "weight_decay": 1e-3, "feature_dropout": 0.3},
    "few-edges": {
        "top_k": 50,
        "iterations": 2,
        "hidden": 64,
        "lr": 0.02,
        "epochs": 300,
        "monitor": "score",
    },
}
ANCHOR_PRESETS = PRESETS | {
    "node": {**PRESETS["node"], "anchors": 700},
    "graph": {**PRESETS["graph"], "anchors": 0.4},
    "cora": _row(
        0.8, 0.1, 0.2, 0, 0.1, 0, 4, 8.5e-5, 0, feature_dropout=0.5, dropout=0.6, anchors=1000
    ),
}

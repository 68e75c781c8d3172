"""The tables of IDGL's slides, with the published figures."""

from collections.abc import Sequence
from typing import Any

from .cell import CITATIONS, TABULAR, TEXT, Cell
from .table import Maker, Row, Table

SEEDS = dict.fromkeys(TABULAR, 5) | {"Cora": 3, "CiteSeer": 3}
"""One for the others."""
_BRIEFLY = {"lr": 0.005, "anneal": True, "epochs": 10}
SHORTENED: dict[str, dict[str, Any]] = {
    "20News": {**_BRIEFLY, "max_tokens": 128, "hidden": 64},
    "MRD": _BRIEFLY,
}
"""For all three text models; IDGL also iterates only once."""
QUICK = {"CiteSeer": "idgl", "PubMed": "idgl-anchor"}
"""The data sets that have a searched preset, and the model for each."""
NODE_SETS = ("Cora", "CiteSeer", "PubMed", *TABULAR)


def seeds(model: str, only: Sequence[str] | None = None, **overrides: Any) -> Maker:
    def make(dataset: str) -> Cell | None:
        if only is not None and dataset not in only:
            return None
        return Cell(model, dataset, overrides, range(SEEDS.get(dataset, 1)))

    return make


def _shortened(model: str, **overrides: Any) -> Maker:
    return lambda dataset: Cell(model, dataset, SHORTENED[dataset] | overrides)


def _quick(dataset: str) -> Cell | None:
    if dataset not in QUICK:
        return None
    return Cell(QUICK[dataset], dataset, {"preset": f"{dataset.lower()}-quick"}, range(3))


def _gcn(dataset: str) -> Cell:
    if dataset in CITATIONS:
        return Cell("gcn", dataset, seeds=range(10))
    return Cell("knn-gcn", dataset, seeds=range(SEEDS[dataset]))


_EXACT = [name for name in NODE_SETS if name != "PubMed"]
TABLES = {
    "idgl-1": Table(
        "Node classification",
        NODE_SETS,
        [
            Row("IDGL", seeds("idgl", _EXACT), (84.5, 74.1, None, 97.8, 95.1, 93.1)),
            Row("IDGL, anchors, 400 epochs", seeds("idgl-anchor", ["PubMed"], epochs=400)),
            Row("IDGL, quick", _quick),
            Row("GCN, tuned; or kNN-GCN", _gcn, (81.0, 70.9, None, 95.9, 94.7, 89.5)),
        ],
    ),
    "idgl-2": Table(
        "Text",
        TEXT,
        [
            Row("IDGL", seeds("idgl"), (83.6, 63.7)),
            Row("kNN-GCN", seeds("knn-gcn"), (81.3, 60.1)),
            Row("BiLSTM", seeds("bilstm"), (80.0, 53.1)),
        ],
    ),
    "idgl-2-short": Table(
        "Text, shortened",
        TEXT,
        [
            Row("IDGL", _shortened("idgl", iterations=1)),
            Row("kNN-GCN", _shortened("knn-gcn")),
            Row("BiLSTM", _shortened("bilstm")),
        ],
    ),
    "idgl-3": Table(
        "Ablations",
        (*_EXACT, "20News"),
        [
            Row("IDGL", seeds("idgl"), (84.5, 74.1, 97.8, 95.1, 93.1, 83.6)),
            Row(
                "`no-regularizer`",
                seeds("idgl", preset="no-regularizer"),
                (84.3, 71.5, 97.3, 94.9, 91.5, 83.4),
            ),
            Row(
                "`no-iteration`",
                seeds("idgl", preset="no-iteration"),
                (83.5, 71.0, 97.2, 94.7, 92.4, 83.0),
            ),
        ],
    ),
    "idgl-fig5": Table(
        "The stopping rule against a fixed number of iterations",
        _EXACT,
        [
            Row("The rule", seeds("idgl")),
            *(Row(str(t), seeds("idgl", stopping="fixed", iterations=t)) for t in (1, 2, 4, 7, 10)),
        ],
    ),
}

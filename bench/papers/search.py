"""The searches behind the presets. They read validation scores only, on seeds of their own.

A search tries each change once, in order, on top of those that it has kept. DGSLN and GCN get
the same number of trials, seeds and folds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from .cell import Cell, Fetch
from .table import markdown

Changes = dict[str, Any]

FIRST_SEED = 100

CHANGES: dict[tuple[str, str], list[Changes]] = {
    ("gcn", "node"): [
        {"dropout": 0.5},
        {"dropout": 0.8},
        {"hidden": 16},
        {"hidden": 64},
        {"lr": 0.01, "epochs": 300},
        {"lr": 0.05},
        {"weight_decay": 2e-4},
        {"weight_decay": 1e-3},
        {"weight_decay": 2e-3},
        {"layers": 3},
        {"layers": 3, "residual": True},
        {"norm": "layer"},
        {"monitor": "loss"},
    ],
    ("dgsln", "node"): [
        {"gate": 0.4},
        {"gate": 4.0},
        {"k": 8},
        {"hops": 5},
        {"context": 32},
        {"context": 128},
        {"agreement": 0.4},
        {"agreement": 2.0, "sharpness": 2.5},
        {"dropout": 0.8, "hidden": 64},
        {"weight_decay": 1e-3},
        {"fusion": "feature"},
        {"score": "weighted-cosine"},
        {"fixed_graph": False, "score": "additive", "context": 0, "k": 4, "gate": 0.2},
    ],
    ("gcn", "graph"): [
        {"norm": "none"},
        {"layers": 2},
        {"layers": 5},
        {"hidden": 64},
        {"lr": 2e-3, "patience": 25},
    ],
    ("dgsln-h", "graph"): [
        {"fixed_graph": True},
        {"gate": 0.02, "ratio": 1.0},
        {"score": "cosine"},
        {"hidden": 64},
        {"lr": 2e-3, "patience": 25},
    ],
}
_ANNEALED = {"anneal": True, "lr": 0.01, "epochs": 60, "patience": 60, "monitor": "score"}
_BRIEFLY = {**_ANNEALED, "lr": 5e-3, "epochs": 25, "monitor": "loss"}
_SMALL_SETS = {
    "gcn": [_BRIEFLY, {"dropout": 0.5}],
    "dgsln-h": [{"layers": 2, "hidden": 64}, _BRIEFLY],
}
SECOND_ROUND: dict[str, dict[str, list[Changes]]] = {
    "PROTEINS": _SMALL_SETS,
    "DD": _SMALL_SETS,
    "NCI1": {
        "gcn": [_ANNEALED, {"hidden": 64}, {"weight_decay": 1e-3}, {"dropout": 0.5}],
        "dgsln-h": [
            _ANNEALED,
            {"layers": 5, "ratio": 1.0},
            {"hidden": 64},
            {**_ANNEALED, "hidden": 64, "gate": 0.02},
        ],
    },
}
_TOP_K = {"top_k": 20, "iterations": 2, "lr": 0.02, "epochs": 300, "monitor": "score"}
FEW_EDGES: dict[str, list[Changes]] = {
    "gcn": [
        {"lr": 0.01, "epochs": 300},
        {"hidden": 64},
        {"dropout": 0.5},
        {"weight_decay": 2e-4},
        {"layers": 3, "residual": True},
    ],
    "idgl": [
        {"skip": 0.5},
        {"feature_dropout": 0.0},
        {"hidden": 64},
        {"top_k": 50},
        {"update": 0.4},
    ],
}
"""For Cora with 80% of its edges deleted."""
_BRIEF_IDGL = {"heads": 1, "iterations": 2, "lr": 0.03, "epochs": 120, "monitor": "score"}
IDGL: list[Changes] = [
    {"weight_decay": 1e-3},
    {"skip": 0.5},
    {"feature_dropout": 0.3},
    {"hidden": 64},
]


@dataclass(frozen=True)
class Trial:
    changes: Changes
    val: float
    kept: bool


@dataclass(frozen=True)
class Search:
    start: Cell
    changes: Sequence[Changes]
    margin: float
    """The points that a change must gain to be kept."""
    preset: str = ""
    """The preset that holds the winner, if it is not the data set's own."""

    @property
    def winner(self) -> Cell:
        """What the product runs on this data."""
        noise = {key: value for key, value in self.start.overrides.items() if key == "delete_edges"}
        return replace(self.start, overrides={"preset": self.preset, **noise})

    def trials(self, fetch: Fetch) -> Iterator[Trial]:
        """The start, then each change. They end early at one whose runs are not all done."""
        best, score = self.start, None
        for changes in ({}, *self.changes):
            cell = best.but(**changes)
            runs = fetch(cell)
            if len(runs) < len(cell.runs):
                return
            val = fmean(run["val"] for run in runs.values())
            kept = score is None or val > score + self.margin
            if kept:
                best, score = cell, val
            yield Trial(changes, val, kept)

    def row(self, fetch: Fetch) -> list[str]:
        trials, cell = list(self.trials(fetch)), self.start
        kept = [trial for trial in trials if trial.kept]
        name = cell.dataset + (", 80% deleted" if "delete_edges" in cell.overrides else "")
        scores = f"{kept[0].val:.1f} → {kept[-1].val:.1f}" if kept else "not run"
        total = len(self.changes) + 1
        count = f"{total}" if len(trials) == total else f"{len(trials)} of {total}"
        preset = f"[`{(self.preset or cell.dataset).lower()}`](../models.md#presets)"
        return [name, f"`{cell.model}`", f"{count} × {len(cell.runs)}", scores, preset]


def _start(model: str, dataset: str, seeds: int, folds: int = 0, **overrides: Any) -> Cell:
    return Cell(model, dataset, overrides, range(FIRST_SEED, FIRST_SEED + seeds), folds, "search")


SEARCHES = [
    *(
        Search(_start(model, dataset, seeds, preset="tuned"), CHANGES[model, "node"], 0.1)
        for dataset, seeds in {"Cora": 3, "CiteSeer": 3, "PubMed": 1}.items()
        for model in ("dgsln", "gcn")
    ),
    *(
        Search(
            _start(model, dataset, 1, folds, preset="tuned"),
            CHANGES[model, "graph"] + SECOND_ROUND[dataset][model],
            0.5,
        )
        for dataset, folds in {"PROTEINS": 4, "DD": 10, "NCI1": 2}.items()
        for model in ("dgsln-h", "gcn")
    ),
    *(
        Search(_start(model, dataset, seeds, **_BRIEF_IDGL), IDGL, 0.1, f"{dataset}-quick")
        for model, dataset, seeds in (("idgl", "CiteSeer", 3), ("idgl-anchor", "PubMed", 1))
    ),
    *(
        Search(
            _start(model, "Cora", 1, delete_edges=0.8, **start), FEW_EDGES[model], 0.1, "few-edges"
        )
        for model, start in (("idgl", _TOP_K), ("gcn", {}))
    ),
]


def report(fetch: Fetch) -> str:
    header = ["Data", "Model", "Trials × runs", "Validation", "Winner"]
    return markdown(header, [search.row(fetch) for search in SEARCHES])

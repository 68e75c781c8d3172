"""The tables of the DGSLN paper, and its Figures 8 and 9 as tables, with the published figures."""

from dataclasses import replace
from typing import Any

from .cell import Cell
from .table import Maker, Row, Table, cost, words

FOLDED = ("PROTEINS", "DD", "NCI1")
OTHERS = ("NCI109", "COLLAB", "Mutagenicity")


def nodes(model: str, **overrides: Any) -> Maker:
    return lambda dataset: Cell(model, dataset, overrides, range(10))


def folds(model: str, **overrides: Any) -> Maker:
    return lambda dataset: Cell(model, dataset, overrides, folds=10)


def split(model: str = "dgsln-h", preset: str = "tuned", **overrides: Any) -> Maker:
    """One random 80/10/10 split."""
    return lambda dataset: Cell(model, dataset, {"preset": preset, **overrides})


def _ablations(title: str, *rows: Row) -> Table:
    return Table(title, FOLDED, [Row("DGSLN_h", split(), (86.84, 79.97, 76.92)), *rows])


def _sweep(title: str, **values: tuple[Any, ...]) -> Table:
    changes = ({name: value} for name, options in values.items() for value in options)
    return Table(title, FOLDED, [Row(words(change), split(**change)) for change in changes])


def _hgp_sl(sparsifier: str) -> Maker:
    return split("hgp-sl", "", sparsifier=sparsifier)


def _timed(model: str) -> Maker:
    return split(model, "paper" if model.startswith("dgsln") else "", epochs=5)


TABLES = {
    "dgsln-2": Table(
        "Graph classification, ten folds",
        FOLDED,
        [
            Row("DGSLN_h", folds("dgsln-h"), (86.84, 79.97, 76.92)),
            Row("DGSLN_g", folds("dgsln-g"), (83.37, 78.55, 79.76)),
            Row("DGSLN_n", folds("dgsln"), (82.76, 76.95, 75.22)),
            Row("DGSLN_h-Fast", folds("dgsln-h-fast"), (85.98, 79.07, 76.56)),
            Row("GCN, tuned", folds("gcn"), (74.17, 75.26, 72.49)),
            Row("DGSLN_h, `as-printed`", folds("dgsln-h", preset="as-printed")),
        ],
    ),
    "dgsln-2-others": Table(
        "Graph classification, one random split",
        OTHERS,
        [
            Row("DGSLN_h", split(), (77.20, 82.67, 80.48)),
            Row("DGSLN_g", split("dgsln-g"), (80.34, 79.86, 81.92)),
            Row("DGSLN_n", split("dgsln"), (76.94, 81.82, 80.15)),
            Row("DGSLN_h-Fast", split("dgsln-h-fast"), (77.26, 82.06, 80.15)),
            Row("GCN", split("gcn"), (70.70, 80.60, 78.01)),
        ],
    ),
    "dgsln-2-pooling": Table(
        "The pooling baselines, one random split",
        FOLDED + OTHERS,
        [
            Row("SAGPool_g", split("sagpool-g", ""), (70.04, 76.19, 74.18, 74.06, 74.48, 77.35)),
            Row("SAGPool_h", split("sagpool-h", ""), (71.86, 75.45, 67.45, 67.86, 72.76, 77.02)),
            Row("HGP-SL", _hgp_sl("sparsemax"), (83.92, 77.12, 77.13, 76.33, None, 78.85)),
        ],
    ),
    "dgsln-3": Table(
        "Node classification",
        ("Cora", "CiteSeer", "PubMed", "CoraFull"),
        [
            Row(
                "The paper's DGSLN",
                nodes("dgsln", preset="paper"),
                (84.2, 73.4, 79.4, "out of memory"),
            ),
            Row("The paper's, Fast", nodes("dgsln-fast", preset="paper"), (83.9, 72.6, 79.1, 60.7)),
            Row("The paper's, `as-printed`", nodes("dgsln", preset="as-printed")),
            Row("Ours: with a context and agreement", nodes("dgsln")),
            Row("Ours, Fast", nodes("dgsln-fast")),
            Row("Ours, `agreement=0`", nodes("dgsln", agreement=0.0)),
            Row("GCN, tuned", nodes("gcn"), (81.5, 70.3, 78.4, 60.3)),
            Row("GCN, `agreement=1`", nodes("gcn", agreement=1.0)),
        ],
    ),
    "dgsln-4": _ablations(
        "Scores",
        Row("ED", split(score="l2"), (82.14, 76.33, 74.93)),
        Row("CS", split(score="cosine"), (83.92, 76.42, 75.13)),
        Row("MLP", split(score="mlp"), (85.71, 78.45, 75.45)),
        Row("Fast", split("dgsln-h-fast"), (85.98, 79.07, 76.56)),
    ),
    "dgsln-5": _ablations(
        "One graph, or one for each layer",
        Row("DGSLN_h-fixed", split(fixed_graph=True), (83.92, 77.66, 74.13)),
        Row("DGSLN_g", split("dgsln-g"), (83.37, 78.55, 79.76)),
        Row("DGSLN_g-fixed", split("dgsln-g", fixed_graph=True), (80.92, 77.12, 77.13)),
    ),
    "dgsln-6": _ablations(
        "Sparsifiers",
        Row("Den", split(sparsifier="dense"), (84.66, "out of memory", None)),
        Row("SM", split(sparsifier="sparsemax"), (85.62, 78.47, None)),
        Row("kNN", split(sparsifier="knn"), (85.24, 77.99, None)),
        Row("HGP-SL", _hgp_sl("sparsemax"), (83.92, 77.12, 77.13)),
        Row("HGP-SL-Den", _hgp_sl("dense"), (83.12, 76.02, None)),
        Row("HGP-SL-SO", _hgp_sl("topk"), (84.82, 77.12, None)),
    ),
    "dgsln-7": _ablations(
        "Fusion",
        Row("NIG", split(fusion="learned"), (83.92, 77.12, 74.13)),
        Row("Avg", split(fusion="average"), (85.71, 78.45, 75.45)),
    ),
    "dgsln-8": _ablations(
        "The hybrid loss",
        Row("NHL", split(smoothness=0, barrier=0, frobenius=0), (84.51, 77.45, 74.45)),
        Row("FS", split(barrier=0, frobenius=0), (85.32, 78.86, 75.47)),
        Row("P", split(smoothness=0), (85.08, 78.56, 75.34)),
        Row("GL", split(preset="tuned,glcn-loss"), (85.58, 78.99, 75.66)),
    ),
    "dgsln-9": _ablations(
        "Convolutions",
        Row("GAT", split(conv="gat"), (85.62, 78.47, 75.47)),
        Row("SAGE", split(conv="sage"), (83.51, 77.45, 74.45)),
    ),
    "dgsln-10": Table(
        "Size of the weights and time of an epoch; the paper's times are from a P100",
        FOLDED,
        [
            Row(model, _timed(model), [f"{size} KB, {time:.2f} s" for size, time in published])
            for model, *published in (
                ("sagpool-g", (552, 0.4669), (596, 0.7681), (572, 2.2725)),
                ("sagpool-h", (300, 0.8716), (340, 2.9658), (316, 3.2751)),
                ("hgp-sl", (303, 3.9464), (1928, 13.1136), (249, 18.2076)),
                ("dgsln-g", (554, 0.8643), (598, 0.8775), (572, 2.7114)),
                ("dgsln-g-fast", (554, 0.6143), (598, 0.6234), (572, 1.6142)),
                ("dgsln-h", (300, 1.0947), (343, 4.7774), (317, 4.0055)),
                ("dgsln-h-fast", (300, 0.5247), (343, 2.2747), (317, 1.9047)),
            )
        ],
        cost,
    ),
    "dgsln-fig8": _sweep(
        "Sampling, neighbours, pooling ratio and divergence",
        sample=(0.2, 0.4, 0.6, 0.8, 1.0),
        k=(1, 2, 4, 6, 8),
        ratio=(0.2, 0.4, 0.6, 0.8),
        divergence=("squared", "kl"),
    ),
    "dgsln-fig9": _sweep(
        "Loss weights and depth",
        smoothness=(5e-5, 5e-4, 5e-3, 5e-2),
        barrier=(1e-3, 1e-2, 0.1, 1.0),
        frobenius=(1e-3, 1e-2, 0.1, 1.0),
        layers=(1, 2, 3, 4, 5),
    ),
}
TABLES["dgsln-ablations"] = _ablations(
    "Tables 4 to 9 in one",
    *(
        replace(row, label=f"{number}: {row.label}")
        for number in range(4, 10)
        for row in TABLES[f"dgsln-{number}"].rows[1:]
    ),
)

"""Cora with edges deleted or added at random: Figure 5 of DGSLN, and Figure 3 of IDGL."""

from statistics import fmean, pstdev
from typing import Any

from gsl_models.plots.canvas import panels

from .cell import Cell, Fetch
from .table import Maker, Row, Table

NOISE = {
    "delete_edges": {"−20%": 0.2, "−40%": 0.4, "−60%": 0.6, "−80%": 0.8},
    "add_edges": {"+25%": 0.25, "+50%": 0.5, "+75%": 0.75},
}
_COLUMNS = {"Intact": {}} | {
    label: {kind: rate} for kind, rates in NOISE.items() for label, rate in rates.items()
}


def _noisy(model: str, seeds: int, **overrides: Any) -> Maker:
    return lambda column: Cell(model, "Cora", overrides | _COLUMNS[column], range(seeds))


def _sparsest(model: str) -> Maker:
    """The preset that was tuned with 80% of the edges deleted, there alone."""
    make = _noisy(model, 3, preset="few-edges")
    return lambda column: make(column) if column == "−80%" else None


TABLE = Table(
    "Cora with edges deleted or added",
    list(_COLUMNS),
    [
        Row("Our DGSLN", _noisy("dgsln", 3)),
        Row("IDGL", _noisy("idgl", 1)),
        Row("GCN", _noisy("gcn", 3)),
        Row("IDGL, `few-edges`", _sparsest("idgl")),
        Row("GCN, `few-edges`", _sparsest("gcn")),
    ],
)


def plot(fetch: Fetch) -> Any:
    figure, pair = panels(2, 9, 3.4)
    for axes, (kind, rates) in zip(pair, NOISE.items(), strict=True):
        for colour, row in enumerate(TABLE.rows):
            points = []
            for column, rate in ({"Intact": 0} | rates).items():
                cell = row.make(column)
                if cell and (scores := [run["test"] for run in fetch(cell).values()]):
                    points.append((100 * rate, fmean(scores), pstdev(scores)))
            x, y, spread = zip(*points, strict=True) if points else ([], [], [])
            label = row.label.replace("`", "")
            axes.errorbar(x, y, spread, color=f"C{colour}", marker="o", capsize=2, label=label)
        verb = "deleted" if kind == "delete_edges" else "added"
        axes.set(xlabel=f"edges {verb}, %", xticks=[0, *(100 * rate for rate in rates.values())])
        axes.grid(alpha=0.25)
    pair[1].sharey(pair[0])
    pair[1].autoscale()
    pair[0].set_ylabel("test accuracy, %")
    figure.legend(*pair[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure

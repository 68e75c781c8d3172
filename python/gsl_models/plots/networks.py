"""Pictures of nodes: the graph before and after training, one node's neighbours, the embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..training import Result
from . import views
from .canvas import literal, panels

MOST_NODES = 2000
DRAWN_EDGES = 5
"""The heaviest this many of each node."""
_NAMED_CLASSES = 20


class _Colours:
    """Colours by class, the commonest first, or by regressed value."""

    def __init__(self, result: Result) -> None:
        from matplotlib import cm, colormaps, colors

        self.values = values = views.node_values(result)
        self.scale = None
        if result.model.shape.regression:
            self.scale = cm.ScalarMappable(colors.Normalize(values.min(), values.max()), "viridis")
            self.rgba = self.scale.to_rgba(values)
            return
        count = result.model.shape.outputs
        self.names = getattr(result, "classes", None) or [str(number) for number in range(count)]
        commonest = np.argsort(-np.bincount(values, minlength=count), kind="stable")
        self.named = np.sort(commonest[:_NAMED_CLASSES])
        self.palette = np.tile([0.25, 0.25, 0.25, 1.0], (count, 1))
        # Dark shades first, and the greys last: they mark the edges between classes.
        paired = colormaps["tab20"](sorted(range(20), key=lambda i: (i in (14, 15), i % 2)))
        self.palette[self.named] = paired[: len(self.named)]
        self.rgba = self.palette[values]

    def explain(self, figure: Any, nodes: np.ndarray) -> None:
        from matplotlib.lines import Line2D

        if self.scale is not None:
            figure.colorbar(self.scale, ax=figure.axes, label="prediction", shrink=0.7)
            return
        shown = np.intersect1d(self.named, self.values[nodes])
        marks = [Line2D([], [], color=self.palette[c], marker="o", linestyle="") for c in shown]
        names = [" " + literal(self.names[c]) for c in shown]  # a leading _ would hide the entry
        title = "Label, or else\nprediction"
        figure.legend(marks, names, loc="outside right center", title=title, frameon=False)

    def agreement(self, matrix: Any) -> str:
        edges = matrix.tocoo()
        weights = edges.data * (edges.row != edges.col)
        if self.scale is not None or not weights.sum() > 0:
            return ""
        same = self.values[edges.row] == self.values[edges.col]
        return f"\n{weights[same].sum() / weights.sum():.0%} of edge weight joins like colours"


def _sample(size: int, matrices: Sequence[Any] = ()) -> np.ndarray:
    """All nodes, or random ones with their neighbours: random ones alone share few edges."""
    if size <= MOST_NODES:
        return np.arange(size)
    nodes: set[int] = set()
    for node in np.random.default_rng(0).permutation(size):
        nodes.update([node], *(views.strongest(m, node, DRAWN_EDGES)[0] for m in matrices))
        if len(nodes) >= MOST_NODES:
            break
    return np.array(sorted(nodes))


def _scatter(figure: Any, axes: Any, points: np.ndarray, rgba: np.ndarray, total: int) -> None:
    size = np.clip(12_000 / len(points), 7, 50)
    axes.scatter(*points.T, size, rgba, edgecolors="white", linewidths=0.2, zorder=2)
    axes.set_axis_off()
    sampled = f"; {len(points):,} of {total:,} nodes" if len(points) < total else ""
    figure.supxlabel(f"Placed by t-SNE of the embeddings{sampled}", size="small", color="0.35")


def graphs(result: Result) -> Any:
    """The initial and the learned graph side by side, on the same positions."""
    figure, pair = panels(2, 13, 6.2)
    from matplotlib.collections import LineCollection

    colours, (initial, title) = _Colours(result), views.initial_matrix(result)
    matrices, total = (initial, views.learned_matrix(result)), len(colours.values)
    nodes = _sample(total, matrices)
    points, slot = views.positions(result, nodes), np.full(total, -1)
    slot[nodes] = np.arange(len(nodes))
    for axes, matrix, name in zip(pair, matrices, (title, "Learned graph"), strict=True):
        ends = [slot[views.strongest(matrix, node, DRAWN_EDGES)[0]] for node in nodes]
        pairs = np.array([(i, j) for i, row in enumerate(ends) for j in row if j >= 0], dtype=int)
        alpha = float(np.clip(15 / max(len(pairs), 1) ** 0.5, 0.12, 0.5))
        pairs = pairs.reshape(-1, 2)
        first, second = colours.rgba[nodes[pairs.T]]
        # An edge within a class takes its colour, so those between classes stand out in grey.
        rgba = np.where((first == second).all(1, keepdims=True), first, [0.2, 0.2, 0.2, 1])
        lines: Any = points[pairs]
        axes.add_collection(LineCollection(lines, colors=rgba, linewidths=0.5, alpha=alpha))
        _scatter(figure, axes, points, colours.rgba[nodes], total)
        axes.set_title(name + colours.agreement(matrix))
    colours.explain(figure, nodes)
    return figure


def embedding(result: Result) -> Any:
    """t-SNE of the inputs of the model's last layer."""
    figure, (axes,) = panels(1, 8, 6.2)
    colours = _Colours(result)
    nodes = _sample(len(colours.values))
    points = views.positions(result, nodes)
    _scatter(figure, axes, points, colours.rgba[nodes], len(colours.values))
    axes.set_title(f"Embeddings of {result.name}")
    colours.explain(figure, nodes)
    return figure


def neighbours(result: Result, node: int | str, count: int = 12) -> Any:
    """The heaviest neighbours of `node`, a position or a table's id, before and after training."""
    figure, pair = panels(2, 12, 5.6)
    colours, (initial, title) = _Colours(result), views.initial_matrix(result)
    ids = getattr(result, "ids", None) or [str(i) for i in range(len(colours.values))]
    if node not in (ids if isinstance(node, str) else range(len(ids))):
        raise ValueError(f"unknown node {node!r}; the ids look like {ids[0]!r}")
    centre = ids.index(node) if isinstance(node, str) else node
    sides = [views.strongest(m, centre, count) for m in (initial, views.learned_matrix(result))]
    # A node keeps its place on the ring in both panels, so what came and went stands out.
    ring = np.union1d(sides[0][0], sides[1][0])
    ring = ring[np.argsort(colours.values[ring], kind="stable")]
    angles = np.pi / 2 - 2 * np.pi * np.arange(len(ring)) / max(len(ring), 1)
    points = np.stack((np.cos(angles), np.sin(angles)), 1)
    for axes, (nodes, weights), name in zip(pair, sides, (title, "Learned graph"), strict=True):
        weight = dict(zip(nodes, weights / weights.max(initial=1e-30), strict=True))
        for other, (x, y) in zip(ring, points, strict=True):
            alpha = 1.0 if other in weight else 0.2
            if other in weight:
                axes.plot([0, x], [0, y], color="0.45", linewidth=0.4 + 4 * weight[other], zorder=1)
            axes.scatter(x, y, 220, [colours.rgba[other]], alpha=alpha, zorder=2)
            side = "left" if x > 0.1 else "right" if x < -0.1 else "center"
            text = literal(ids[other], 14)
            axes.text(1.13 * x, 1.15 * y, text, ha=side, va="center", alpha=max(alpha, 0.35))
        axes.scatter(0, 0, 520, [colours.rgba[centre]], edgecolors="black", zorder=2)
        axes.set(title=name, xlim=(-1.6, 1.6), ylim=(-1.3, 1.3), aspect="equal")
        axes.set_axis_off()
    figure.suptitle(f"Neighbours of {literal(ids[centre])}; a wider line is a heavier edge")
    colours.explain(figure, np.append(ring, centre).astype(int))
    return figure

"""Pictures of nodes: the graph before and after training, one node's neighbours, the embeddings."""

from collections.abc import Sequence
from functools import partial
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
    """Colours by class, or by regressed value. A labelled node is filled, any other a ring."""

    def __init__(self, result: Result) -> None:
        from matplotlib import cm, colormaps, colors

        values, self.labelled = views.node_values(result)
        self.values = values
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

    def draw(self, axes: Any, points: np.ndarray, nodes: Any, size: float, **style: Any) -> None:
        faces = np.where(self.labelled[nodes, None], self.rgba[nodes], 1.0)
        style |= {"edgecolors": self.rgba[nodes], "linewidths": size**0.5 / 6, "zorder": 2}
        axes.scatter(*points.T, size, faces, **style)

    def explain(self, figure: Any, nodes: np.ndarray) -> None:
        from matplotlib.lines import Line2D

        dot = partial(Line2D, [], [], marker="o", linestyle="")
        if self.scale is not None:
            figure.colorbar(self.scale, ax=figure.axes, label="prediction", shrink=0.7)
        else:
            shown = np.intersect1d(self.named, self.values[nodes])
            names = [" " + literal(self.names[c]) for c in shown]  # a leading _ would hide it
            marks = [dot(color=self.palette[c]) for c in shown]
            figure.legend(marks, names, loc="outside right center", title="Class", frameon=False)
        marks = [dot(color="0.3"), dot(color="0.3", markerfacecolor="white")]
        figure.legend(marks, ["labelled", "predicted"], loc="outside right lower", frameon=False)

    def agreement(self, matrix: Any) -> str:
        """Counts labelled nodes only: predictions follow the graph, and would flatter it."""
        edges = matrix.tocoo()
        counted = (edges.row != edges.col) & self.labelled[edges.row] & self.labelled[edges.col]
        weights = edges.data * counted
        if self.scale is not None or not weights.sum() > 0:
            return ""
        same = self.values[edges.row] == self.values[edges.col]
        share = weights[same].sum() / weights.sum()
        return f"\n{share:.0%} of the weight between labelled nodes is within a class"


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


def _scatter(figure: Any, axes: Any, points: np.ndarray, colours: _Colours, nodes: Any) -> None:
    total = len(colours.values)
    colours.draw(axes, points, nodes, np.clip(12_000 / len(points), 9, 50))
    axes.set_axis_off()
    sampled = f"; {len(points):,} of {total:,} nodes" if len(points) < total else ""
    figure.supxlabel(f"Placed by t-SNE of the embeddings{sampled}", size="small", color="0.35")


def graphs(result: Result) -> Any:
    """The initial and the learned graph side by side, on the same positions.

    Labelled nodes are filled, and predicted ones are rings. The share of edge weight within a
    class, in each title, counts only edges between two labelled nodes.

    Args:
        result: A node model, from `fit`, `fit_table` or `load`.

    Returns:
        A matplotlib `Figure` of two panels.

    Examples:
        >>> import gsl_models as gm
        >>> table = {"size": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}
        >>> result = gm.fit_table(table, "kind", epochs=2)
        >>> len(gm.plots.graphs(result).axes)
        2
    """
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
        _scatter(figure, axes, points, colours, nodes)
        axes.set_title(name + colours.agreement(matrix))
    colours.explain(figure, nodes)
    return figure


def embedding(result: Result) -> Any:
    """t-SNE of the inputs of the model's last layer, with labelled nodes filled.

    Args:
        result: A node model, from `fit`, `fit_table` or `load`.

    Returns:
        A matplotlib `Figure` of one panel.

    Examples:
        >>> import gsl_models as gm
        >>> table = {"size": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}
        >>> result = gm.fit_table(table, "kind", epochs=2)
        >>> gm.plots.embedding(result).axes[0].get_title()
        'Embeddings of topk'
    """
    figure, (axes,) = panels(1, 8, 6.2)
    colours = _Colours(result)
    nodes = _sample(len(colours.values))
    points = views.positions(result, nodes)
    _scatter(figure, axes, points, colours, nodes)
    axes.set_title(f"Embeddings of {result.name}")
    colours.explain(figure, nodes)
    return figure


def neighbours(result: Result, node: int | str, count: int = 12) -> Any:
    """The heaviest neighbours of one node, before and after training.

    Args:
        result: A node model, from `fit`, `fit_table` or `load`.
        node: Its position, or its id in the table.
        count: The most neighbours to draw in each panel.

    Returns:
        A matplotlib `Figure` of two panels.

    Examples:
        >>> import gsl_models as gm
        >>> table = {"size": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}
        >>> result = gm.fit_table(table, "kind", epochs=2)
        >>> gm.plots.neighbours(result, 0).axes[1].get_title()
        'Learned graph'
    """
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
            colours.draw(axes, np.array([[x, y]]), [other], 220, alpha=alpha)
            side = "left" if x > 0.1 else "right" if x < -0.1 else "center"
            text = literal(ids[other], 14)
            axes.text(1.13 * x, 1.15 * y, text, ha=side, va="center", alpha=max(alpha, 0.35))
        colours.draw(axes, np.zeros((1, 2)), [centre], 520)
        axes.set(title=name, xlim=(-1.6, 1.6), ylim=(-1.3, 1.3), aspect="equal")
        axes.set_axis_off()
    figure.suptitle(f"Neighbours of {literal(ids[centre])}; a wider line is a heavier edge")
    colours.explain(figure, np.append(ring, centre).astype(int))
    return figure

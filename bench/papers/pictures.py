"""The papers' figures that show a trained model. Each takes a function that trains one."""

from collections.abc import Callable
from typing import Any

from sklearn.manifold import TSNE, spectral_embedding

import gsl_models as gm
from gsl_models import plots
from gsl_models.plots.canvas import panels

Train = Callable[[str, str], gm.Result]
"""From a model's name and a data set's."""


def _edges_of_a_graph(train: Train) -> Any:
    """The first test graph's given edges, and those that the first layer of DGSLN_h uses."""
    result = train("dgsln-h", "PROTEINS")
    data = result.data.batch(result.split.test[:1])
    graphs = {"Given": result.model.prepare(data).graph, "Learned": result.output(data).graph}
    given = graphs["Given"].to_dense().cpu().numpy()
    points = spectral_embedding(given + given.T + 0.01 / len(given), n_components=2, random_state=0)
    figure, pair = panels(2, 11, 5)
    for axes, (title, graph) in zip(pair, graphs.items(), strict=True):
        edges, weights = (part.cpu() for part in graph.to_edge_index())
        for ends, weight in zip(edges.T.numpy(), (weights / weights.max()).tolist(), strict=True):
            axes.plot(*points[ends].T, color="0.3", alpha=max(weight, 0.1), linewidth=0.8)
        axes.scatter(*points.T, zorder=3)
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def _embeddings_of_graphs(train: Train) -> Any:
    """t-SNE of the test graphs' readouts."""
    models = ("sagpool-h", "hgp-sl", "dgsln-h")
    figure, row = panels(len(models), 13, 4.4)
    for axes, model in zip(row, models, strict=True):
        result = train(model, "PROTEINS")
        graphs, ids = result.data, result.split.test
        vectors = result.output(graphs.batch(ids)).embedding.cpu().numpy()
        points = TSNE(perplexity=min(30, len(ids) - 1), random_state=0).fit_transform(vectors)
        classes = graphs.y[ids].flatten().tolist()
        axes.scatter(*points.T, c=[f"C{label}" for label in classes], s=14)
        axes.set(title=model, xticks=[], yticks=[])
    return figure


PICTURES: dict[str, Callable[[Train], Any]] = {
    "dgsln-fig1": lambda train: plots.graphs(train("dgsln", "Cora")),
    "dgsln-fig6": _edges_of_a_graph,
    "dgsln-fig7": _embeddings_of_graphs,
    "idgl-fig4": lambda train: plots.convergence(train("idgl", "Cora")),
    "idgl-fig6": lambda train: plots.graphs(train("idgl", "Cora")),
}

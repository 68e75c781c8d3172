"""What pictures and exports show of a `Result`, as NumPy and SciPy arrays."""

import logging
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

import gsl_kernels as gk

from ..data.features import to_dense
from ..data.splits import is_labelled
from ..training import Result

STRONGEST = 20
"""Edges kept for each node of a graph that is too dense to list."""
_LISTABLE = 64


def node_data(result: Result) -> Data:
    if not isinstance(result.data, Data):
        raise ValueError("this picture is for node tasks, and the result is of a graph task")
    return result.data


def learned_matrix(result: Result) -> Any:
    """The model's last graph. One of over 64 edges a row is cut to each row's 20 heaviest.

    Args:
        result: A node model, from `fit`, `fit_table` or `load`.

    Returns:
        A `[nodes, nodes]` SciPy CSR matrix, in which row i holds the weights of i's neighbours.

    Examples:
        >>> import gsl_models as gm
        >>> table = {"size": [1, 2, 8, 9], "kind": ["a", "", "b", ""]}
        >>> result = gm.fit_table(table, "kind", epochs=2)
        >>> gm.plots.learned_matrix(result).shape
        (4, 4)
    """
    data, graph = node_data(result), result.graph
    if graph is None:
        raise ValueError(f"{result.name} has no graph")
    budget = _LISTABLE * graph.shape[0] + 2 * data.num_edges
    try:
        matrix = graph.to_scipy(max_edges=budget)
    except ValueError:  # too many edges
        logging.getLogger(__name__).warning("note: keeping %d edges of each node", STRONGEST)
        matrix = graph.topk(STRONGEST).to_scipy()
    matrix.eliminate_zeros()
    return matrix


def scaled_features(result: Result) -> torch.Tensor:
    return to_dense(result.model.prepare(node_data(result)).x)


def initial_matrix(result: Result) -> tuple[Any, str]:
    """The given graph or, with none, that of the nearest rows; and which it is."""
    data = node_data(result)
    if result.model.shape.has_edges:
        graph = gk.Graph.from_edge_index(data.edge_index, data.edge_weight, data.num_nodes)
        return graph.to_scipy(), "Given graph"
    x, k = scaled_features(result), min(getattr(result.settings, "k", 10), STRONGEST)
    top = gk.topk(x, x, k, "l2", exclude_self=True)
    top.values = 1 / (1 + (-top.values).sqrt())
    return top.graph().to_scipy(), "Nearest rows before training"


def strongest(matrix: Any, node: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The heaviest neighbours of `node` other than itself, and their weights."""
    span = slice(*matrix.indptr[node : node + 2])
    others = matrix.indices[span] != node
    nodes, weights = matrix.indices[span][others], matrix.data[span][others]
    order = np.argsort(-weights, kind="stable")[:count]
    return nodes[order], weights[order]


def node_values(result: Result) -> tuple[np.ndarray, np.ndarray]:
    """Each node's label or else its predicted class (under regression, always its prediction),
    and whether it has a label."""
    predicted, y = result.predict(), torch.as_tensor(node_data(result).y).cpu()
    if result.model.shape.regression:
        return predicted[:, 0].numpy(), is_labelled(y.float()).numpy()
    y = y.flatten().nan_to_num(-1).long()
    return y.where(y >= 0, predicted.argmax(1)).numpy(), (y >= 0).numpy()


def positions(result: Result, nodes: np.ndarray) -> np.ndarray:
    """t-SNE of the embeddings of `nodes`."""
    from sklearn.manifold import TSNE

    output = result.output(node_data(result))
    embedding = output.logits if output.embedding is None else output.embedding
    points = to_dense(embedding).cpu().numpy()[nodes].astype(np.float64)
    # t-SNE needs two columns, and fails on points that all coincide.
    points = np.hstack((points, points[:, :1]))
    points += np.random.default_rng(0).normal(0, 1e-6 + 1e-4 * points.std(), points.shape)
    if len(nodes) < 5:
        return points[:, :2]
    perplexity = min(30, (len(nodes) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, angle=0.8, max_iter=400, random_state=0)
    return tsne.fit_transform(points)
